"""Where the score of a query and a key lies: in the query's row, at the key's slot."""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory
from rafters.attention.triton.geometry import PerAxis, Windows
from rafters.attention.triton.memory import HeadView


@triton.jit
def steps_of(slots: HeadView, axes: PerAxis) -> PerAxis:
    """In elements, from a slot to that of the next key along each axis."""
    steps: PerAxis = (slots.channel,)
    for i in tl.static_range(len(axes) - 1, 0, -1):
        steps = (steps[0] * axes[i].size,) + steps
    return steps


@triton.jit
def of_pairs(
    slots: HeadView, axes: PerAxis, windows: Windows, query_corner: PerAxis, key_corner: PerAxis,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers, with a row for each query. `windows` is the queries'."""
    steps = steps_of(slots, axes)
    rows = memory.distances(slots.steps, query_corner, QUERIES)
    apart: PerAxis = ()
    for i in tl.static_range(len(axes)):
        rows += (query_corner[i] - windows.firsts[i]) * steps[i]
        apart += (key_corner[i] - query_corner[i],)
    return slots.base + (rows[:, None] + memory.distances(steps, apart, KEYS)[None, :])


@triton.jit
def of_additional(
    slots: HeadView, axes: PerAxis, corner: PerAxis, start: tl.tensor,
    QUERIES: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers, with a row for each query, and a column for each additional key from `start`."""
    window = steps_of(slots, axes)[0] * axes[0].size
    columns = window + (start + tl.arange(0, COUNT)) * slots.channel
    return memory.tokens(slots, corner, QUERIES)[:, None] + columns[None, :]


@triton.jit
def with_spare(windows: Windows, axes: PerAxis) -> Windows:
    """Each query's window at its full size, even where a causal axis cuts it short."""
    ends: PerAxis = ()
    halo_end: PerAxis = ()
    for i in tl.static_range(len(axes)):
        ends += (windows.firsts[i] + axes[i].size,)
        halo_end += (tl.maximum(windows.halo_end[i], axes[i].size),)
    return Windows(windows.firsts, ends, windows.halo_first, halo_end)


@triton.jit
def listed(windows: Windows, valid: tl.tensor, corner: PerAxis, KEYS: tl.constexpr) -> tl.tensor:
    """Which pairs of these queries and a tile's keys have a slot."""
    return geometry.in_window(windows, corner, KEYS, len(KEYS)) & valid[:, None]
