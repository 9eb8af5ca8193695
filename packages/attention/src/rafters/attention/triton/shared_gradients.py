"""The gradients that all queries add to: those of the bias table and of the additional keys.

The queries are cut into parts. A program sums one part into float32 memory of its own, and
`add_parts` adds the parts in order, so the result repeats bit for bit.
"""

import triton
import triton.language as tl

from rafters.attention.triton import backward, geometry, memory, scores
from rafters.attention.triton.arguments import Divisor, Heads, Layout
from rafters.attention.triton.geometry import PerAxis, TileCoord
from rafters.attention.triton.memory import halo_view, head_view, undilated_view


@triton.jit
def _add_diagonals(
    table: memory.HeadView, gradients: tl.tensor, axes: PerAxis, own_corner: PerAxis,
    corner: PerAxis, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """Pairs with the same key - query share an entry. Along an axis, that difference takes
    OWN + OTHER - 1 values; a box of OTHER of them is sheared into columns and summed at a time."""
    BOXES: tl.constexpr = geometry.boxes_of_differences(OWN, OTHER)
    for box in range(geometry.volume(BOXES)):
        column = tl.zeros(gradients.shape, tl.int32)
        paired = tl.full(gradients.shape, True, tl.int1)
        listed = tl.full((geometry.volume(OTHER),), True, tl.int1)
        first: PerAxis = ()
        for i in tl.static_range(len(axes)):
            least = box // geometry.volume(BOXES, i + 1) % BOXES[i] * OTHER[i] - (OWN[i] - 1)
            differences = least + geometry.offsets(OTHER, i)
            key = geometry.offsets(OWN, i)[:, None] + differences[None, :]
            paired &= (key >= 0) & (key < OTHER[i])
            column += key * geometry.volume(OTHER, i + 1)
            listed &= tl.abs(corner[i] - own_corner[i] + differences) < axes[i].size
            first += (corner[i] - own_corner[i] + least + axes[i].size - 1,)
        sheared = tl.gather(gradients, tl.where(paired, column, 0), 1)
        sums = tl.sum(tl.where(paired, sheared, 0.0), 0)
        entries = memory.tokens(table, first, OTHER)
        tl.store(entries, _read_before_writing(entries, listed) + sums, listed)


@triton.jit
def _read_before_writing(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Other threads of the program wrote these addresses last, and may read them too."""
    tl.debug_barrier()
    values = tl.load(pointers, mask)
    tl.debug_barrier()
    return values


@triton.jit
def attention_drpb(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, rpb_ptr: tl.tensor, mask_ptr: tl.tensor,
    lse_ptr: tl.tensor, grad_ptr: tl.tensor, delta_ptr: tl.tensor, parts_ptr: tl.tensor,
    q_layout: Layout, k_layout: Layout, v_layout: Layout, rpb_layout: Layout, mask_layout: Layout,
    lse_layout: Layout, grad_layout: Layout, delta_layout: Layout, parts_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor,
    batches: tl.tensor, batch_parts: Divisor, tiles_per_head: tl.tensor, tile_parts: tl.tensor,
    entries: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """A part is some query tiles, in some images. Images are the inner loop, because they share
    their table entries: their sum stays in registers."""
    part, head = geometry.divide(tl.program_id(0), heads.inner)
    key_head, _ = geometry.divide(head, heads.gqa_group)
    first_tile, first_batch = geometry.divide(part, batch_parts)
    table = undilated_view(parts_ptr, parts_layout, part, head)
    for start in range(0, entries, 1024):
        entry = start + tl.arange(0, 1024)
        tl.store(table.base + entry, 0.0, entry < entries)

    for index in range(first_tile, tiles_per_head, tile_parts):
        image_coord, _left = geometry.coord_of(index, 0, head, axes, OWN)
        own_corner = image_coord.corner
        windows = geometry.windows_of(image_coord, axes, OWN, False)
        own = geometry.before(image_coord.lengths, own_corner, OWN)
        corner = windows.halo_first
        for _step in range(geometry.steps(windows, OTHER)):
            visible = geometry.in_window(windows, corner, OTHER, len(OTHER)) & own[:, None]
            bias = scores.bias(
                rpb_ptr, rpb_layout, head, axes, own_corner, corner, visible, OWN, OTHER, False
            )
            acc = tl.zeros(bias.shape, tl.float32)
            for batch in range(first_batch, batches, batch_parts.number):
                coord = TileCoord(batch, head, image_coord.groups, image_coord.lengths, own_corner)
                valid = geometry.before(windows.halo_end, corner, OTHER)
                valid = memory.apply_key_mask(
                    valid, mask_ptr, mask_layout, coord, axes, corner, OTHER
                )
                queries = head_view(q_ptr, q_layout, coord, head, axes)
                grads = head_view(grad_ptr, grad_layout, coord, head, axes)
                keys = halo_view(k_ptr, k_layout, coord, key_head, axes)
                values = halo_view(v_ptr, v_layout, coord, key_head, axes)
                lses = head_view(lse_ptr, lse_layout, coord, head, axes)
                deltas = head_view(delta_ptr, delta_layout, coord, head, axes)
                q = memory.load(queries, own_corner, own, OWN, D)
                k = memory.load(keys, corner, valid, OTHER, D)
                logits = tl.fma(scores.product(q, tl.trans(k)), scale, bias)
                if mask_ptr is not None:
                    logits = tl.where(scores.by_column(valid)[None, :], logits, scores.NEG_INF)
                for piece in range(memory.pieces(DV, PIECE)):
                    acc += backward.logit_gradients(
                        logits,
                        memory.load_one(lses, own_corner, own, OWN),
                        memory.load_one(memory.shifted(deltas, piece), own_corner, own, OWN),
                        memory.load_piece(grads, own_corner, own, OWN, DV, PIECE, piece),
                        memory.load_piece(values, corner, valid, OTHER, DV, PIECE, piece),
                    )
            _add_diagonals(table, acc, axes, own_corner, corner, OWN, OTHER)
            corner = geometry.advance(corner, windows, OTHER)


@triton.jit
def attention_dextra(
    q_ptr: tl.tensor, extra_k_ptr: tl.tensor, extra_v_ptr: tl.tensor,
    lse_ptr: tl.tensor, grad_ptr: tl.tensor, delta_ptr: tl.tensor,
    dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    q_layout: Layout, extra_k_layout: Layout, extra_v_layout: Layout,
    lse_layout: Layout, grad_layout: Layout, delta_layout: Layout,
    dk_layout: Layout, dv_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor, extra: tl.tensor,
    key_tiles: Divisor, batches: Divisor, tiles_per_head: tl.tensor, part_count: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a row of additional keys. The results' batch axis is (part, batch), and
    `axes` have no dilation."""
    index, key_tile = geometry.divide(tl.program_id(0), key_tiles)
    row, key_head = geometry.divide(index, heads.inner)
    part, batch = geometry.divide(row, batches)
    own_corner = (key_tile * geometry.volume(OWN),)
    own = geometry.before((extra,), own_corner, OWN)
    k = memory.load(
        undilated_view(extra_k_ptr, extra_k_layout, batch, key_head), own_corner, own, OWN, D
    )
    dk = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    for piece in range(memory.pieces(DV, PIECE)):
        extra_values = undilated_view(extra_v_ptr, extra_v_layout, batch, key_head)
        v = memory.load_piece(extra_values, own_corner, own, OWN, DV, PIECE, piece)

        dv = tl.zeros((geometry.volume(OWN), PIECE), tl.float32)
        for gqa_index in range(heads.gqa_group.number):
            head = key_head * heads.gqa_group.number + gqa_index
            queries = undilated_view(q_ptr, q_layout, batch, head)
            grads = undilated_view(grad_ptr, grad_layout, batch, head)
            lses = undilated_view(lse_ptr, lse_layout, batch, head)
            deltas = memory.shifted(undilated_view(delta_ptr, delta_layout, batch, head), piece)
            for tile in range(
                part, part + geometry.at_least_one(tiles_per_head - part), part_count
            ):
                coord, _left = geometry.coord_of(tile, batch, head, axes, OTHER)
                corner = coord.corner
                valid = geometry.before(coord.lengths, corner, OTHER)
                q = memory.load(queries, corner, valid, OTHER, D)
                grad = memory.load_piece(grads, corner, valid, OTHER, DV, PIECE, piece)
                lse = scores.finite_or_zero(memory.load_one(lses, corner, valid, OTHER))
                delta = memory.load_one(deltas, corner, valid, OTHER)
                logits = scores.plain_logits(k, q, scale, valid, True)
                dk, dv = backward.accumulate_dkdv(dk, dv, logits, lse, delta, q, grad, v)
        dvs = undilated_view(dv_ptr, dv_layout, row, key_head)
        memory.store_piece(dvs, own_corner, own, dv, OWN, DV, PIECE, piece)

    memory.store(
        undilated_view(dk_ptr, dk_layout, row, key_head), own_corner, own, dk * scale, OWN, D
    )


@triton.jit
def add_parts(
    parts_ptr: tl.tensor, sum_ptr: tl.tensor, part_count: tl.tensor, size: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums contiguous `[part_count, size]` over its first axis."""
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, part_count, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None]
        mask = (rows < part_count) & (columns < size)[None, :]
        acc += tl.load(parts_ptr + rows * size + columns[None, :], mask, other=0.0)
    tl.store(sum_ptr + columns, tl.sum(acc, 0).to(sum_ptr.dtype.element_ty), columns < size)
