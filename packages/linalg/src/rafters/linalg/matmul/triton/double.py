"""A float32 product summed in float64, a tile per program. The float64 units bound it."""

import triton
import triton.language as tl

from rafters.linalg.matmul.triton.matrices import addresses, tile_of
from rafters.linalg.matmul.triton.scales import GROUPS, SIZE, lead, scales_of


@triton.jit
def matmul_double(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    verdict: tl.tensor, shape: tl.tuple, batch: tl.tuple, a_strides: tl.tuple, b_strides: tl.tuple,
    out_strides: tl.tuple, scale_strides: tl.tuple, TILE: tl.constexpr, DEPTH: tl.constexpr,
    FLAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """With a verdict on tiles of the shape FLAGGED, it replaces only NaNs and leaders."""
    matrix, down, across = tile_of(shape[0], shape[1], TILE, TILE)
    rows = (down * TILE + tl.arange(0, TILE))[:, None]
    columns = (across * TILE + tl.arange(0, TILE))[None, :]
    has_row, has_column = rows < shape[0], columns < shape[1]
    out, wanted = addresses(out, matrix, rows, columns, batch, out_strides), has_row & has_column
    if verdict is not None:
        row = scales_of(a_scales, matrix, rows, batch, scale_strides[0])
        column = scales_of(b_scales, matrix, columns, batch, scale_strides[1])
        sizes = tl.load(row + SIZE, has_row, 0.0), tl.load(column + SIZE, has_column, 0.0)
        tile = matrix * tl.cdiv(shape[0], FLAGGED[0]) + down * TILE // FLAGGED[0]
        tile = tile * tl.cdiv(shape[1], FLAGGED[1]) + across * TILE // FLAGGED[1]
        least = lead(verdict)
        if (tl.load(verdict + GROUPS + tile) == 0) & (tl.max(sizes[0]) * tl.max(sizes[1]) <= least):
            return

    places = tl.arange(0, DEPTH)
    a = addresses(a, matrix, rows, places[None, :], batch, a_strides)
    b = addresses(b, matrix, columns, places[:, None], batch, b_strides)
    total = tl.zeros((TILE, TILE), tl.float64)
    for k in range(0, shape[2], DEPTH):
        inside = places < shape[2] - k
        of_a = tl.load(a + k * a_strides[1], has_row & inside[None, :], 0.0)
        of_b = tl.load(b + k * b_strides[1], has_column & inside[:, None], 0.0)
        total = tl.dot(of_a.to(tl.float64), of_b.to(tl.float64), total, out_dtype=tl.float64)
    if verdict is not None:
        before = tl.load(out, wanted, 0.0)
        wanted &= (before != before) | (sizes[0] * sizes[1] > least)
    tl.store(out, total.to(tl.float32), wanted)
