"""Finds the k-th best key of a row: in registers if it fits a tile, and else by radix selection.

Both return a threshold, and how many of the scores that tie at it win. All lower keys do.
"""

import triton
import triton.language as tl


@triton.jit
def keys_of(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Unsigned, below 2 to the scores' bits, and lower for a better one."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    HIGHEST: tl.constexpr = (1 << (BITS - 1)) - 1
    if x.dtype.is_floating():
        INFINITY: tl.constexpr = HIGHEST >> x.dtype.fp_mantissa_width << x.dtype.fp_mantissa_width
        bits = x.to(tl.int32 if BITS == 32 else tl.int16, bitcast=True).to(tl.int32)
        magnitude = bits & HIGHEST
        ordinal = tl.where(magnitude > INFINITY, HIGHEST, tl.where(bits < 0, -magnitude, magnitude))
    else:
        ordinal = x.to(tl.int64 if BITS == 64 else tl.int32)
        if x.dtype.is_int_unsigned():
            ordinal -= HIGHEST + 1
    return (
        (~ordinal if LARGEST else ordinal).to(tl.uint64 if BITS == 64 else tl.uint32) + HIGHEST + 1
    )


@triton.jit
def bisect(
    x: tl.tensor, present: tl.tensor, rank: tl.tensor, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A bit at a time, until just `rank` keys are lower."""
    keys = keys_of(x, LARGEST)
    threshold = tl.zeros((), keys.dtype)
    keys = tl.where(present, keys, threshold - 1)
    bit = (threshold + 1) << (x.dtype.primitive_bitwidth - 1)
    lower = rank * 0
    while (bit > 0) & (lower < rank):
        count = tl.sum((keys < (threshold | bit)).to(tl.int32)).to(rank.dtype)
        threshold = tl.where(count <= rank, threshold | bit, threshold)
        lower = tl.where(count <= rank, count, lower)
        bit >>= 1
    return threshold, rank - lower


@triton.jit
def count_digits(
    row: tl.tensor, stride: tl.tensor, length: tl.tensor, low: tl.tensor,
    shift: tl.tensor, LARGEST: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many keys have each of the 16 values of `(key - low) >> shift`.

    A lane counts eight scores in the nibbles of a word, and up to 31 such words in the bytes of
    two. That is several times faster than `tl.histogram`.
    """
    NIBBLES: tl.constexpr = 0x0F0F0F0F0F0F0F0F
    LANES: tl.constexpr = COLUMNS // 8
    # Triton lays threads along the first axis, so the sum over the second needs no shuffle.
    offsets = tl.arange(0, LANES)[:, None] + tl.arange(0, 8)[None, :] * LANES
    steps = offsets.to(tl.int64) * stride
    digits = tl.arange(0, 16)[None, :]
    counts = tl.zeros((16,), tl.int64)
    for chunk in range(0, length, 31 * COLUMNS):
        even, odd = tl.zeros((LANES,), tl.int64), tl.zeros((LANES,), tl.int64)
        for first in range(chunk, tl.minimum(chunk + 31 * COLUMNS, length), COLUMNS):
            inside = offsets < tl.minimum(length - first, COLUMNS).to(tl.int32)
            digit = (keys_of(tl.load(row + first * stride + steps, inside), LARGEST) - low) >> shift
            word = tl.sum((inside & (digit < 16)).to(tl.int64) << (digit % 16 * 4).to(tl.int64), 1)
            even += word & NIBBLES
            odd += word >> 4 & NIBBLES
        words = tl.where(digits % 2 == 0, even[:, None], odd[:, None])
        counts += tl.sum((words >> digits // 2 * 8).to(tl.int32) & 255, 0)
    return counts


@triton.jit
def find_threshold(
    row: tl.tensor, stride: tl.tensor, length: tl.tensor, rank: tl.tensor,
    LARGEST: tl.constexpr, HELD: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A row longer than HELD takes a pass for every four bits."""
    BITS: tl.constexpr = row.dtype.element_ty.primitive_bitwidth
    low = tl.zeros((), tl.uint64 if BITS == 64 else tl.uint32)
    if length <= HELD:
        present = tl.arange(0, HELD) < length.to(tl.int32)
        x = tl.load(row + tl.arange(0, HELD).to(tl.int64) * stride, present)
        low, ties = bisect(x, present, rank.to(tl.int32), LARGEST)
        rank = ties.to(tl.int64)
    else:
        shift = low + BITS
        while (shift > 0) & (rank > 0):
            shift -= 4
            counts = count_digits(row, stride, length, low, shift, LARGEST, COLUMNS)
            all_win = (tl.cumsum(counts) <= rank) & (tl.arange(0, 16) < 15)
            rank -= tl.sum(tl.where(all_win, counts, 0))
            low += tl.sum(all_win.to(low.dtype)) << shift
    return low, rank
