"""The gradients that all queries add to. As the fused call's, they are summed in fixed parts."""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Divisor, Heads, Layout
from rafters.attention.triton.geometry import PerAxis
from rafters.attention.unfused.triton import slots


@triton.jit
def unfused_drpb(
    attn_ptr: tl.tensor, parts_ptr: tl.tensor, attn_layout: Layout, parts_layout: Layout,
    axes: PerAxis, heads: Heads,
    batches: tl.tensor, batch_parts: Divisor, places: tl.tensor, place_parts: tl.tensor,
    entries: tl.tensor, slices: Divisor,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a run of one head's entries, and reads the slot that each query has for each.
    A part is some places of query tiles, in some images."""
    index, run = geometry.divide(tl.program_id(0), slices)
    part, head = geometry.divide(index, heads.inner)
    first_place, first_batch = geometry.divide(part, batch_parts)
    entry = run * OTHER[0] + tl.arange(0, OTHER[0])
    apart: PerAxis = ()  # key - query
    digits = entry
    for i in tl.static_range(len(axes) - 1, -1, -1):
        apart = (digits % (2 * axes[i].size - 1) - (axes[i].size - 1),) + apart
        digits //= 2 * axes[i].size - 1

    total = tl.zeros((geometry.volume(OWN), geometry.volume(OTHER)), tl.float32)
    for tile in range(first_place, places, place_parts):
        spot, _left = geometry.place_of(tile, 0, head, axes, OWN)
        reach = geometry.reach_of(spot, axes, OWN, False)
        attn = memory.slab(attn_ptr, attn_layout, spot, head, axes)
        steps = slots.steps_of(attn, axes)
        offsets = memory.distances(attn.steps, spot.corner, OWN)[:, None]
        listed = geometry.before(spot.lengths, spot.corner, OWN)[:, None]
        for i in tl.static_range(len(axes)):
            key = (spot.corner[i] + geometry.offsets(OWN, i))[:, None] + apart[i][None, :]
            listed &= (key >= reach.firsts[i][:, None]) & (key < reach.ends[i][:, None])
            offsets += (key - reach.firsts[i][:, None]) * steps[i]
        for batch in range(first_batch, batches, batch_parts.number):
            image = attn.base + tl.cast(batch, tl.int64) * attn_layout.batch
            total += tl.load(image + offsets, listed, other=0.0).to(tl.float32)

    table = memory.whole_slab(parts_ptr, parts_layout, part, head)
    tl.store(table.base + entry, tl.sum(total, 0), entry < entries)


@triton.jit
def unfused_dmore(
    attn_ptr: tl.tensor, q_ptr: tl.tensor, out_ptr: tl.tensor,
    attn_layout: Layout, q_layout: Layout, out_layout: Layout,
    axes: PerAxis, heads: Heads, more: tl.tensor,
    key_tiles: Divisor, batches: Divisor, places: tl.tensor, parts: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """`unfused_spread` for a row of additional keys. The result's batch axis is (part, batch), and
    `axes` have no dilation."""
    index, key_tile = geometry.divide(tl.program_id(0), key_tiles)
    row, head = geometry.divide(index, heads.inner)
    part, batch = geometry.divide(row, batches)
    home = (key_tile * OWN[0],)
    own = geometry.before((more,), home, OWN)
    queries = memory.whole_slab(q_ptr, q_layout, batch, head)
    attn = memory.whole_slab(attn_ptr, attn_layout, batch, head)

    out = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    for tile in range(part, places, parts):
        place, _left = geometry.place_of(tile, batch, head, axes, OTHER)
        wanted = geometry.before(place.lengths, place.corner, OTHER)
        pointers = slots.of_additional(attn, axes, place.corner, home[0], OTHER, OWN[0])
        weights = tl.load(pointers, wanted[:, None] & own[None, :], other=0.0)
        q = memory.load(queries, place.corner, wanted, OTHER, D)
        out = scores.accumulate(out, tl.trans(weights), q)
    memory.store(memory.whole_slab(out_ptr, out_layout, row, head), home, own, out, OWN, D)
