"""Kernels that copy a float32 operand into the form that the tensor cores take. Memory bounds them.

The copy's lines are contiguous, and padded with zeros to `padded` values.
"""

import triton
import triton.language as tl

from rafters.core.triton_dot import nearest_tf32
from rafters.linalg.matmul.triton.matrices import addresses
from rafters.linalg.matmul.triton.scales import (
    FAINT,
    FIELDS,
    GROUPS,
    LEAST,
    LOSS,
    LOSS_UNIT,
    LOW_SCALE,
    MOST,
    ROOT,
    SIZE,
    dwarfed_sums,
    line_size,
)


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
    source: tl.tensor, halves: tl.tensor, scales: tl.tensor, verdict: tl.tensor, count: tl.tensor,
    depth: tl.tensor, padded: tl.tensor, batch: tl.tuple, strides: tl.tuple, LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Splits into float16: a line's high halves, then its low ones. A program reads a strip of
    lines twice. It fills their `scales`, and clears the groups of the `verdict`."""
    tl.store(verdict + tl.arange(0, GROUPS), 0, tl.program_id(0) == 0)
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
    peak = tl.max(peaks, 1, keep_dims=True)
    exponent = (peak >> 23) - 127
    half = tl.maximum((exponent - 13) >> 1, -63)

    loss = tl.zeros((LINES, DEPTH), tl.float32)
    totals, signs = tl.zeros_like(loss), tl.zeros_like(loss)
    for k in range(0, padded, DEPTH):
        x = tl.load(source + k * strides[1], (lines < count) & (k + places < depth), 0.0)
        scaled = x * _power_of_two(-2 * half)
        high = scaled.to(tl.float16)
        rest = (scaled - high.to(tl.float32)) * LOW_SCALE
        low = rest.to(tl.float16)
        lost = tl.abs(rest - low.to(tl.float32)) * (1 / LOW_SCALE / LOSS_UNIT)
        is_faint = (x != 0) & (tl.abs(scaled) < FAINT)
        loss += tl.where(is_faint, tl.maximum(lost, 0.125), 0.0)  # scaling may underflow
        totals += tl.abs(scaled)
        signs += tl.clamp(scaled * (1 / LOSS_UNIT), -1.0, 1.0)
        inside = (lines < count) & (k + places < padded)
        tl.store(halves + k, high, inside)
        tl.store(halves + k + padded, low, inside)

    length, root = tl.cast(depth, tl.float32), _power_of_two(half)
    peak = peak.to(tl.float32, bitcast=True) * _power_of_two(-2 * half)
    mean = tl.sum(totals, 1, keep_dims=True) / length
    least, most = dwarfed_sums(peak, mean, tl.sum(signs, 1, keep_dims=True) / length, length)
    is_finite, exists = exponent < 128, lines < count
    scales += (matrix * count + lines) * FIELDS
    tl.store(scales + ROOT, tl.where(is_finite, root, float("nan")), exists)
    tl.store(scales + LOSS, tl.sum(loss, 1, keep_dims=True), exists)
    tl.store(scales + LEAST, least, exists)
    tl.store(scales + MOST, most, exists)
    tl.store(scales + SIZE, tl.where(is_finite, line_size(peak, mean, length) * root, 0.0), exists)
