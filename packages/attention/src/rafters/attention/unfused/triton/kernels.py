"""The three products of unfused attention. Each one's gradients are the other two.

A program owns a tile of tokens and walks their halo, as the fused kernels do, with a dense product
for each pair of tiles. The pairs inside a window are written to their slots, or read from them,
one element at a time. That traffic through the L1 cache is the bound.
"""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Heads, Layout
from rafters.attention.triton.geometry import PerAxis, Place
from rafters.attention.unfused.triton import slots

_LONG_SUM = tl.constexpr(32)  # a score is a result here, and has no softmax to hide its error


@triton.jit
def unfused_scores(
    q_ptr: tl.tensor, k_ptr: tl.tensor, rpb_ptr: tl.tensor, more_k_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, rpb_layout: Layout, more_k_layout: Layout,
    out_layout: Layout,
    axes: PerAxis, heads: Heads, more: tl.tensor, spare: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Each slot gets query . key + bias, or else `spare`."""
    place = geometry.own_place(axes, heads, OWN)
    head, home = place.head, place.corner
    seen = geometry.reach_of(place, axes, OWN, False)
    reach = slots.with_spare(seen, axes)
    own = geometry.before(place.lengths, home, OWN)
    q = memory.load(memory.slab(q_ptr, q_layout, place, head, axes), home, own, OWN, D)
    keys = memory.slab(k_ptr, k_layout, place, head, axes)
    outs = memory.slab(out_ptr, out_layout, place, head, axes)

    corner = reach.halo_first
    for _step in range(geometry.steps(reach, OTHER)):
        k = memory.load(keys, corner, geometry.before(reach.halo_end, corner, OTHER), OTHER, D)
        out = scores.product(q, tl.trans(k), False, _LONG_SUM)
        listed = slots.listed(reach, own, corner, OTHER)
        if rpb_ptr is not None:
            out += scores.bias(
                rpb_ptr, rpb_layout, head, axes, home, corner, listed, OWN, OTHER, False
            )
        for i in tl.static_range(len(axes)):
            if axes[i].causal:
                out = tl.where(geometry.meets_along(seen, corner, OTHER, i), out, spare)
        pointers = slots.of_pairs(outs, axes, reach, home, corner, OWN, OTHER)
        tl.store(pointers, out.to(q.dtype), listed)
        corner = geometry.advance(corner, reach, OTHER)

    if more_k_ptr is not None:
        ROW: tl.constexpr = geometry.flat(OTHER)
        more_keys = memory.whole_slab(more_k_ptr, more_k_layout, place.batch, head)
        for start in range(0, more, ROW[0]):
            wanted = geometry.before((more,), (start,), ROW)
            k = memory.load(more_keys, (start,), wanted, ROW, D)
            out = scores.product(q, tl.trans(k), False, _LONG_SUM)
            pointers = slots.of_additional(outs, axes, home, start, OWN, ROW[0])
            tl.store(pointers, out.to(q.dtype), own[:, None] & wanted[None, :])


@triton.jit
def unfused_gather(
    attn_ptr: tl.tensor, k_ptr: tl.tensor, more_k_ptr: tl.tensor, out_ptr: tl.tensor,
    attn_layout: Layout, k_layout: Layout, more_k_layout: Layout, out_layout: Layout,
    axes: PerAxis, heads: Heads, more: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Each query gets the sum of its keys, weighted by its slots."""
    place = geometry.own_place(axes, heads, OWN)
    head, home = place.head, place.corner
    reach = geometry.reach_of(place, axes, OWN, False)
    own = geometry.before(place.lengths, home, OWN)
    keys = memory.slab(k_ptr, k_layout, place, head, axes)
    attn = memory.slab(attn_ptr, attn_layout, place, head, axes)

    out = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    corner = reach.halo_first
    for _step in range(geometry.steps(reach, OTHER)):
        k = memory.load(keys, corner, geometry.before(reach.halo_end, corner, OTHER), OTHER, D)
        pointers = slots.of_pairs(attn, axes, reach, home, corner, OWN, OTHER)
        weights = tl.load(pointers, slots.listed(reach, own, corner, OTHER), other=0.0)
        out = scores.accumulate(out, weights, k)
        corner = geometry.advance(corner, reach, OTHER)

    if more_k_ptr is not None:
        ROW: tl.constexpr = geometry.flat(OTHER)
        more_keys = memory.whole_slab(more_k_ptr, more_k_layout, place.batch, head)
        for start in range(0, more, ROW[0]):
            wanted = geometry.before((more,), (start,), ROW)
            pointers = slots.of_additional(attn, axes, home, start, OWN, ROW[0])
            weights = tl.load(pointers, own[:, None] & wanted[None, :], other=0.0)
            out = scores.accumulate(out, weights, memory.load(more_keys, (start,), wanted, ROW, D))

    memory.store(memory.slab(out_ptr, out_layout, place, head, axes), home, own, out, OWN, D)


@triton.jit
def unfused_spread(
    attn_ptr: tl.tensor, q_ptr: tl.tensor, out_ptr: tl.tensor,
    attn_layout: Layout, q_layout: Layout, out_layout: Layout,
    axes: PerAxis, heads: Heads,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Each key gets the sum of the queries that see it, weighted by their slots for it."""
    place = geometry.own_place(axes, heads, OWN)
    head, home = place.head, place.corner
    audience = geometry.reach_of(place, axes, OWN, True)
    queries = memory.slab(q_ptr, q_layout, place, head, axes)
    attn = memory.slab(attn_ptr, attn_layout, place, head, axes)

    out = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    corner = audience.halo_first
    for _step in range(geometry.steps(audience, OTHER)):
        wanted = geometry.before(audience.halo_end, corner, OTHER)
        q = memory.load(queries, corner, wanted, OTHER, D)
        there = Place(place.batch, head, place.groups, place.lengths, corner)
        reach = geometry.reach_of(there, axes, OTHER, False)
        pointers = slots.of_pairs(attn, axes, reach, corner, home, OTHER, OWN)
        weights = tl.load(pointers, slots.listed(reach, wanted, home, OWN), other=0.0)
        out = scores.accumulate(out, tl.trans(weights), q)
        corner = geometry.advance(corner, audience, OTHER)

    own = geometry.before(place.lengths, home, OWN)
    memory.store(memory.slab(out_ptr, out_layout, place, head, axes), home, own, out, OWN, D)
