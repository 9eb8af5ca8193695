"""The three products of unfused attention. Each one's gradients are the other two.

A program owns a tile of tokens and walks their halo, as the fused kernels do, with a dense product
for each pair of tiles. The pairs inside a window are written to their slots, or read from them,
one element at a time. That traffic through the L1 cache is the bound. Wide tokens are taken
in pieces of PIECE channels.
"""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Heads, Layout
from rafters.attention.triton.geometry import PerAxis, TileCoord
from rafters.attention.triton.memory import HeadView, head_view, undilated_view
from rafters.attention.unfused.triton import slots

_LONG_SUM = tl.constexpr(32)  # a score is a result here, and has no softmax to hide its error


@triton.jit
def _products(
    first_piece: tl.tensor, queries: HeadView, own_corner: PerAxis, own: tl.tensor,
    keys: HeadView, corner: PerAxis, valid: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Q K^T. The queries' first piece is held, and any others are read again for each tile."""
    k = memory.load_piece(keys, corner, valid, OTHER, D, PIECE, 0)
    out = scores.product(first_piece, tl.trans(k), False, _LONG_SUM)
    for piece in range(1, memory.pieces(D, PIECE)):
        q = memory.load_piece(queries, own_corner, own, OWN, D, PIECE, piece)
        k = memory.load_piece(keys, corner, valid, OTHER, D, PIECE, piece)
        out += scores.product(q, tl.trans(k), False, _LONG_SUM)
    return out


@triton.jit
def unfused_scores(
    q_ptr: tl.tensor, k_ptr: tl.tensor, rpb_ptr: tl.tensor, extra_k_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, rpb_layout: Layout, extra_k_layout: Layout,
    out_layout: Layout,
    axes: PerAxis, heads: Heads, extra: tl.tensor, spare: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """Each slot gets query . key + bias, or else `spare`."""
    coord = geometry.own_coord(axes, heads, OWN)
    head, own_corner = coord.head, coord.corner
    seen = geometry.windows_of(coord, axes, OWN, False)
    windows = slots.with_spare(seen, axes)
    own = geometry.before(coord.lengths, own_corner, OWN)
    queries = head_view(q_ptr, q_layout, coord, head, axes)
    q = memory.load_piece(queries, own_corner, own, OWN, D, PIECE, 0)
    keys = head_view(k_ptr, k_layout, coord, head, axes)
    outs = head_view(out_ptr, out_layout, coord, head, axes)

    corner = windows.halo_first
    for _step in range(geometry.steps(windows, OTHER)):
        valid = geometry.before(windows.halo_end, corner, OTHER)
        out = _products(q, queries, own_corner, own, keys, corner, valid, OWN, OTHER, D, PIECE)
        listed = slots.listed(windows, own, corner, OTHER)
        if rpb_ptr is not None:
            out += scores.bias(
                rpb_ptr, rpb_layout, head, axes, own_corner, corner, listed, OWN, OTHER, False
            )
        for i in tl.static_range(len(axes)):
            if axes[i].causal:
                out = tl.where(geometry.in_window_along(seen, corner, OTHER, i), out, spare)
        pointers = slots.of_pairs(outs, axes, windows, own_corner, corner, OWN, OTHER)
        tl.store(pointers, out.to(q.dtype), listed)
        corner = geometry.advance(corner, windows, OTHER)

    if extra_k_ptr is not None:
        ROW: tl.constexpr = geometry.flat(OTHER)
        extra_keys = undilated_view(extra_k_ptr, extra_k_layout, coord.batch, head)
        for start in range(0, extra, ROW[0]):
            valid = geometry.before((extra,), (start,), ROW)
            out = _products(
                q, queries, own_corner, own, extra_keys, (start,), valid, OWN, ROW, D, PIECE
            )
            pointers = slots.of_additional(outs, axes, own_corner, start, OWN, ROW[0])
            tl.store(pointers, out.to(q.dtype), own[:, None] & valid[None, :])


@triton.jit
def unfused_gather(
    attn_ptr: tl.tensor, k_ptr: tl.tensor, extra_k_ptr: tl.tensor, out_ptr: tl.tensor,
    attn_layout: Layout, k_layout: Layout, extra_k_layout: Layout, out_layout: Layout,
    axes: PerAxis, heads: Heads, extra: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """Each query gets the sum of its keys, weighted by its slots."""
    coord = geometry.own_coord(axes, heads, OWN)
    head, own_corner = coord.head, coord.corner
    windows = geometry.windows_of(coord, axes, OWN, False)
    own = geometry.before(coord.lengths, own_corner, OWN)
    keys = head_view(k_ptr, k_layout, coord, head, axes)
    attn = head_view(attn_ptr, attn_layout, coord, head, axes)

    for piece in range(memory.pieces(D, PIECE)):
        out = tl.zeros((geometry.volume(OWN), PIECE), tl.float32)
        corner = windows.halo_first
        for _step in range(geometry.steps(windows, OTHER)):
            valid = geometry.before(windows.halo_end, corner, OTHER)
            k = memory.load_piece(keys, corner, valid, OTHER, D, PIECE, piece)
            pointers = slots.of_pairs(attn, axes, windows, own_corner, corner, OWN, OTHER)
            p = tl.load(pointers, slots.listed(windows, own, corner, OTHER), other=0.0)
            out = scores.accumulate(out, p, k)
            corner = geometry.advance(corner, windows, OTHER)

        if extra_k_ptr is not None:
            ROW: tl.constexpr = geometry.flat(OTHER)
            extra_keys = undilated_view(extra_k_ptr, extra_k_layout, coord.batch, head)
            for start in range(0, extra, ROW[0]):
                valid = geometry.before((extra,), (start,), ROW)
                pointers = slots.of_additional(attn, axes, own_corner, start, OWN, ROW[0])
                p = tl.load(pointers, own[:, None] & valid[None, :], other=0.0)
                k = memory.load_piece(extra_keys, (start,), valid, ROW, D, PIECE, piece)
                out = scores.accumulate(out, p, k)

        outs = head_view(out_ptr, out_layout, coord, head, axes)
        memory.store_piece(outs, own_corner, own, out, OWN, D, PIECE, piece)


@triton.jit
def unfused_spread(
    attn_ptr: tl.tensor, q_ptr: tl.tensor, out_ptr: tl.tensor,
    attn_layout: Layout, q_layout: Layout, out_layout: Layout,
    axes: PerAxis, heads: Heads,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """Each key gets the sum of the queries that see it, weighted by their slots for it."""
    coord = geometry.own_coord(axes, heads, OWN)
    head, own_corner = coord.head, coord.corner
    seen_by = geometry.windows_of(coord, axes, OWN, True)
    queries = head_view(q_ptr, q_layout, coord, head, axes)
    attn = head_view(attn_ptr, attn_layout, coord, head, axes)

    for piece in range(memory.pieces(D, PIECE)):
        out = tl.zeros((geometry.volume(OWN), PIECE), tl.float32)
        corner = seen_by.halo_first
        for _step in range(geometry.steps(seen_by, OTHER)):
            valid = geometry.before(seen_by.halo_end, corner, OTHER)
            q = memory.load_piece(queries, corner, valid, OTHER, D, PIECE, piece)
            query_coord = TileCoord(coord.batch, head, coord.groups, coord.lengths, corner)
            windows = geometry.windows_of(query_coord, axes, OTHER, False)
            pointers = slots.of_pairs(attn, axes, windows, corner, own_corner, OTHER, OWN)
            p = tl.load(pointers, slots.listed(windows, valid, own_corner, OWN), other=0.0)
            out = scores.accumulate(out, tl.trans(p), q)
            corner = geometry.advance(corner, seen_by, OTHER)

        own = geometry.before(coord.lengths, own_corner, OWN)
        outs = head_view(out_ptr, out_layout, coord, head, axes)
        memory.store_piece(outs, own_corner, own, out, OWN, D, PIECE, piece)
