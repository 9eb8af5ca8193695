"""The gradients of queries, keys and values. Each has one owner, so nothing is atomic.

With weights p = exp(logit - lse), a logit's gradient is p * (grad . v - delta), where
delta = grad . out - grad_lse. The first kernel owns queries and also stores delta. The second owns
keys and values, and walks the queries that see them. They are bound as the forward is.
"""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Heads, Layout
from rafters.attention.triton.geometry import PerAxis


@triton.jit
def logit_gradients(
    logits: tl.tensor, lse: tl.tensor, delta: tl.tensor, grad: tl.tensor, v: tl.tensor
) -> tl.tensor:
    """A row for each query."""
    weights = scores.exp(logits - scores.finite_or_zero(lse)[:, None])
    return weights * (scores.product(grad, tl.trans(v)) - delta[:, None])


@triton.jit
def add_queries(
    dk: tl.tensor, dv: tl.tensor, logits: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    q: tl.tensor, grad: tl.tensor, v: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """What a tile of queries gives to keys and values. `logits` has a row for each key."""
    weights = scores.exp(logits - scores.by_column(lse)[None, :])
    gradients = scores.product(v, tl.trans(grad), True) - scores.by_column(delta)[None, :]
    gradients *= weights
    return scores.accumulate(dk, gradients, q), scores.accumulate(dv, weights, grad)


@triton.jit
def _row_products(grad: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Rounded as grad . v is, so that the two cancel where one key has all the weight."""
    rows = tl.arange(0, grad.shape[0])
    is_diagonal = rows[:, None] == rows[None, :]
    return tl.sum(tl.where(is_diagonal, scores.product(grad, tl.trans(out)), 0.0), 1)


@triton.jit
def attention_dq(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    more_k_ptr: tl.tensor, more_v_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    grad_ptr: tl.tensor, grad_lse_ptr: tl.tensor, delta_ptr: tl.tensor, dq_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    more_k_layout: Layout, more_v_layout: Layout, out_layout: Layout, lse_layout: Layout,
    grad_layout: Layout, grad_lse_layout: Layout, delta_layout: Layout, dq_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor, more: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
) -> None:  # fmt: skip
    place = geometry.own_place(axes, heads, OWN)
    head, home = place.head, place.corner
    key_head, _ = geometry.divide(head, heads.shared)
    reach = geometry.reach_of(place, axes, OWN, False)
    own = geometry.before(place.lengths, home, OWN)

    q = memory.load(memory.slab(q_ptr, q_layout, place, head, axes), home, own, OWN, D)
    grad = memory.load(memory.slab(grad_ptr, grad_layout, place, head, axes), home, own, OWN, DV)
    out = memory.load(memory.slab(out_ptr, out_layout, place, head, axes), home, own, OWN, DV)
    lse = memory.load_one(memory.slab(lse_ptr, lse_layout, place, head, axes), home, own, OWN)
    delta = _row_products(grad, out)
    if grad_lse_ptr is not None:
        grad_lses = memory.slab(grad_lse_ptr, grad_lse_layout, place, head, axes)
        delta -= tl.where(lse == scores.NEVER, 0.0, memory.load_one(grad_lses, home, own, OWN))
    deltas = memory.slab(delta_ptr, delta_layout, place, head, axes)
    tl.store(memory.tokens(deltas, home, OWN), delta, own)

    dq = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    keys = memory.slab(k_ptr, k_layout, place, key_head, axes)
    values = memory.slab(v_ptr, v_layout, place, key_head, axes)
    corner = reach.halo_first
    for _step in range(geometry.steps(reach, OTHER)):
        wanted = geometry.before(reach.halo_end, corner, OTHER)
        wanted = memory.unhidden(wanted, mask_ptr, mask_layout, place, axes, corner, OTHER)
        k = memory.load(keys, corner, wanted, OTHER, D)
        v = memory.load(values, corner, wanted, OTHER, DV)
        logits = scores.logits(
            q, k, scale, own, wanted, rpb_ptr, rpb_layout, head, place, reach, corner, axes,
            OWN, OTHER, False, mask_ptr is not None,
        )  # fmt: skip
        dq = scores.accumulate(dq, logit_gradients(logits, lse, delta, grad, v), k)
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
            dq = scores.accumulate(dq, logit_gradients(logits, lse, delta, grad, v), k)

    memory.store(memory.slab(dq_ptr, dq_layout, place, head, axes), home, own, dq * scale, OWN, D)


@triton.jit
def attention_dkdv(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    lse_ptr: tl.tensor, grad_ptr: tl.tensor, delta_ptr: tl.tensor,
    dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    lse_layout: Layout, grad_layout: Layout, delta_layout: Layout,
    dk_layout: Layout, dv_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
) -> None:  # fmt: skip
    place = geometry.own_place(axes, heads, OWN)
    key_head, home = place.head, place.corner
    reach = geometry.reach_of(place, axes, OWN, True)
    own = geometry.before(place.lengths, home, OWN)
    shown = memory.unhidden(own, mask_ptr, mask_layout, place, axes, home, OWN)
    k = memory.load(memory.slab(k_ptr, k_layout, place, key_head, axes), home, shown, OWN, D)
    v = memory.load(memory.slab(v_ptr, v_layout, place, key_head, axes), home, shown, OWN, DV)

    dk = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    dv = tl.zeros((geometry.volume(OWN), memory.padded(DV)), tl.float32)
    for member in range(heads.shared.number):
        head = key_head * heads.shared.number + member
        queries = memory.slab(q_ptr, q_layout, place, head, axes)
        grads = memory.slab(grad_ptr, grad_layout, place, head, axes)
        lses = memory.slab(lse_ptr, lse_layout, place, head, axes)
        deltas = memory.slab(delta_ptr, delta_layout, place, head, axes)
        corner = reach.halo_first
        for _step in range(geometry.steps(reach, OTHER)):
            wanted = geometry.before(reach.halo_end, corner, OTHER)
            q = memory.load(queries, corner, wanted, OTHER, D)
            grad = memory.load(grads, corner, wanted, OTHER, DV)
            lse = memory.load_one(lses, corner, wanted, OTHER)
            delta = memory.load_one(deltas, corner, wanted, OTHER)
            if rpb_ptr is not None or mask_ptr is not None:
                lse = scores.finite_or_zero(lse)
            logits = scores.logits(
                k, q, scale, shown, wanted, rpb_ptr, rpb_layout, head, place, reach, corner, axes,
                OWN, OTHER, True, mask_ptr is not None,
            )  # fmt: skip
            dk, dv = add_queries(dk, dv, logits, lse, delta, q, grad, v)
            corner = geometry.advance(corner, reach, OTHER)

    if mask_ptr is not None:  # even beside a NaN
        dk, dv = tl.where(shown[:, None], dk, 0.0), tl.where(shown[:, None], dv, 0.0)
    dks = memory.slab(dk_ptr, dk_layout, place, key_head, axes)
    memory.store(dks, home, own, dk * scale, OWN, D)
    memory.store(memory.slab(dv_ptr, dv_layout, place, key_head, axes), home, own, dv, OWN, DV)
