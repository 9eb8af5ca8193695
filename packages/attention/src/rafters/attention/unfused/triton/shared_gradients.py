"""The gradients that all queries add to. As the fused call's, they are summed in fixed parts."""

import triton
import triton.language as tl

from rafters.attention.triton import geometry, memory, scores
from rafters.attention.triton.arguments import Divisor, Heads, Layout
from rafters.attention.triton.geometry import PerAxis
from rafters.attention.triton.memory import head_view, undilated_view
from rafters.attention.unfused.triton import slots


@triton.jit
def unfused_drpb(
    attn_ptr: tl.tensor, parts_ptr: tl.tensor, attn_layout: Layout, parts_layout: Layout,
    axes: PerAxis, heads: Heads,
    batches: tl.tensor, batch_parts: Divisor, tiles_per_head: tl.tensor, tile_parts: tl.tensor,
    entries: tl.tensor, slices: Divisor,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a run of one head's entries, and reads the slot that each query has for each.
    A part is some query tiles, in some images."""
    index, run = geometry.divide(tl.program_id(0), slices)
    part, head = geometry.divide(index, heads.inner)
    first_tile, first_batch = geometry.divide(part, batch_parts)
    entry = run * OTHER[0] + tl.arange(0, OTHER[0])
    apart: PerAxis = ()  # key - query
    digits = entry
    for i in tl.static_range(len(axes) - 1, -1, -1):
        apart = (digits % (2 * axes[i].size - 1) - (axes[i].size - 1),) + apart
        digits //= 2 * axes[i].size - 1

    acc = tl.zeros((geometry.volume(OWN), geometry.volume(OTHER)), tl.float32)
    for tile in range(first_tile, tiles_per_head, tile_parts):
        image_coord, _left = geometry.coord_of(tile, 0, head, axes, OWN)
        windows = geometry.windows_of(image_coord, axes, OWN, False)
        attn = head_view(attn_ptr, attn_layout, image_coord, head, axes)
        steps = slots.steps_of(attn, axes)
        offsets = memory.distances(attn.steps, image_coord.corner, OWN)[:, None]
        listed = geometry.before(image_coord.lengths, image_coord.corner, OWN)[:, None]
        for i in tl.static_range(len(axes)):
            key = (image_coord.corner[i] + geometry.offsets(OWN, i))[:, None] + apart[i][None, :]
            listed &= (key >= windows.firsts[i][:, None]) & (key < windows.ends[i][:, None])
            offsets += (key - windows.firsts[i][:, None]) * steps[i]
        for batch in range(first_batch, batches, batch_parts.number):
            image = attn.base + tl.cast(batch, tl.int64) * attn_layout.batch
            acc += tl.load(image + offsets, listed, other=0.0).to(tl.float32)

    table = undilated_view(parts_ptr, parts_layout, part, head)
    tl.store(table.base + entry, tl.sum(acc, 0), entry < entries)


@triton.jit
def unfused_dextra(
    attn_ptr: tl.tensor, q_ptr: tl.tensor, out_ptr: tl.tensor,
    attn_layout: Layout, q_layout: Layout, out_layout: Layout,
    axes: PerAxis, heads: Heads, extra: tl.tensor,
    key_tiles: Divisor, batches: Divisor, tiles_per_head: tl.tensor, part_count: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """`unfused_spread` for a row of additional keys. The result's batch axis is (part, batch), and
    `axes` have no dilation."""
    index, key_tile = geometry.divide(tl.program_id(0), key_tiles)
    row, head = geometry.divide(index, heads.inner)
    part, batch = geometry.divide(row, batches)
    own_corner = (key_tile * OWN[0],)
    own = geometry.before((extra,), own_corner, OWN)
    queries = undilated_view(q_ptr, q_layout, batch, head)
    attn = undilated_view(attn_ptr, attn_layout, batch, head)

    for piece in range(memory.pieces(D, PIECE)):
        out = tl.zeros((geometry.volume(OWN), PIECE), tl.float32)
        for tile in range(part, tiles_per_head, part_count):
            coord, _left = geometry.coord_of(tile, batch, head, axes, OTHER)
            valid = geometry.before(coord.lengths, coord.corner, OTHER)
            pointers = slots.of_additional(attn, axes, coord.corner, own_corner[0], OTHER, OWN[0])
            p = tl.load(pointers, valid[:, None] & own[None, :], other=0.0)
            q = memory.load_piece(queries, coord.corner, valid, OTHER, D, PIECE, piece)
            out = scores.accumulate(out, tl.trans(p), q)
        outs = undilated_view(out_ptr, out_layout, row, head)
        memory.store_piece(outs, own_corner, own, out, OWN, D, PIECE, piece)
