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
