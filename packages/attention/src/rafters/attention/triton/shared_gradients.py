"""The gradients that all queries add to: those of the bias table and of the additional keys.

The queries are cut into parts. A program sums one part into float32 memory of its own, and
`add_parts` adds the parts in order, so the result repeats bit for bit.
"""

import triton
import triton.language as tl

from rafters.attention.triton import backward, geometry, memory, scores
from rafters.attention.triton.arguments import Divisor, Heads, Layout
from rafters.attention.triton.geometry import PerAxis, Place


@triton.jit
def _add_diagonals(
    table: memory.Slab, gradients: tl.tensor, axes: PerAxis, home: PerAxis, corner: PerAxis,
    OWN: tl.constexpr, OTHER: tl.constexpr,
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
            listed &= tl.abs(corner[i] - home[i] + differences) < axes[i].size
            first += (corner[i] - home[i] + least + axes[i].size - 1,)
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
    batches: tl.tensor, batch_parts: Divisor, places: tl.tensor, place_parts: tl.tensor,
    entries: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
) -> None:  # fmt: skip
    """A part is some places of query tiles, in some images. Images are the inner loop, because
    they share their table entries: their sum stays in registers."""
    part, head = geometry.divide(tl.program_id(0), heads.inner)
    key_head, _ = geometry.divide(head, heads.shared)
    first_place, first_batch = geometry.divide(part, batch_parts)
    table = memory.whole_slab(parts_ptr, parts_layout, part, head)
    for start in range(0, entries, 1024):
        entry = start + tl.arange(0, 1024)
        tl.store(table.base + entry, 0.0, entry < entries)

    for index in range(first_place, places, place_parts):
        spot, _left = geometry.place_of(index, 0, head, axes, OWN)
        home = spot.corner
        reach = geometry.reach_of(spot, axes, OWN, False)
        own = geometry.before(spot.lengths, home, OWN)
        corner = reach.halo_first
        for _step in range(geometry.steps(reach, OTHER)):
            met = geometry.meets(reach, corner, OTHER, len(OTHER)) & own[:, None]
            bias = scores.bias(
                rpb_ptr, rpb_layout, head, axes, home, corner, met, OWN, OTHER, False
            )
            total = tl.zeros(bias.shape, tl.float32)
            for batch in range(first_batch, batches, batch_parts.number):
                place = Place(batch, head, spot.groups, spot.lengths, home)
                wanted = geometry.before(reach.halo_end, corner, OTHER)
                wanted = memory.unhidden(wanted, mask_ptr, mask_layout, place, axes, corner, OTHER)
                queries = memory.slab(q_ptr, q_layout, place, head, axes)
                grads = memory.slab(grad_ptr, grad_layout, place, head, axes)
                keys = memory.slab(k_ptr, k_layout, place, key_head, axes)
                values = memory.slab(v_ptr, v_layout, place, key_head, axes)
                lses = memory.slab(lse_ptr, lse_layout, place, head, axes)
                deltas = memory.slab(delta_ptr, delta_layout, place, head, axes)
                q = memory.load(queries, home, own, OWN, D)
                k = memory.load(keys, corner, wanted, OTHER, D)
                logits = tl.fma(scores.product(q, tl.trans(k)), scale, bias)
                if mask_ptr is not None:
                    logits = tl.where(scores.by_column(wanted)[None, :], logits, scores.NEVER)
                total += backward.logit_gradients(
                    logits,
                    memory.load_one(lses, home, own, OWN),
                    memory.load_one(deltas, home, own, OWN),
                    memory.load(grads, home, own, OWN, DV),
                    memory.load(values, corner, wanted, OTHER, DV),
                )
            _add_diagonals(table, total, axes, home, corner, OWN, OTHER)
            corner = geometry.advance(corner, reach, OTHER)


@triton.jit
def attention_dmore(
    q_ptr: tl.tensor, more_k_ptr: tl.tensor, more_v_ptr: tl.tensor,
    lse_ptr: tl.tensor, grad_ptr: tl.tensor, delta_ptr: tl.tensor,
    dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    q_layout: Layout, more_k_layout: Layout, more_v_layout: Layout,
    lse_layout: Layout, grad_layout: Layout, delta_layout: Layout,
    dk_layout: Layout, dv_layout: Layout,
    axes: PerAxis, heads: Heads, scale: tl.tensor, more: tl.tensor,
    key_tiles: Divisor, batches: Divisor, places: tl.tensor, parts: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a row of additional keys. The results' batch axis is (part, batch), and
    `axes` have no dilation."""
    index, key_tile = geometry.divide(tl.program_id(0), key_tiles)
    row, key_head = geometry.divide(index, heads.inner)
    part, batch = geometry.divide(row, batches)
    home = (key_tile * geometry.volume(OWN),)
    own = geometry.before((more,), home, OWN)
    k = memory.load(
        memory.whole_slab(more_k_ptr, more_k_layout, batch, key_head), home, own, OWN, D
    )
    v = memory.load(
        memory.whole_slab(more_v_ptr, more_v_layout, batch, key_head), home, own, OWN, DV
    )

    dk = tl.zeros((geometry.volume(OWN), memory.padded(D)), tl.float32)
    dv = tl.zeros((geometry.volume(OWN), memory.padded(DV)), tl.float32)
    for member in range(heads.shared.number):
        head = key_head * heads.shared.number + member
        queries = memory.whole_slab(q_ptr, q_layout, batch, head)
        grads = memory.whole_slab(grad_ptr, grad_layout, batch, head)
        lses = memory.whole_slab(lse_ptr, lse_layout, batch, head)
        deltas = memory.whole_slab(delta_ptr, delta_layout, batch, head)
        for tile in range(part, part + geometry.at_least_one(places - part), parts):
            place, _left = geometry.place_of(tile, batch, head, axes, OTHER)
            corner = place.corner
            wanted = geometry.before(place.lengths, corner, OTHER)
            q = memory.load(queries, corner, wanted, OTHER, D)
            grad = memory.load(grads, corner, wanted, OTHER, DV)
            lse = scores.finite_or_zero(memory.load_one(lses, corner, wanted, OTHER))
            delta = memory.load_one(deltas, corner, wanted, OTHER)
            logits = scores.plain_logits(k, q, scale, wanted, True)
            dk, dv = backward.add_queries(dk, dv, logits, lse, delta, q, grad, v)

    memory.store(memory.whole_slab(dk_ptr, dk_layout, row, key_head), home, own, dk * scale, OWN, D)
    memory.store(memory.whole_slab(dv_ptr, dv_layout, row, key_head), home, own, dv, OWN, DV)


@triton.jit
def add_parts(
    parts_ptr: tl.tensor, sum_ptr: tl.tensor, parts: tl.tensor, size: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums contiguous `[parts, size]` over its first axis."""
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, parts, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None]
        mask = (rows < parts) & (columns < size)[None, :]
        total += tl.load(parts_ptr + rows * size + columns[None, :], mask, other=0.0)
    tl.store(sum_ptr + columns, tl.sum(total, 0).to(sum_ptr.dtype.element_ty), columns < size)
