"""Which tokens a program owns, which tokens those meet, and the loop over the latter.

A tile is a box of positions in one dilation group, with sides that are powers of two, flattened
row-major. A program owns one tile (OWN), whose results it writes. Its halo is the box of the keys
that its queries see, or (OWNS_KEYS) of the queries that see its keys. It covers the halo with tiles
(OTHER) that start at the halo's corner. What has a value per axis is a tuple, so any rank works.

On a wrapped axis, a halo's positions run on past both ends. Only its addresses wrap around.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from rafters.attention.triton.arguments import Axis, Divisor, Heads

PerAxis: TypeAlias = tl.tuple


class TileCoord(NamedTuple):
    """Where a tile lies."""

    batch: Any
    head: Any
    groups: PerAxis
    lengths: PerAxis
    """Of those groups."""
    corner: PerAxis


class Windows(NamedTuple):
    """The windows of a tile's tokens, and their union, the halo. All intervals are half-open."""

    firsts: PerAxis
    ends: PerAxis
    """These two hold a vector per axis, with an interval for each token."""
    halo_first: PerAxis
    halo_end: PerAxis


@triton.constexpr_function
def volume(tile: tuple[int, ...], first_axis: int = 0) -> int:
    return math.prod(tile[first_axis:])


@triton.constexpr_function
def flat(tile: tuple[int, ...]) -> tuple[int]:
    """The 1-D tile with as many tokens."""
    return (math.prod(tile),)


@triton.constexpr_function
def boxes_of_differences(own: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    """Per axis, how many of `other`'s sides cover all differences between two tiles' positions."""
    return tuple((a + 2 * b - 2) // b for a, b in zip(own, other, strict=True))


@triton.jit
def divide(x: tl.tensor, by: Divisor) -> tuple[tl.tensor, tl.tensor]:
    quotient = (tl.cast(x, tl.int64) * by.multiplier >> by.shift).to(tl.int32)
    return quotient, x - quotient * by.number


@triton.jit
def offsets(TILE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """How far each token of a tile is from its corner, along one axis."""
    return tl.arange(0, volume(TILE)) // volume(TILE, AXIS + 1) % TILE[AXIS]


@triton.jit
def coord_of(
    index: tl.tensor, batch: tl.tensor, head: tl.tensor, axes: PerAxis, TILE: tl.constexpr
) -> tuple[TileCoord, tl.tensor]:
    """Reads a tile's coordinates from the low digits of `index`. Returns the other digits too."""
    groups: PerAxis = ()
    lengths: PerAxis = ()
    corner: PerAxis = ()
    for i in tl.static_range(len(TILE) - 1, -1, -1):
        index, digit = divide(index, axes[i].tile_count)
        tile, group = divide(digit, axes[i].dilation)
        length, _ = divide(axes[i].length - group + axes[i].dilation.number - 1, axes[i].dilation)
        groups = (group,) + groups
        lengths = (length,) + lengths
        corner = (tile * TILE[i],) + corner
    return TileCoord(batch, head, groups, lengths, corner), index


@triton.jit
def own_coord(axes: PerAxis, heads: Heads, TILE: tl.constexpr) -> TileCoord:
    index, inner = divide(tl.program_id(0), heads.inner)
    coord, index = coord_of(index, 0, 0, axes, TILE)
    batch, outer = divide(index, heads.outer)
    head = outer * heads.inner.number + inner
    return TileCoord(batch, head, coord.groups, coord.lengths, coord.corner)


@triton.jit
def interval(
    at: tl.tensor, length: tl.tensor, axis: Axis, OWNS_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`Window.bounds`, or its inverse. A position past the end counts as the last."""
    at = tl.minimum(at, length - 1)
    size, stride = axis.size, axis.stride.number
    lead = size // 2 - stride // 2
    if axis.wrap:
        if OWNS_KEYS:  # the length is a multiple of the stride, and keeps the dividend positive
            first = _round_down(at + lead + (length - size), axis) + (stride - length)
            end = _round_down(at + lead, axis) + stride
        else:
            first = _round_down(at, axis) - lead
            end = first + size
    elif OWNS_KEYS:
        if axis.causal:
            first = at
            end = _round_down(at + size, axis)
        else:
            first = tl.where(
                at < size, 0, _round_down(tl.maximum(at - size, 0) + lead, axis) + stride
            )
            end = tl.minimum(_round_down(at + lead, axis) + stride, length)
        end = tl.where(at >= length - size, length, end)
    elif axis.causal:
        first = tl.maximum(tl.minimum(_round_down(at, axis) + stride, length) - size, 0)
        end = at + 1
    else:
        if axis.is_clipped:
            size = tl.minimum(size, length)
        first = tl.minimum(tl.maximum(_round_down(at, axis) - lead, 0), length - size)
        end = first + size
    return first, end


@triton.jit
def _round_down(at: tl.tensor, axis: Axis) -> tl.tensor:
    return at - divide(at, axis.stride)[1]


@triton.jit
def windows_of(
    coord: TileCoord, axes: PerAxis, TILE: tl.constexpr, OWNS_KEYS: tl.constexpr
) -> Windows:
    firsts: PerAxis = ()
    ends: PerAxis = ()
    halo_first: PerAxis = ()
    halo_end: PerAxis = ()
    for i in tl.static_range(len(TILE)):
        corner, length = coord.corner[i], coord.lengths[i]
        first, end = interval(corner + offsets(TILE, i), length, axes[i], OWNS_KEYS)
        firsts, ends = firsts + (first,), ends + (end,)
        halo_first += (interval(corner, length, axes[i], OWNS_KEYS)[0],)
        halo_end += (interval(corner + TILE[i] - 1, length, axes[i], OWNS_KEYS)[1],)
    return Windows(firsts, ends, halo_first, halo_end)


@triton.jit
def steps(windows: Windows, TILE: tl.constexpr) -> tl.tensor:
    """How many tiles cover the halo."""
    count = 1
    for i in tl.static_range(len(TILE)):
        count *= (windows.halo_end[i] - windows.halo_first[i] + (TILE[i] - 1)) // TILE[i]
    return at_least_one(count)


@triton.jit
def at_least_one(count: tl.tensor) -> tl.tensor:
    """For a loop's bound. If it may not run at all, ptxas serialises the `wgmma` inside it."""
    return tl.maximum(count, 1)


@triton.jit
def advance(corner: PerAxis, windows: Windows, TILE: tl.constexpr) -> PerAxis:
    """The corner of the halo's next tile, in row-major order."""
    result: PerAxis = ()
    carry = True
    for i in tl.static_range(len(TILE) - 1, 0, -1):
        at = corner[i] + tl.where(carry, TILE[i], 0)
        carry = at >= windows.halo_end[i]
        result = (tl.where(carry, windows.halo_first[i], at),) + result
    return (corner[0] + tl.where(carry, TILE[0], 0),) + result


@triton.jit
def before(ends: PerAxis, corner: PerAxis, TILE: tl.constexpr) -> tl.tensor:
    """Which tokens of a tile lie before `ends` on every axis."""
    inside = offsets(TILE, 0) < ends[0] - corner[0]
    for i in tl.static_range(1, len(TILE)):
        inside &= offsets(TILE, i) < ends[i] - corner[i]
    return inside


@triton.jit
def in_window(
    windows: Windows, corner: PerAxis, TILE: tl.constexpr, AXES: tl.constexpr
) -> tl.tensor:
    """The mask over the first AXES axes: a row per own token, a column per halo token."""
    visible = in_window_along(windows, corner, TILE, 0)
    for i in tl.static_range(1, AXES):
        visible &= in_window_along(windows, corner, TILE, i)
    return visible


@triton.jit
def in_window_along(
    windows: Windows, corner: PerAxis, TILE: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    past_first = offsets(TILE, AXIS)[None, :] + (corner[AXIS] - windows.firsts[AXIS])[:, None]
    width = windows.ends[AXIS] - windows.firsts[AXIS]
    return past_first.to(tl.uint32) < width.to(tl.uint32)[:, None]  # a negative one is huge
