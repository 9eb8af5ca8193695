"""The product on the tensor cores, a tile per program. Bound by those cores.

Tensor cores truncate their accumulator, so it is kept short, and promoted as split_accumulators.cuh
explains. `shape` is (M, N, K), and `b` is seen as N x K.
"""

import triton
import triton.language as tl

from rafters.core.triton_dot import tensor_core_dot
from rafters.linalg.matmul.triton.matrices import addresses, tile_of
from rafters.linalg.matmul.triton.scales import (
    GROUPS,
    LOW_SCALE,
    WEIGHT,
    add_group_weights,
    scales_of,
    unscaled,
)


@triton.jit
def _plain_sum(
    a: tl.tensor, b: tl.tensor, steps: tl.tuple, has_row: tl.tensor, has_column: tl.tensor,
    first: tl.tensor, end: tl.tensor, TILE_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for k in range(first, end, TILE_K):
        inside = tl.arange(0, TILE_K) < end - k
        of_a = tl.load(a + k * steps[0], has_row & inside[None, :], 0.0)
        of_b = tl.load(b + k * steps[1], has_column & inside[:, None], 0.0)
        acc = tensor_core_dot(of_a, of_b, acc)
    return acc


@triton.jit
def _split_sum(
    a: tl.tensor, b: tl.tensor, has_row: tl.tensor, has_column: tl.tensor, k_size: tl.tensor,
    TILE_K: tl.constexpr, SEGMENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    partial = tl.zeros_like(acc)
    for first in range(0, k_size, SEGMENT):
        cross = tl.zeros_like(acc)
        for k in range(first, tl.minimum(first + SEGMENT, k_size), TILE_K):
            a_high, a_low = tl.load(a + k, has_row), tl.load(a + k + k_size, has_row)
            b_high, b_low = tl.load(b + k, has_column), tl.load(b + k + k_size, has_column)
            partial = tensor_core_dot(a_high, b_high, partial)
            cross = tensor_core_dot(a_low, b_high, tensor_core_dot(a_high, b_low, cross))
            before, acc = acc, acc + partial
            partial += before - acc
        partial += cross * (1 / LOW_SCALE)
    return acc + partial


@triton.jit
def matmul_mma(
    a: tl.tensor, b: tl.tensor, bias: tl.tensor, out: tl.tensor, a_scales: tl.tensor,
    b_scales: tl.tensor, repair_info: tl.tensor, shape: tl.tuple, batch: tl.tuple,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, scale_strides: tl.tuple,
    bias_stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_K: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """With scales, the operands are split. Then it leaves NaN in the elements that need repair, and
    fills `repair_info`."""
    matrix, down, across = tile_of(shape[0], shape[1], ROWS, COLUMNS)
    rows = (down * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column, k_size = rows < shape[0], columns < shape[1], shape[2]
    a = addresses(a, matrix, rows, tl.arange(0, TILE_K)[None, :], batch, a_strides)
    b = addresses(b, matrix, columns, tl.arange(0, TILE_K)[:, None], batch, b_strides)
    steps = (a_strides[1], b_strides[1])

    if repair_info is not None:
        acc = _split_sum(a, b, has_row, has_column, k_size, TILE_K, SEGMENT)
        row = scales_of(a_scales, matrix, rows, batch, scale_strides[0])
        column = scales_of(b_scales, matrix, columns, batch, scale_strides[1])
        acc = unscaled(acc, row, has_row, column, has_column)
        weights = tl.load(row + WEIGHT, has_row, 0.0), tl.load(column + WEIGHT, has_column, 0.0)
        add_group_weights(repair_info, weights[0], weights[1], matrix + down + across)
        tile = (matrix * tl.cdiv(shape[0], ROWS) + down) * tl.cdiv(shape[1], COLUMNS) + across
        has_nan = tl.max(((acc != acc) & has_row & has_column).to(tl.int32))
        tl.store(repair_info + GROUPS + tile, has_nan)
    elif SEGMENT:
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, k_size, SEGMENT):
            end = tl.minimum(first + SEGMENT, k_size)
            acc += _plain_sum(a, b, steps, has_row, has_column, first, end, TILE_K)
    else:
        acc = _plain_sum(a, b, steps, has_row, has_column, 0, k_size, TILE_K)
    if bias is not None:
        acc += tl.load(bias + columns * bias_stride, has_column, 0.0).to(tl.float32)
    out = addresses(out, matrix, rows, columns, batch, out_strides)
    tl.store(out, acc.to(out.dtype.element_ty), has_row & has_column)
