"""Addressing in a batch of matrices. `strides` are those of row, column and the batch axes."""

import triton
import triton.language as tl

from rafters.core.triton_rows import row_offset


@triton.jit
def matrix_offset(matrix: tl.tensor, batch: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return row_offset(matrix.to(tl.int64), batch, strides[1:])


@triton.jit
def addresses(
    tensor: tl.tensor, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tuple,
    strides: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """`rows` and `columns` broadcast."""
    start = tensor + matrix_offset(matrix, batch, strides)
    return start + rows.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1]


@triton.jit
def tile_of(
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, and its tile's row and column. Programs go down GROUP_M tiles before
    they go right, so that those which run together share their operands in L2."""
    GROUP_M: tl.constexpr = 16
    down, across = tl.cdiv(rows, ROWS).to(tl.int32), tl.cdiv(columns, COLUMNS).to(tl.int32)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first_row = tile // across // GROUP_M * GROUP_M
    height, in_group = tl.minimum(down - first_row, GROUP_M), tile - first_row * across
    return matrix, (first_row + in_group % height).to(tl.int64), (in_group // height).to(tl.int64)
