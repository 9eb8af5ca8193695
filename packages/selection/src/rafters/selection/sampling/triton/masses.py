"""Entries, their masses, and the sums and searches over them.

A `source` is a pointer, a stride and a length: of a row's logits, or of listed int64 entries.
"""

import triton
import triton.language as tl

UNIT_MASS = tl.constexpr(2.0**40)
_COLUMN_BITS, LAST_COLUMN = tl.constexpr(22), tl.constexpr(2**22 - 1)
_NO_ENTRY = tl.constexpr(2**62)
FLOAT_MAX = tl.constexpr(3.402823466e38)


@triton.jit
def entries_of(logits: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """An order-preserving key above the column. The best token has the lowest entry."""
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits & 0x7FFFFFFF, -bits)
    return (keys.to(tl.int64) << _COLUMN_BITS) + columns


@triton.jit
def logits_of(entries: tl.tensor) -> tl.tensor:
    keys = (entries >> _COLUMN_BITS).to(tl.int32)
    magnitudes = tl.abs(keys).to(tl.float32, bitcast=True)
    return tl.where(keys > 0, -magnitudes, magnitudes)


@triton.jit
def log2_shares(logits: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """Of the best token's chance. `scale` is the row's maximum, and 2 log2(e) / temperature."""
    return (logits * 0.5 - scale[0] * 0.5) * scale[1]


@triton.jit
def masses_of(logits: tl.tensor, scale: tl.tuple) -> tl.tensor:
    return tl.ceil(tl.exp2(log2_shares(logits, scale)) * UNIT_MASS).to(tl.int64)


@triton.jit
def load_logits(row: tl.tuple, columns: tl.tensor) -> tl.tensor:
    found = tl.load(row[0] + columns * row[1], columns < row[2], other=float("-inf"))
    return found.to(tl.float32)


@triton.jit
def load_entries(source: tl.tuple, places: tl.tensor) -> tl.tensor:
    if source[0].dtype.element_ty == tl.int64:
        entries = tl.load(source[0] + places, places < source[2], other=_NO_ENTRY)
    else:
        entries = entries_of(load_logits(source, places), places)
    return entries


@triton.jit
def weight_through(
    source: tl.tuple, last: tl.tensor, scale: tl.tuple, BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the entries through `last`."""
    sums = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, source[2], BLOCK):
        entries = load_entries(source, start + tl.arange(0, BLOCK).to(tl.int64))
        if BY_MASS:
            sums += tl.where(entries <= last, masses_of(logits_of(entries), scale), 0)
        else:
            sums += (entries <= last).to(tl.int64)
    return tl.sum(sums)


@triton.jit
def bisect(
    source: tl.tuple, last: tl.tensor, target: tl.tensor, scale: tl.tuple,
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The lowest entry at which the weight reaches `target`; or `last`, if none before it does."""
    first = entries_of(scale[0], 0)
    while first < last:
        middle = first + ((last - first) >> 1)
        is_reached = weight_through(source, middle, scale, BY_MASS, BLOCK) >= target
        first, last = tl.where(is_reached, first, middle + 1), tl.where(is_reached, middle, last)
    return last


@triton.jit
def bisect_maxima(
    maxima: tl.tensor, weights: tl.tensor, last: tl.tensor, target: tl.tensor, row_max: tl.tensor
) -> tl.tensor:
    """Likewise among some of the row's logits, and only to a key. The row's entry is no higher."""
    keys = entries_of(maxima, 0) >> _COLUMN_BITS
    low, high = entries_of(row_max, 0) >> _COLUMN_BITS, last >> _COLUMN_BITS
    while low < high:
        middle = low + ((high - low) >> 1)
        is_reached = tl.sum(tl.where(keys <= middle, weights, 0)) >= target
        low, high = tl.where(is_reached, low, middle + 1), tl.where(is_reached, middle, high)
    return ((high + 1) << _COLUMN_BITS) - 1


@triton.jit
def share_of(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(tl.maximum(top_p, 0.0) * total.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def last_entry_from(floor: tl.tensor) -> tl.tensor:
    """That of the lowest float32 that is at least this float64."""
    rounded = tl.maximum(floor, -FLOAT_MAX).to(tl.float32)
    is_below = (rounded.to(tl.float64) < floor).to(tl.int64)
    return entries_of(rounded, LAST_COLUMN) - (is_below << _COLUMN_BITS)


@triton.jit
def draw(
    source: tl.tuple, last: tl.tensor, total: tl.tensor, uniform: tl.tensor, scale: tl.tuple,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One of the entries through `last`, whose mass is `total`."""
    left = (uniform * total.to(tl.float64)).to(tl.int64)  # of the mass before the drawn unit
    drawn, start = last * 0, last * 0
    while (left >= 0) & (start < source[2]):
        entries = load_entries(source, start + tl.arange(0, BLOCK))
        masses = tl.where(entries <= last, masses_of(logits_of(entries), scale), 0)
        mass = tl.sum(masses)
        if left < mass:
            through = tl.cumsum(masses, 0)
            drawn = tl.sum(tl.where((through - masses <= left) & (left < through), entries, 0))
        left -= mass
        start += BLOCK
    return drawn
