"""Where the score of a query and a key lies: in the query's row, at the key's slot."""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory
from rafters.attention.triton.geometry import PerAxis, Reach
from rafters.attention.triton.memory import Slab


@triton.jit
def steps_of(slots: Slab, axes: PerAxis) -> PerAxis:
    """In elements, from a slot to that of the next key along each axis."""
    steps: PerAxis = (slots.channel,)
    for i in tl.static_range(len(axes) - 1, 0, -1):
        steps = (steps[0] * axes[i].size,) + steps
    return steps


@triton.jit
def of_pairs(
    slots: Slab, axes: PerAxis, reach: Reach, query_corner: PerAxis, key_corner: PerAxis,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers, with a row for each query. `reach` is the queries'."""
    steps = steps_of(slots, axes)
    rows = memory.distances(slots.steps, query_corner, QUERIES)
    apart: PerAxis = ()
    for i in tl.static_range(len(axes)):
        rows += (query_corner[i] - reach.firsts[i]) * steps[i]
        apart += (key_corner[i] - query_corner[i],)
    return slots.base + (rows[:, None] + memory.distances(steps, apart, KEYS)[None, :])


@triton.jit
def of_additional(
    slots: Slab, axes: PerAxis, corner: PerAxis, start: tl.tensor,
    QUERIES: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers, with a row for each query, and a column for each additional key from `start`."""
    window = steps_of(slots, axes)[0] * axes[0].size
    columns = window + (start + tl.arange(0, COUNT)) * slots.channel
    return memory.tokens(slots, corner, QUERIES)[:, None] + columns[None, :]


@triton.jit
def with_spare(reach: Reach, axes: PerAxis) -> Reach:
    """Each query's window at its full size, even where a causal axis cuts it short."""
    ends: PerAxis = ()
    halo_end: PerAxis = ()
    for i in tl.static_range(len(axes)):
        ends += (reach.firsts[i] + axes[i].size,)
        halo_end += (tl.maximum(reach.halo_end[i], axes[i].size),)
    return Reach(reach.firsts, ends, reach.halo_first, halo_end)


@triton.jit
def listed(reach: Reach, wanted: tl.tensor, corner: PerAxis, KEYS: tl.constexpr) -> tl.tensor:
    """Which pairs of these queries and a tile's keys have a slot."""
    return geometry.meets(reach, corner, KEYS, len(KEYS)) & wanted[:, None]
