"""The product on the tensor cores, a tile per program. They bound it.

It sums as sums.cuh does. `shape` is the rows, the columns and the depth.
"""

import triton
import triton.language as tl

from rafters.core.triton_dot import narrow_dot
from rafters.linalg.matmul.triton.matrices import addresses, tile_of
from rafters.linalg.matmul.triton.scales import (
    GROUPS,
    LOW_SCALE,
    SIZE,
    join_crowd,
    scales_of,
    unscaled,
)


@triton.jit
def _plain_sum(
    a: tl.tensor, b: tl.tensor, steps: tl.tuple, has_row: tl.tensor, has_column: tl.tensor,
    first: tl.tensor, end: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for k in range(first, end, DEPTH):
        inside = tl.arange(0, DEPTH) < end - k
        of_a = tl.load(a + k * steps[0], has_row & inside[None, :], 0.0)
        of_b = tl.load(b + k * steps[1], has_column & inside[:, None], 0.0)
        total = narrow_dot(of_a, of_b, total)
    return total


@triton.jit
def _split_sum(
    a: tl.tensor, b: tl.tensor, has_row: tl.tensor, has_column: tl.tensor, depth: tl.tensor,
    DEPTH: tl.constexpr, SEGMENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    part = tl.zeros_like(total)
    for first in range(0, depth, SEGMENT):
        cross = tl.zeros_like(total)
        for k in range(first, tl.minimum(first + SEGMENT, depth), DEPTH):
            a_high, a_low = tl.load(a + k, has_row), tl.load(a + k + depth, has_row)
            b_high, b_low = tl.load(b + k, has_column), tl.load(b + k + depth, has_column)
            part = narrow_dot(a_high, b_high, part)
            cross = narrow_dot(a_low, b_high, narrow_dot(a_high, b_low, cross))
            before, total = total, total + part
            part += before - total
        part += cross * (1 / LOW_SCALE)
    return total + part


@triton.jit
def matmul_mma(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    verdict: tl.tensor, shape: tl.tuple, batch: tl.tuple, a_strides: tl.tuple, b_strides: tl.tuple,
    out_strides: tl.tuple, scale_strides: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """With scales, the operands are split. Then it leaves NaN where only float64 can tell, and
    fills the verdict."""
    matrix, down, across = tile_of(shape[0], shape[1], ROWS, COLUMNS)
    rows = (down * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column, depth = rows < shape[0], columns < shape[1], shape[2]
    a = addresses(a, matrix, rows, tl.arange(0, DEPTH)[None, :], batch, a_strides)
    b = addresses(b, matrix, columns, tl.arange(0, DEPTH)[:, None], batch, b_strides)
    steps = (a_strides[1], b_strides[1])

    if verdict is not None:
        total = _split_sum(a, b, has_row, has_column, depth, DEPTH, SEGMENT)
        row = scales_of(a_scales, matrix, rows, batch, scale_strides[0])
        column = scales_of(b_scales, matrix, columns, batch, scale_strides[1])
        total = unscaled(total, row, has_row, column, has_column)
        sizes = tl.load(row + SIZE, has_row, 0.0), tl.load(column + SIZE, has_column, 0.0)
        join_crowd(verdict, sizes[0], sizes[1], matrix + down + across)
        tile = (matrix * tl.cdiv(shape[0], ROWS) + down) * tl.cdiv(shape[1], COLUMNS) + across
        has_nan = tl.max(((total != total) & has_row & has_column).to(tl.int32))
        tl.store(verdict + GROUPS + tile, has_nan)
    elif SEGMENT:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, depth, SEGMENT):
            end = tl.minimum(first + SEGMENT, depth)
            total += _plain_sum(a, b, steps, has_row, has_column, first, end, DEPTH)
    else:
        total = _plain_sum(a, b, steps, has_row, has_column, 0, depth, DEPTH)
    out = addresses(out, matrix, rows, columns, batch, out_strides)
    tl.store(out, total.to(out.dtype.element_ty), has_row & has_column)
