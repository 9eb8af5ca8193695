"""dQ, dK and dV. Each element is written by one program, so nothing is atomic.

With P = exp(S - lse), dS = P * (dO V^T - delta), where delta = dO . O - dlse. The first kernel owns
queries and also stores delta. The second owns keys and values, and loops over the queries that see
them. They are bound as the forward is.

dS is a sum over the channels of V. So wide values are taken in pieces, each with its own delta, and
dlse goes with the first.
"""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Heads, Layout
from rafters.attention.triton.geometry import PerAxis
from rafters.attention.triton.memory import halo_view, head_view, undilated_view


@triton.jit
def logit_gradients(
    logits: tl.tensor, lse: tl.tensor, delta: tl.tensor, grad: tl.tensor, v: tl.tensor
) -> tl.tensor:
    """dS, with a row for each query."""
    p = scores.exp(logits - scores.finite_or_zero(lse)[:, None])
    return p * (scores.product(grad, tl.trans(v)) - delta[:, None])


@triton.jit
def accumulate_dkdv(
    dk: tl.tensor, dv: tl.tensor, logits: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    q: tl.tensor, grad: tl.tensor, v: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a tile of queries' part of dK and dV. `logits` has a row for each key."""
    p = scores.exp(logits - scores.by_column(lse)[None, :])
    gradients = scores.product(v, tl.trans(grad), True) - scores.by_column(delta)[None, :]
    gradients *= p
    return scores.accumulate(dk, gradients, q), scores.accumulate(dv, p, grad)


@triton.jit
def _row_products(grad: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Rounded as grad . v is, so that the two cancel where one key has all the weight."""
    rows = tl.arange(0, grad.shape[0])
    is_diagonal = rows[:, None] == rows[None, :]
    return tl.sum(tl.where(is_diagonal, scores.product(grad, tl.trans(out)), 0.0), 1)


@triton.jit
def attention_dq(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    extra_k_ptr: tl.tensor, extra_v_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    grad_ptr: tl.tensor, grad_lse_ptr: tl.tensor, delta_ptr: tl.tensor, dq_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    extra_k_layout: Layout, extra_v_layout: Layout, out_layout: Layout, lse_layout: Layout,
    grad_layout: Layout, grad_lse_layout: Layout, delta_layout: Layout, dq_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor, extra: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    coord = geometry.own_coord(axes, heads, OWN)
    head, own_corner = coord.head, coord.corner
    key_head, _ = geometry.divide(head, heads.gqa_group)
    windows = geometry.windows_of(coord, axes, OWN, False)
    own = geometry.before(coord.lengths, own_corner, OWN)

    q = memory.load(head_view(q_ptr, q_layout, coord, head, axes), own_corner, own, OWN, D)
    lse = memory.load_one(head_view(lse_ptr, lse_layout, coord, head, axes), own_corner, own, OWN)
    dq = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    for piece in range(memory.pieces(DV, PIECE)):
        own_grads = head_view(grad_ptr, grad_layout, coord, head, axes)
        grad = memory.load_piece(own_grads, own_corner, own, OWN, DV, PIECE, piece)
        outs = head_view(out_ptr, out_layout, coord, head, axes)
        out = memory.load_piece(outs, own_corner, own, OWN, DV, PIECE, piece)
        delta = _row_products(grad, out)
        if grad_lse_ptr is not None:
            grad_lses = head_view(grad_lse_ptr, grad_lse_layout, coord, head, axes)
            grad_lse = memory.load_one(grad_lses, own_corner, own, OWN)
            delta -= tl.where((lse == scores.NEG_INF) | (piece > 0), 0.0, grad_lse)
        deltas = memory.shifted(head_view(delta_ptr, delta_layout, coord, head, axes), piece)
        tl.store(memory.tokens(deltas, own_corner, OWN), delta, own)

        keys = halo_view(k_ptr, k_layout, coord, key_head, axes)
        values = halo_view(v_ptr, v_layout, coord, key_head, axes)
        corner = windows.halo_first
        for _step in range(geometry.steps(windows, OTHER)):
            valid = geometry.before(windows.halo_end, corner, OTHER)
            valid = memory.apply_key_mask(valid, mask_ptr, mask_layout, coord, axes, corner, OTHER)
            k = memory.load(keys, corner, valid, OTHER, D)
            v = memory.load_piece(values, corner, valid, OTHER, DV, PIECE, piece)
            logits = scores.logits(
                q, k, scale, own, valid, rpb_ptr, rpb_layout, head, coord, windows, corner, axes,
                OWN, OTHER, False, mask_ptr is not None,
            )  # fmt: skip
            dq = scores.accumulate(dq, logit_gradients(logits, lse, delta, grad, v), k)
            corner = geometry.advance(corner, windows, OTHER)

        if extra_k_ptr is not None:
            ROW: tl.constexpr = geometry.flat(OTHER)
            extra_keys = undilated_view(extra_k_ptr, extra_k_layout, coord.batch, key_head)
            extra_values = undilated_view(extra_v_ptr, extra_v_layout, coord.batch, key_head)
            for start in range(0, geometry.at_least_one(extra), geometry.volume(ROW)):
                valid = geometry.before((extra,), (start,), ROW)
                k = memory.load(extra_keys, (start,), valid, ROW, D)
                v = memory.load_piece(extra_values, (start,), valid, ROW, DV, PIECE, piece)
                logits = scores.plain_logits(q, k, scale, valid, False)
                dq = scores.accumulate(dq, logit_gradients(logits, lse, delta, grad, v), k)

    memory.store(
        head_view(dq_ptr, dq_layout, coord, head, axes), own_corner, own, dq * scale, OWN, D
    )


@triton.jit
def attention_dkdv(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    lse_ptr: tl.tensor, grad_ptr: tl.tensor, delta_ptr: tl.tensor,
    dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    lse_layout: Layout, grad_layout: Layout, delta_layout: Layout,
    dk_layout: Layout, dv_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    coord = geometry.own_coord(axes, heads, OWN)
    key_head, own_corner = coord.head, coord.corner
    windows = geometry.windows_of(coord, axes, OWN, True)
    own = geometry.before(coord.lengths, own_corner, OWN)
    unmasked = memory.apply_key_mask(own, mask_ptr, mask_layout, coord, axes, own_corner, OWN)
    k = memory.load(head_view(k_ptr, k_layout, coord, key_head, axes), own_corner, unmasked, OWN, D)
    dk = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    for piece in range(memory.pieces(DV, PIECE)):
        own_values = head_view(v_ptr, v_layout, coord, key_head, axes)
        v = memory.load_piece(own_values, own_corner, unmasked, OWN, DV, PIECE, piece)

        dv = tl.zeros((geometry.volume(OWN), PIECE), tl.float32)
        for gqa_index in range(heads.gqa_group.number):
            head = key_head * heads.gqa_group.number + gqa_index
            queries = halo_view(q_ptr, q_layout, coord, head, axes)
            grads = halo_view(grad_ptr, grad_layout, coord, head, axes)
            lses = halo_view(lse_ptr, lse_layout, coord, head, axes)
            deltas = memory.shifted(halo_view(delta_ptr, delta_layout, coord, head, axes), piece)
            corner = windows.halo_first
            for _step in range(geometry.steps(windows, OTHER)):
                valid = geometry.before(windows.halo_end, corner, OTHER)
                q = memory.load(queries, corner, valid, OTHER, D)
                grad = memory.load_piece(grads, corner, valid, OTHER, DV, PIECE, piece)
                lse = memory.load_one(lses, corner, valid, OTHER)
                delta = memory.load_one(deltas, corner, valid, OTHER)
                if rpb_ptr is not None or mask_ptr is not None:
                    lse = scores.finite_or_zero(lse)
                logits = scores.logits(
                    k, q, scale, unmasked, valid, rpb_ptr, rpb_layout, head, coord, windows, corner,
                    axes, OWN, OTHER, True, mask_ptr is not None,
                )  # fmt: skip
                dk, dv = accumulate_dkdv(dk, dv, logits, lse, delta, q, grad, v)
                corner = geometry.advance(corner, windows, OTHER)

        if mask_ptr is not None:  # even beside a NaN
            dv = tl.where(unmasked[:, None], dv, 0.0)
        dvs = head_view(dv_ptr, dv_layout, coord, key_head, axes)
        memory.store_piece(dvs, own_corner, own, dv, OWN, DV, PIECE, piece)

    if mask_ptr is not None:
        dk = tl.where(unmasked[:, None], dk, 0.0)
    dks = head_view(dk_ptr, dk_layout, coord, key_head, axes)
    memory.store(dks, own_corner, own, dk * scale, OWN, D)
