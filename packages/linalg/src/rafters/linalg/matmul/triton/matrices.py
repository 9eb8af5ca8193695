"""Addressing in a batch of matrices, whose `strides` are those of a line, along one, and of each
batch axis."""

import triton
import triton.language as tl

from rafters.core.triton_rows import row_offset


@triton.jit
def matrix_offset(matrix: tl.tensor, batch: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return row_offset(matrix.to(tl.int64), batch, strides[1:])


@triton.jit
def addresses(
    tensor: tl.tensor, matrix: tl.tensor, lines: tl.tensor, places: tl.tensor, batch: tl.tuple,
    strides: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """`lines` and `places` along them broadcast."""
    start = tensor + matrix_offset(matrix, batch, strides)
    return start + lines.to(tl.int64) * strides[0] + places.to(tl.int64) * strides[1]


@triton.jit
def tile_of(
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, and its tile's place down and across. Programs go down a band of
    tiles before they go right, so that those which run together share their operands in L2."""
    BAND: tl.constexpr = 16
    down, across = tl.cdiv(rows, ROWS).to(tl.int32), tl.cdiv(columns, COLUMNS).to(tl.int32)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top = tile // across // BAND * BAND
    height, in_band = tl.minimum(down - top, BAND), tile - top * across
    return matrix, (top + in_band % height).to(tl.int64), (in_band // height).to(tl.int64)
