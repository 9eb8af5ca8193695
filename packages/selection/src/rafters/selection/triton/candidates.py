"""Shortens a row to its candidates in one read. A sample gives a threshold that a little more than
k scores pass, and those go to scratch memory in column order."""

import triton
import triton.language as tl

from rafters.selection.triton.threshold import bisect, keys_of


@triton.jit
def sampled_threshold(
    row: tl.tensor, stride: tl.tensor, length: tl.tensor, k: tl.tensor, LARGEST: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From evenly spaced runs of 8 scores. The margin is four standard deviations."""
    i = tl.arange(0, SAMPLES)
    columns = (i // 8 * 2 + 1) * length // (SAMPLES // 4) // 8 * 8 + i % 8
    x = tl.load(row + columns * stride, columns < length)
    expected = k.to(tl.float32) * SAMPLES / length.to(tl.float32)
    rank = tl.minimum(expected + 4 * tl.sqrt(expected) + 6, SAMPLES).to(tl.int32)
    return bisect(x, columns < length, rank, LARGEST)[0]


@triton.jit
def list_candidates(
    row: tl.tensor, stride: tl.tensor, length: tl.tensor, k: tl.tensor, scores: tl.tensor,
    columns: tl.tensor, capacity: tl.tensor, LARGEST: tl.constexpr, SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns their count. The lists are of use only if that is from k to `capacity`."""
    threshold = sampled_threshold(row, stride, length, k, LARGEST, SAMPLES)
    length, count, offsets = length.to(tl.int32), 0, tl.arange(0, COLUMNS)
    sources = row + offsets.to(tl.int64) * stride
    following = tl.load(sources, offsets < length)
    for first in range(0, length, COLUMNS):
        x = following
        following = tl.load(
            sources + (first + COLUMNS) * stride, offsets < length - first - COLUMNS
        )
        keys = keys_of(x, LARGEST)
        # Once k are listed, no further tie can win.
        passes = (keys < threshold) | ((keys == threshold) & (count < k))
        marks = (passes & (offsets < length - first)).to(tl.int32)
        found = tl.sum(marks)
        if (found > 0) & (count + found <= capacity):
            slots = count + tl.cumsum(marks) - 1
            tl.store(scores + slots, x, marks > 0)
            tl.store(columns + slots, first + offsets, marks > 0)
        count += found
    tl.debug_barrier()
    return tl.cast(count, tl.int64)
