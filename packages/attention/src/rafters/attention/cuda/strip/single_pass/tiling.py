"""How the single-pass backward cuts a call into tiles, block tiles and blocks."""

import functools
import itertools
import operator
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from rafters.attention.cuda.strip.splits import most_warps
from rafters.attention.cuda.strip.variants import TILE_TOKENS, Triple
from rafters.attention.window import Window
from rafters.core.device import WARP, Gpu
from rafters.core.integers import ceil_div, round_up

TILES = {1: (1, 1, 16), 2: (4, 1, 4), 3: (4, 2, 2)}
DS_BYTES = 2 * TILE_TOKENS**2  # of a pair of tiles
_SCHEDULE_BYTES, _PUBLISHED_BYTES = WARP * 64, 16  # `Schedule`; two `DiagonalSums::Published`
_SCALAR_BYTES = 16  # for each token of a stage
_LONGEST_ROW_BAND = 4


class Axis(NamedTuple):
    """A dilation group in tiles."""

    side: int
    tiles: int  # that cover the longest group
    shift: int  # the first starts so many positions before the grid
    behind: int  # the most tiles that a query lies before a key that it sees
    ahead: int  # and after one

    @property
    def band(self) -> int:
        return self.behind + 1 + self.ahead

    @property
    def reach(self) -> int:
        return max(self.behind, self.ahead)


@functools.lru_cache(1024)
def axis_of(window: Window, side: int) -> Axis:
    """The tiles are centred, since short ones at the borders reach further, in tiles."""
    count = window.tiles(side)
    spare = 0 if window.causal else (count * side - window.group_length()) // 2
    shift, period = spare - spare % window.stride, side * window.stride * window.dilation
    # All that lies between the borders repeats, and all groups are as the first or the last.
    length = min(window.length, round_up(2 * window.size * window.dilation, period) + period)
    length += (window.length - length) % period
    groups = {
        window.group_length(group) - window.group_length() for group in (0, window.dilation - 1)
    }
    short = [
        window._replace(length=ceil_div(length, window.dilation) + n, dilation=1) for n in groups
    ]
    behind, ahead = map(max, zip(*(_reaches(x, side, shift) for x in short), strict=True))
    return Axis(side, count, shift, behind, ahead)


@functools.lru_cache(4096)
def _reaches(window: Window, side: int, shift: int) -> tuple[int, int]:
    behind = ahead = 0
    for tile, start in enumerate(range(-shift, window.length, side)):
        keys = window.halo(range(max(start, 0), min(start + side, window.length)))
        behind = max(behind, (keys[-1] + shift) // side - tile)
        ahead = max(ahead, tile - (keys[0] + shift) // side)
    return behind, ahead


class Shape(NamedTuple):
    """All that a tiling depends on."""

    windows: tuple[Window, ...]  # along three axes
    rank: int
    batches: int
    heads: int
    token_bytes: int
    biased: bool
    sums_bias_gradient: bool
    could_save_scores: bool  # in two passes

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(map(axis_of, self.windows, TILES[self.rank]))

    @property
    def registers(self) -> int:
        """Those that avoid spills."""
        return {64: 128, 128: 168}.get(self.token_bytes, 255)

    @property
    def lane_axis(self) -> int:
        return 2 if self.rank == 1 else 0


class Choice(NamedTuple):
    walks: bool  # down the rows, with one row of tiles at a time
    columns: int  # the most tiles of a block tile along the columns


class Memory(NamedTuple):
    """Where each part of shared memory starts, in bytes. The queries come first."""

    stage_bytes: int
    ds_bytes: int
    keys_start: int
    own_start: int
    ds_start: int
    drpb_start: int
    schedule_start: int
    pairs_start: int
    bias_start: int
    end: int


class Tiling(NamedTuple):
    """`Arguments` in arguments.cuh explains most of these."""

    row_band: int  # how many steps' queries see one step's keys
    tiles: Triple
    blocks: Triple
    overlap: Triple
    shift: Triple
    behind: Triple
    band: Triple
    key_step: Triple
    query_step: Triple
    strips: int
    interleave: int
    steps: int
    all_steps: int
    blocks_per_head: int
    resident: int  # how many blocks an SM can hold; 0 if the choice does not suit the shape
    memory: Memory


def choices(shape: Shape) -> Iterator[Choice]:
    rows, _, columns = shape.axes
    may_walk = shape.rank == 2 and 1 < rows.band <= _LONGEST_ROW_BAND and shape.token_bytes == 64
    for walks in (False, True)[: 1 + may_walk]:
        widest = min(columns.tiles, most_warps(shape.registers) // (1 + walks))
        for count in range(min(2 * columns.reach + 1, columns.tiles), widest + 1):
            yield Choice(walks, count)


@functools.lru_cache(256)
def tiling_of(shape: Shape, choice: Choice, gpu: Gpu) -> Tiling:
    axes, overlap = shape.axes, 0
    count, reach, column_blocks = axes[2].tiles, axes[2].reach, 1
    if count > max(choice.columns, 2 * reach):
        column_blocks = ceil_div(count - 2 * reach, max(choice.columns - 2 * reach, 1))
        overlap, count = reach, 2 * reach + ceil_div(count - 2 * reach, column_blocks)
    tiles = (1 if choice.walks else axes[0].tiles, axes[1].tiles, count)
    blocks = (axes[0].tiles if choice.walks else 1, 1, column_blocks)
    row_band = axes[0].band if choice.walks else 1

    # dS is stored as a band matrix along each axis, or as a dense one if that is smaller.
    skips = [min(axis.band - 1, n) for axis, n in zip(axes, tiles, strict=True)]
    extents = [(skip + 1) * (n - 1) + 1 for skip, n in zip(skips, tiles, strict=True)]
    extents[0] *= row_band
    *query_step, ds_bytes = itertools.accumulate(extents, operator.mul, initial=DS_BYTES)
    memory = _memory(shape, axes, prod(tiles), row_band, ds_bytes)
    warps = prod(tiles) * (1 + choice.walks)
    resident = min(
        gpu.blocks_per_sm(warps * WARP, 1, memory.end), most_warps(shape.registers) // warps
    )
    resident *= row_band <= _LONGEST_ROW_BAND and choice.walks == (row_band > 1)

    steps_per_strip = blocks[shape.lane_axis]
    side_by_side = prod(blocks) // steps_per_strip
    strips = shape.batches * prod(window.dilation for window in shape.windows) * side_by_side
    per_head = max(max(resident, 1) * gpu.sm_count // shape.heads, 1)
    if steps_per_strip == 1:
        interleave = max(per_head - per_head % side_by_side, per_head * (per_head < side_by_side))
    else:
        interleave = min(side_by_side, per_head)
    interleave = min(interleave, strips)
    all_steps = ceil_div(strips, interleave) * steps_per_strip
    steps = ceil_div(all_steps, per_head // interleave)
    return Tiling(
        row_band,
        tiles,
        blocks,
        (0, 0, overlap),
        shift=tuple(axis.shift for axis in axes),
        behind=tuple(axis.behind for axis in axes),
        band=tuple(axis.band for axis in axes),
        key_step=tuple(map(operator.mul, skips, query_step)),
        query_step=tuple(query_step),
        strips=strips,
        interleave=interleave,
        steps=steps,
        all_steps=all_steps,
        blocks_per_head=interleave * ceil_div(all_steps, steps),
        resident=resident,
        memory=memory,
    )


def _memory(
    shape: Shape, axes: tuple[Axis, ...], warps: int, row_band: int, ds_bytes: int
) -> Memory:
    stage = warps * TILE_TOKENS * (2 * shape.token_bytes + _SCALAR_BYTES)
    # Pairs outside the window read beyond both ends of the bias table.
    table, margin = 4 * shape.biased, 0
    for axis, window in zip(axes[::-1], shape.windows[::-1], strict=True):
        margin += table * max((axis.reach + 1) * axis.side - window.size, 0)
        table *= 2 * window.size - 1
    diagonals = prod(axis.band for axis in axes)
    keys, buffers = (3, 2) if row_band > 1 else (1, 1)
    sizes = (
        (row_band + 1) * stage,
        keys * stage,
        stage,
        buffers * ds_bytes,
        (2 * diagonals * DS_BYTES + 16) * shape.sums_bias_gradient,
        _SCHEDULE_BYTES,
    )
    ends = (*sizes, warps * _PUBLISHED_BYTES + margin, table + margin)
    return Memory(stage, ds_bytes, *itertools.accumulate(ends))
