"""Loads and stores of tiles, at the caller's strides. Dilation and wrapping are only addressing."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rafters.attention.triton.arguments import Layout
from rafters.attention.triton.geometry import PerAxis, TileCoord, offsets


class HeadView(NamedTuple):
    """One dilation group of one head of one image."""

    base: Any
    steps: PerAxis
    channel: Any
    periods: PerAxis
    """In a `halo_view`: for each axis, a tuple of the group's length if it wraps, or an empty one.
    A tuple's size stays known at compile time, where a returned flag or None would not."""


@triton.constexpr_function
def padded(width: int) -> int:
    """`tl.dot` takes powers of two from 16."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def undilated_view(
    pointer: tl.tensor, layout: Layout, batch: tl.tensor, head: tl.tensor
) -> HeadView:
    base = pointer + tl.cast(batch, tl.int64) * layout.batch + tl.cast(head, tl.int64) * layout.head
    return HeadView(base, layout.axes, layout.channel, ())


@triton.jit
def head_view(
    pointer: tl.tensor, layout: Layout, coord: TileCoord, head: tl.tensor, axes: PerAxis
) -> HeadView:
    base = undilated_view(pointer, layout, coord.batch, head).base
    steps: PerAxis = ()
    for i in tl.static_range(len(axes)):
        base += coord.groups[i] * layout.axes[i]
        steps += (layout.axes[i] * axes[i].dilation.number,)
    return HeadView(base, steps, layout.channel, ())


@triton.jit
def halo_view(
    pointer: tl.tensor, layout: Layout, coord: TileCoord, head: tl.tensor, axes: PerAxis
) -> HeadView:
    """For positions that may lie past the ends of a wrapped axis, by less than its length."""
    view = head_view(pointer, layout, coord, head, axes)
    periods: PerAxis = ()
    for i in tl.static_range(len(axes)):
        periods += ((coord.lengths[i],) if axes[i].wrap else (),)
    return HeadView(view.base, view.steps, view.channel, periods)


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
def tokens(view: HeadView, corner: PerAxis, TILE: tl.constexpr) -> tl.tensor:
    """A pointer to each token's first channel."""
    elements = distances(view.steps, corner, TILE)
    for i in tl.static_range(len(view.periods)):
        if len(view.periods[i]) > 0:
            at, length = corner[i] + offsets(TILE, i), view.periods[i][0]
            around = length * view.steps[i]
            elements += tl.where(at < 0, around, tl.where(at < length, 0, -around))
    return view.base + elements


@triton.constexpr_function
def pieces(width: int, piece: int) -> int:
    return -(-width // piece)


@triton.jit
def shifted(view: HeadView, channels: tl.tensor) -> HeadView:
    """With a later channel as its first."""
    return HeadView(view.base + channels * view.channel, view.steps, view.channel, view.periods)


@triton.jit
def _channels(
    view: HeadView, corner: PerAxis, valid: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr,
    PIECE: tl.constexpr, piece: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    channels = tl.arange(0, PIECE)[None, :]
    if WIDTH > PIECE:
        channels += piece * PIECE
    mask = valid[:, None]
    if WIDTH % PIECE:
        mask &= channels < WIDTH
    return tokens(view, corner, TILE)[:, None] + channels * view.channel, mask


@triton.jit
def load_piece(
    view: HeadView, corner: PerAxis, valid: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr,
    PIECE: tl.constexpr, piece: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A row of PIECE channels for each token. Those that are not valid, or past WIDTH, are zero."""
    pointers, mask = _channels(view, corner, valid, TILE, WIDTH, PIECE, piece)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load(
    view: HeadView, corner: PerAxis, valid: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return load_piece(view, corner, valid, TILE, WIDTH, padded(WIDTH), 0)


@triton.jit
def load_one(view: HeadView, corner: PerAxis, valid: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Of a tensor with one value for each token."""
    return tl.load(tokens(view, corner, TILE), valid, other=0)


@triton.jit
def store_piece(
    view: HeadView, corner: PerAxis, valid: tl.tensor, rows: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr, PIECE: tl.constexpr, piece: tl.tensor,
) -> None:  # fmt: skip
    pointers, mask = _channels(view, corner, valid, TILE, WIDTH, PIECE, piece)
    tl.store(pointers, rows.to(pointers.dtype.element_ty), mask)


@triton.jit
def store(
    view: HeadView, corner: PerAxis, valid: tl.tensor, rows: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    store_piece(view, corner, valid, rows, TILE, WIDTH, padded(WIDTH), 0)


@triton.jit
def apply_key_mask(
    valid: tl.tensor, mask_ptr: tl.tensor | None, layout: Layout, coord: TileCoord, axes: PerAxis,
    corner: PerAxis, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The valid keys that `key_mask` does not hide."""
    if mask_ptr is not None:
        mask = halo_view(mask_ptr, layout, coord, coord.head, axes)
        valid &= load_one(mask, corner, valid, TILE) != 0
    return valid
