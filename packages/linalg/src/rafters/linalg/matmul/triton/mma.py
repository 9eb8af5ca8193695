"""The product on the tensor cores, a tile per program. They bound it.

It sums as sums.cuh does. `shape` is the rows, the columns and the depth.
"""

import triton
import triton.language as tl

from rafters.core.triton_dot import narrow_dot
from rafters.linalg.matmul.triton.matrices import addresses, matrix_offset, tile_of
from rafters.linalg.matmul.triton.prepare import LOW_SCALE, SAFE_SUM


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
def _line_scales(
    scales: tl.tensor, matrix: tl.tensor, lines: tl.tensor, inside: tl.tensor, batch: tl.tuple,
    strides: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    scales += (matrix_offset(matrix, batch, strides) // strides[0] + lines) * 2
    return tl.load(scales, inside, 1.0), tl.load(scales + 1, inside, 0.0)


@triton.jit
def matmul_mma(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    flags: tl.tensor, shape: tl.tuple, batch: tl.tuple, a_strides: tl.tuple, b_strides: tl.tuple,
    out_strides: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """With scales, the operands are split. Then it leaves NaN where only float64 can tell, and
    raises that tile's flag."""
    matrix, down, across = tile_of(shape[0], shape[1], ROWS, COLUMNS)
    rows = (down * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column, depth = rows < shape[0], columns < shape[1], shape[2]
    a = addresses(a, matrix, rows, tl.arange(0, DEPTH)[None, :], batch, a_strides)
    b = addresses(b, matrix, columns, tl.arange(0, DEPTH)[:, None], batch, b_strides)
    steps = (a_strides[1], b_strides[1])

    if flags is not None:
        total = _split_sum(a, b, has_row, has_column, depth, DEPTH, SEGMENT)
        row_root, row_loss = _line_scales(a_scales, matrix, rows, has_row, batch, a_strides)
        root, loss = _line_scales(b_scales, matrix, columns, has_column, batch, b_strides)
        root, is_safe = root * row_root, tl.abs(total) >= SAFE_SUM * (loss + row_loss)
        total = tl.where(is_safe, total * root * root, float("nan"))
        flags += (matrix * tl.cdiv(shape[0], ROWS) + down) * tl.cdiv(shape[1], COLUMNS) + across
        tl.store(flags, tl.max(((total != total) & has_row & has_column).to(tl.int32)).to(tl.int8))
    elif SEGMENT:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, depth, SEGMENT):
            end = tl.minimum(first + SEGMENT, depth)
            total += _plain_sum(a, b, steps, has_row, has_column, first, end, DEPTH)
    else:
        total = _plain_sum(a, b, steps, has_row, has_column, 0, depth, DEPTH)
    out = addresses(out, matrix, rows, columns, batch, out_strides)
    tl.store(out, total.to(out.dtype.element_ty), has_row & has_column)
