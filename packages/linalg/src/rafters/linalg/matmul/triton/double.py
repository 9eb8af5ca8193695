"""A float32 product accumulated in float64, a tile per program. Bound by the float64 units."""

import triton
import triton.language as tl

from rafters.linalg.matmul.triton.matrices import addresses, tile_of
from rafters.linalg.matmul.triton.scales import GROUPS, WEIGHT, outlier_threshold, scales_of


@triton.jit
def matmul_double(
    a: tl.tensor, b: tl.tensor, bias: tl.tensor, out: tl.tensor, a_scales: tl.tensor,
    b_scales: tl.tensor, repair_info: tl.tensor, shape: tl.tuple, batch: tl.tuple,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, scale_strides: tl.tuple,
    bias_stride: tl.tensor,
    TILE: tl.constexpr, TILE_K: tl.constexpr, FLAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """With `repair_info` (a flag per tile of shape FLAGGED), it replaces only NaNs and outliers."""
    matrix, down, across = tile_of(shape[0], shape[1], TILE, TILE)
    rows = (down * TILE + tl.arange(0, TILE))[:, None]
    columns = (across * TILE + tl.arange(0, TILE))[None, :]
    has_row, has_column = rows < shape[0], columns < shape[1]
    out, mask = addresses(out, matrix, rows, columns, batch, out_strides), has_row & has_column
    if repair_info is not None:
        row = scales_of(a_scales, matrix, rows, batch, scale_strides[0])
        column = scales_of(b_scales, matrix, columns, batch, scale_strides[1])
        weights = tl.load(row + WEIGHT, has_row, 0.0), tl.load(column + WEIGHT, has_column, 0.0)
        tile = matrix * tl.cdiv(shape[0], FLAGGED[0]) + down * TILE // FLAGGED[0]
        tile = tile * tl.cdiv(shape[1], FLAGGED[1]) + across * TILE // FLAGGED[1]
        threshold = outlier_threshold(repair_info)
        if (tl.load(repair_info + GROUPS + tile) == 0) & (
            tl.max(weights[0]) * tl.max(weights[1]) <= threshold
        ):
            return

    ks = tl.arange(0, TILE_K)
    a = addresses(a, matrix, rows, ks[None, :], batch, a_strides)
    b = addresses(b, matrix, columns, ks[:, None], batch, b_strides)
    acc = tl.zeros((TILE, TILE), tl.float64)
    for k in range(0, shape[2], TILE_K):
        inside = ks < shape[2] - k
        of_a = tl.load(a + k * a_strides[1], has_row & inside[None, :], 0.0)
        of_b = tl.load(b + k * b_strides[1], has_column & inside[:, None], 0.0)
        acc = tl.dot(of_a.to(tl.float64), of_b.to(tl.float64), acc, out_dtype=tl.float64)
    if bias is not None:
        acc += tl.load(bias + columns * bias_stride, has_column, 0.0).to(tl.float64)
    if repair_info is not None:
        before = tl.load(out, mask, 0.0)
        mask &= (before != before) | (weights[0] * weights[1] > threshold)
    tl.store(out, acc.to(tl.float32), mask)
