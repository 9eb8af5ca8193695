"""Kernels that copy a float32 operand into the form that the tensor cores take. Memory bounds them.

The copy's lines are contiguous, and padded with zeros to `padded` values.
"""

import triton
import triton.language as tl

from rafters.core.triton_dot import nearest_tf32
from rafters.linalg.matmul.triton.matrices import addresses

# As in halves.cuh, which gives the reasons.
LOW_SCALE = tl.constexpr(2048.0)
FAINT = tl.constexpr(2.0**-13)
LOSS_UNIT = tl.constexpr(2.0**-38)
SAFE_SUM = tl.constexpr(2.0)


@triton.jit
def matmul_round(
    source: tl.tensor, target: tl.tensor, count: tl.tensor, depth: tl.tensor, padded: tl.tensor,
    batch: tl.tuple, strides: tl.tuple, LINES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds to TF32. A program takes one tile of a matrix with `count` lines."""
    strips, stretches = tl.cdiv(count, LINES), tl.cdiv(padded, DEPTH)
    strip, k = tl.program_id(0) // stretches, tl.program_id(0) % stretches * DEPTH
    matrix, lines = strip // strips, (strip % strips * LINES + tl.arange(0, LINES))[:, None]
    places = (k + tl.arange(0, DEPTH))[None, :]
    inside = (lines < count) & (places < depth)
    x = tl.load(addresses(source, matrix, lines, places, batch, strides), inside, 0.0)
    rounded = tl.where(x == x, nearest_tf32(x), float("nan"))
    target += (matrix * count + lines) * padded + places
    tl.store(target, rounded, (lines < count) & (places < padded))


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def matmul_split(
    source: tl.tensor, halves: tl.tensor, scales: tl.tensor, count: tl.tensor, depth: tl.tensor,
    padded: tl.tensor, batch: tl.tuple, strides: tl.tuple, LINES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Splits into float16: a line's high halves, then its low ones. A program reads a strip of
    lines twice. For each, `scales` gets the root of its scale and the loss of its faint values."""
    strips = tl.cdiv(count, LINES)
    matrix = tl.program_id(0) // strips
    lines = (tl.program_id(0) % strips * LINES + tl.arange(0, LINES))[:, None]
    places = tl.arange(0, DEPTH)[None, :]
    source = addresses(source, matrix, lines, places, batch, strides)
    halves += (matrix * count + lines) * 2 * padded + places

    peaks = tl.zeros((LINES, DEPTH), tl.int32)
    for k in range(0, depth, DEPTH):
        x = tl.load(source + k * strides[1], (lines < count) & (k + places < depth), 0.0)
        peaks = tl.maximum(peaks, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    exponent = (tl.max(peaks, 1, keep_dims=True) >> 23) - 127
    half = tl.maximum((exponent - 13) >> 1, -63)

    loss = tl.zeros((LINES, DEPTH), tl.float32)
    for k in range(0, padded, DEPTH):
        x = tl.load(source + k * strides[1], (lines < count) & (k + places < depth), 0.0)
        scaled = x * _power_of_two(-2 * half)
        high = scaled.to(tl.float16)
        rest = (scaled - high.to(tl.float32)) * LOW_SCALE
        low = rest.to(tl.float16)
        lost = tl.abs(rest - low.to(tl.float32)) * (1 / LOW_SCALE / LOSS_UNIT)
        is_faint = (x != 0) & (tl.abs(scaled) < FAINT)
        loss += tl.where(is_faint, tl.maximum(lost, 0.125), 0.0)  # scaling may underflow
        inside = (lines < count) & (k + places < padded)
        tl.store(halves + k, high, inside)
        tl.store(halves + k + padded, low, inside)

    scales += (matrix * count + lines) * 2
    tl.store(scales, tl.where(exponent == 128, float("nan"), _power_of_two(half)), lines < count)
    tl.store(scales + 1, tl.sum(loss, 1, keep_dims=True), lines < count)
