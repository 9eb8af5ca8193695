"""The forward: a program owns a tile of queries, and takes an online softmax over their halo.

Small windows are bound by the halo's traffic from L2 and by the work per score, large ones by the
tensor cores. Wide values are taken in pieces of PIECE channels, each an attention of its own.
"""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Heads, Layout
from rafters.attention.triton.geometry import PerAxis
from rafters.attention.triton.memory import halo_view, head_view, undilated_view


@triton.jit
def _online_softmax_step(
    row_max: tl.tensor, row_sum: tl.tensor, out: tl.tensor, logits: tl.tensor, v: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    shift = scores.finite_or_zero(new_max)
    p = scores.exp(logits - shift[:, None])
    rescale = scores.exp(row_max - shift)
    out = scores.accumulate(out * rescale[:, None], p, v)
    return new_max, row_sum * rescale + tl.sum(p, 1), out


@triton.jit
def attention_forward(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    extra_k_ptr: tl.tensor, extra_v_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    extra_k_layout: Layout, extra_v_layout: Layout, out_layout: Layout, lse_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor, extra: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    coord = geometry.own_coord(axes, heads, OWN)
    key_head, _ = geometry.divide(coord.head, heads.gqa_group)
    windows = geometry.windows_of(coord, axes, OWN, False)
    own = geometry.before(coord.lengths, coord.corner, OWN)
    queries = head_view(q_ptr, q_layout, coord, coord.head, axes)
    q = memory.load(queries, coord.corner, own, OWN, D)

    for piece in range(memory.pieces(DV, PIECE)):
        row_max = tl.full((geometry.volume(OWN),), scores.NEG_INF, tl.float32)
        row_sum = tl.zeros_like(row_max)
        out = tl.zeros((geometry.volume(OWN), PIECE), tl.float32)

        keys = halo_view(k_ptr, k_layout, coord, key_head, axes)
        values = halo_view(v_ptr, v_layout, coord, key_head, axes)
        corner = windows.halo_first
        for _step in range(geometry.steps(windows, OTHER)):
            valid = geometry.before(windows.halo_end, corner, OTHER)
            valid = memory.apply_key_mask(valid, mask_ptr, mask_layout, coord, axes, corner, OTHER)
            k = memory.load(keys, corner, valid, OTHER, D)
            v = memory.load_piece(values, corner, valid, OTHER, DV, PIECE, piece)
            logits = scores.logits(
                q, k, scale, own, valid, rpb_ptr, rpb_layout, coord.head, coord, windows, corner,
                axes, OWN, OTHER, False, mask_ptr is not None,
            )  # fmt: skip
            row_max, row_sum, out = _online_softmax_step(row_max, row_sum, out, logits, v)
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
                row_max, row_sum, out = _online_softmax_step(row_max, row_sum, out, logits, v)

        row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # without keys: zeros, and an lse of -inf
        outs = head_view(out_ptr, out_layout, coord, coord.head, axes)
        out *= tl.div_rn(1.0, row_sum)[:, None]
        memory.store_piece(outs, coord.corner, own, out, OWN, DV, PIECE, piece)
        lses = head_view(lse_ptr, lse_layout, coord, coord.head, axes)
        tl.store(memory.tokens(lses, coord.corner, OWN), row_max + tl.log(row_sum), own)
