"""The forward: a program owns a tile of queries, and takes an online softmax over their halo.

Small windows are bound by the halo's traffic from L2 and by the work per score, large ones by the
tensor cores.
"""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Heads, Layout
from rafters.attention.triton.geometry import PerAxis


@triton.jit
def _absorb(
    top: tl.tensor, total: tl.tensor, out: tl.tensor, logits: tl.tensor, v: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(logits, 1))
    shift = scores.finite_or_zero(new_top)
    weights = scores.exp(logits - shift[:, None])
    decay = scores.exp(top - shift)
    out = scores.accumulate(out * decay[:, None], weights, v)
    return new_top, total * decay + tl.sum(weights, 1), out


@triton.jit
def attention_forward(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    more_k_ptr: tl.tensor, more_v_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    more_k_layout: Layout, more_v_layout: Layout, out_layout: Layout, lse_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor, more: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
) -> None:  # fmt: skip
    place = geometry.own_place(axes, heads, OWN)
    key_head, _ = geometry.divide(place.head, heads.shared)
    reach = geometry.reach_of(place, axes, OWN, False)
    own = geometry.before(place.lengths, place.corner, OWN)
    queries = memory.slab(q_ptr, q_layout, place, place.head, axes)
    q = memory.load(queries, place.corner, own, OWN, D)

    top = tl.full((geometry.volume(OWN),), scores.NEVER, tl.float32)
    total = tl.zeros_like(top)
    out = tl.zeros((geometry.volume(OWN), memory.padded(DV)), tl.float32)

    keys = memory.slab(k_ptr, k_layout, place, key_head, axes)
    values = memory.slab(v_ptr, v_layout, place, key_head, axes)
    corner = reach.halo_first
    for _step in range(geometry.steps(reach, OTHER)):
        wanted = geometry.before(reach.halo_end, corner, OTHER)
        wanted = memory.unhidden(wanted, mask_ptr, mask_layout, place, axes, corner, OTHER)
        k = memory.load(keys, corner, wanted, OTHER, D)
        v = memory.load(values, corner, wanted, OTHER, DV)
        logits = scores.logits(
            q, k, scale, own, wanted, rpb_ptr, rpb_layout, place.head, place, reach, corner, axes,
            OWN, OTHER, False, mask_ptr is not None,
        )  # fmt: skip
        top, total, out = _absorb(top, total, out, logits, v)
        corner = geometry.advance(corner, reach, OTHER)

    if more_k_ptr is not None:
        ROW: tl.constexpr = geometry.flat(OTHER)
        more_keys = memory.whole_slab(more_k_ptr, more_k_layout, place.batch, key_head)
        more_values = memory.whole_slab(more_v_ptr, more_v_layout, place.batch, key_head)
        for start in range(0, geometry.at_least_one(more), geometry.volume(ROW)):
            wanted = geometry.before((more,), (start,), ROW)
            k = memory.load(more_keys, (start,), wanted, ROW, D)
            v = memory.load(more_values, (start,), wanted, ROW, DV)
            logits = scores.plain_logits(q, k, scale, wanted, False)
            top, total, out = _absorb(top, total, out, logits, v)

    total = tl.where(total == 0, 1.0, total)  # a query without keys: zeros, and an lse of -inf
    outs = memory.slab(out_ptr, out_layout, place, place.head, axes)
    memory.store(outs, place.corner, own, out * tl.div_rn(1.0, total)[:, None], OWN, DV)
    lses = memory.slab(lse_ptr, lse_layout, place, place.head, axes)
    tl.store(memory.tokens(lses, place.corner, OWN), top + tl.log(total), own)
