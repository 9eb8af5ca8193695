"""Quantisation, bit for bit that of reference.py, and a kernel that does nothing else.

The rounding to float8 is spelled out in integers, because sm_80 has no instruction for it.
"""

import triton
import triton.language as tl

from rafters.core.triton_launch import is_interpreting

CONVERSION_TRUNCATES = tl.constexpr(is_interpreting())  # as the interpreter's to bfloat16 does


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if CONVERSION_TRUNCATES and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def magnitudes(y: tl.tensor) -> tl.tensor:
    """As bits. These order as integers do, with NaN above infinity."""
    return y.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_of(amax: tl.tensor, INT8: tl.constexpr, POW2: tl.constexpr) -> tl.tensor:
    least = tl.maximum(amax.to(tl.float32, bitcast=True), 1e-4)
    bits = tl.div_rn(least, 127.0 if INT8 else 448.0).to(tl.int32, bitcast=True)
    if POW2:
        bits = (bits + 0x7FFFFF) & 0x7F800000
    return tl.where(amax < 0x7F800000, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def encode(y: tl.tensor, scale: tl.tensor, INT8: tl.constexpr) -> tl.tensor:
    """The codes' bits. No quotient exceeds the limit by enough to round past it."""
    quotient = tl.div_rn(y, scale)
    if INT8:  # adding 1.5 * 2^23 leaves the nearest integer in the low bits
        code = (quotient + 12582912.0).to(tl.int32, bitcast=True)
    else:
        bits = magnitudes(quotient)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(quotient) + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = quotient.to(tl.int32, bitcast=True) >> 24 & 0x80
        code = tl.where(tl.abs(quotient) < 0.015625, subnormal, normal) | sign
    return tl.where(scale == scale, code, 0 if INT8 else 0x7F).to(tl.int8)


@triton.jit
def hadamard_groups(
    source: tl.tensor, codes: tl.tensor, scales: tl.tensor, count: tl.tensor, size: tl.tensor,
    GROUPS: tl.constexpr, COLUMNS: tl.constexpr, INT8: tl.constexpr, POW2: tl.constexpr,
) -> None:  # fmt: skip
    """For groups that no tile holds whole. It reads each twice, the second time from cache."""
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = groups * size + columns

    amaxes = tl.zeros((GROUPS, COLUMNS), tl.int32)
    for first in range(0, size, COLUMNS):
        mask = (groups < count) & (first + columns < size)
        y = tl.load(source + offsets + first, mask, other=0.0).to(tl.float32)
        amaxes = tl.maximum(amaxes, magnitudes(y))
    scale = scale_of(tl.max(amaxes, 1, keep_dims=True), INT8, POW2)
    tl.store(scales + groups, scale, groups < count)

    bytes_ = codes.to(tl.pointer_type(tl.int8))
    for first in range(0, size, COLUMNS):
        mask = (groups < count) & (first + columns < size)
        y = tl.load(source + offsets + first, mask, other=0.0).to(tl.float32)
        tl.store(bytes_ + offsets + first, encode(y, scale, INT8), mask)
