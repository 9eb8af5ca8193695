"""Kernels that copy a float32 operand into the form that the tensor cores take. Bound by memory.

The copy is K-major, and its rows are padded with zeros to `padded` values.
"""

import triton
import triton.language as tl

from rafters.core.triton_dot import nearest_tf32
from rafters.linalg.matmul.triton.matrices import addresses
from rafters.linalg.matmul.triton.scales import (
    FIELDS,
    GROUPS,
    LOW_SCALE,
    LOWER,
    ROOT,
    TINY,
    UNDERFLOW,
    UNDERFLOW_UNIT,
    UPPER,
    WEIGHT,
    risky_range,
    row_weight,
)


@triton.jit
def matmul_round(
    source: tl.tensor, target: tl.tensor, count: tl.tensor, k_size: tl.tensor, padded: tl.tensor,
    batch: tl.tuple, strides: tl.tuple, TILE_MN: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds to TF32. A program takes one tile of a matrix with `count` rows."""
    strips, k_tiles = tl.cdiv(count, TILE_MN), tl.cdiv(padded, TILE_K)
    strip, k = tl.program_id(0) // k_tiles, tl.program_id(0) % k_tiles * TILE_K
    matrix, mn = strip // strips, (strip % strips * TILE_MN + tl.arange(0, TILE_MN))[:, None]
    ks = (k + tl.arange(0, TILE_K))[None, :]
    inside = (mn < count) & (ks < k_size)
    x = tl.load(addresses(source, matrix, mn, ks, batch, strides), inside, 0.0)
    rounded = tl.where(x == x, nearest_tf32(x), float("nan"))
    target += (matrix * count + mn) * padded + ks
    tl.store(target, rounded, (mn < count) & (ks < padded))


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def matmul_split(
    source: tl.tensor, parts: tl.tensor, scales: tl.tensor, repair_info: tl.tensor,
    count: tl.tensor, k_size: tl.tensor, padded: tl.tensor, batch: tl.tuple, strides: tl.tuple,
    TILE_MN: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """Splits into float16: a row's high parts, then its low parts. A program reads a strip of rows
    twice. It fills their `scales`, and clears the group weights of `repair_info`."""
    tl.store(repair_info + tl.arange(0, GROUPS), 0, tl.program_id(0) == 0)
    strips = tl.cdiv(count, TILE_MN)
    matrix = tl.program_id(0) // strips
    mn = (tl.program_id(0) % strips * TILE_MN + tl.arange(0, TILE_MN))[:, None]
    ks = tl.arange(0, TILE_K)[None, :]
    source = addresses(source, matrix, mn, ks, batch, strides)
    parts += (matrix * count + mn) * 2 * padded + ks

    amaxes = tl.zeros((TILE_MN, TILE_K), tl.int32)
    for k in range(0, k_size, TILE_K):
        x = tl.load(source + k * strides[1], (mn < count) & (k + ks < k_size), 0.0)
        amaxes = tl.maximum(amaxes, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    amax = tl.max(amaxes, 1, keep_dims=True)
    exponent = (amax >> 23) - 127
    half = tl.maximum((exponent - 13) >> 1, -63)

    underflow = tl.zeros((TILE_MN, TILE_K), tl.float32)
    magnitudes, signs = tl.zeros_like(underflow), tl.zeros_like(underflow)
    for k in range(0, padded, TILE_K):
        x = tl.load(source + k * strides[1], (mn < count) & (k + ks < k_size), 0.0)
        scaled = x * _power_of_two(-2 * half)
        high = scaled.to(tl.float16)
        rest = (scaled - high.to(tl.float32)) * LOW_SCALE
        low = rest.to(tl.float16)
        lost = tl.abs(rest - low.to(tl.float32)) * (1 / LOW_SCALE / UNDERFLOW_UNIT)
        is_tiny = (x != 0) & (tl.abs(scaled) < TINY)
        underflow += tl.where(is_tiny, tl.maximum(lost, 0.125), 0.0)  # scaling may underflow
        magnitudes += tl.abs(scaled)
        signs += tl.clamp(scaled * (1 / UNDERFLOW_UNIT), -1.0, 1.0)
        inside = (mn < count) & (k + ks < padded)
        tl.store(parts + k, high, inside)
        tl.store(parts + k + padded, low, inside)

    length, root = tl.cast(k_size, tl.float32), _power_of_two(half)
    amax = amax.to(tl.float32, bitcast=True) * _power_of_two(-2 * half)
    mean = tl.sum(magnitudes, 1, keep_dims=True) / length
    lower, upper = risky_range(amax, mean, tl.sum(signs, 1, keep_dims=True) / length, length)
    is_finite, exists = exponent < 128, mn < count
    scales += (matrix * count + mn) * FIELDS
    tl.store(scales + ROOT, tl.where(is_finite, root, float("nan")), exists)
    tl.store(scales + UNDERFLOW, tl.sum(underflow, 1, keep_dims=True), exists)
    tl.store(scales + LOWER, lower, exists)
    tl.store(scales + UPPER, upper, exists)
    tl.store(
        scales + WEIGHT, tl.where(is_finite, row_weight(amax, mean, length) * root, 0.0), exists
    )
