"""Loads and stores of tiles, at the caller's strides. Dilation is only addressing."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rafters.attention.triton.arguments import Layout
from rafters.attention.triton.geometry import PerAxis, Place, offsets


class Slab(NamedTuple):
    """One dilation group of one head of one image."""

    base: Any
    steps: PerAxis
    channel: Any


@triton.constexpr_function
def padded(width: int) -> int:
    """`tl.dot` takes powers of two from 16."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def whole_slab(pointer: tl.tensor, layout: Layout, batch: tl.tensor, head: tl.tensor) -> Slab:
    """Without dilation."""
    base = pointer + tl.cast(batch, tl.int64) * layout.batch + tl.cast(head, tl.int64) * layout.head
    return Slab(base, layout.axes, layout.channel)


@triton.jit
def slab(pointer: tl.tensor, layout: Layout, place: Place, head: tl.tensor, axes: PerAxis) -> Slab:
    base = whole_slab(pointer, layout, place.batch, head).base
    steps: PerAxis = ()
    for i in tl.static_range(len(axes)):
        base += place.groups[i] * layout.axes[i]
        steps += (layout.axes[i] * axes[i].dilation.number,)
    return Slab(base, steps, layout.channel)


@triton.jit
def distances(steps: PerAxis, corner: PerAxis, TILE: tl.constexpr) -> tl.tensor:
    """In elements, from position 0 to each token of a tile."""
    start = corner[0] * steps[0]
    within = offsets(TILE, 0) * steps[0]
    for i in tl.static_range(1, len(TILE)):
        start += corner[i] * steps[i]
        within += offsets(TILE, i) * steps[i]
    return start + within


@triton.jit
def tokens(slab: Slab, corner: PerAxis, TILE: tl.constexpr) -> tl.tensor:
    """A pointer to each token's first channel."""
    return slab.base + distances(slab.steps, corner, TILE)


@triton.jit
def _channels(
    slab: Slab, corner: PerAxis, wanted: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    channels = tl.arange(0, padded(WIDTH))[None, :]
    mask = wanted[:, None]
    if padded(WIDTH) > WIDTH:
        mask &= channels < WIDTH
    return tokens(slab, corner, TILE)[:, None] + channels * slab.channel, mask


@triton.jit
def load(
    slab: Slab, corner: PerAxis, wanted: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A row for each token. Those that are not wanted, and the padding, are zero."""
    pointers, mask = _channels(slab, corner, wanted, TILE, WIDTH)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_one(slab: Slab, corner: PerAxis, wanted: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Of a tensor with one value for each token."""
    return tl.load(tokens(slab, corner, TILE), wanted, other=0)


@triton.jit
def store(
    slab: Slab, corner: PerAxis, wanted: tl.tensor, rows: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _channels(slab, corner, wanted, TILE, WIDTH)
    tl.store(pointers, rows.to(pointers.dtype.element_ty), mask)


@triton.jit
def unhidden(
    wanted: tl.tensor, mask_ptr: tl.tensor | None, layout: Layout, place: Place, axes: PerAxis,
    corner: PerAxis, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The wanted keys that `key_mask` does not hide."""
    if mask_ptr is not None:
        mask = slab(mask_ptr, layout, place, place.head, axes)
        wanted &= load_one(mask, corner, wanted, TILE) != 0
    return wanted
