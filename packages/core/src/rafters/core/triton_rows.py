"""Addressing that the Triton kernels of several operators share. Importing it imports Triton."""

import triton
import triton.language as tl


@triton.jit
def row_offset(row: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """`sizes` lists the batch axes, innermost first; `strides` the column's, then theirs."""
    offset = row * 0
    for axis in tl.static_range(len(sizes) - 1):
        offset += row % sizes[axis] * strides[axis + 1]
        row = row // sizes[axis]
    return offset + row * strides[len(sizes)]


@triton.jit
def known_multiple(value: tl.tensor, PACK: tl.constexpr) -> tl.tensor:
    """The same value, in a form from which the compiler sees that PACK divides it."""
    if PACK > 1:
        value = value // PACK * PACK
    return value


@triton.jit
def addresses(
    tensor: tl.tensor, rows: tl.tensor, columns: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    PACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` and `columns` broadcast. PACK divides each row's offset; 0 means strided columns."""
    offsets = known_multiple(row_offset(rows, sizes, strides), PACK)
    return tensor + offsets + (columns if PACK else columns * strides[0])
