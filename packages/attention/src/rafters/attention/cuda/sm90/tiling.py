"""The shapes of a pass's own tiles and halo tiles, from counting the work of each pair."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

from rafters.attention.cuda import packing
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.integers import bucket, ceil_div, round_up
from rafters.core.symbolic import specialized
from rafters.core.tensor_map import ALIGNMENT
from rafters.core.tuning import tuning

Sides = tuple[int, ...]

TILE_M = 128
"""The tokens in an own tile, at most."""
WIDTHS: dict[str, dict[int, tuple[int, ...]]] = {
    "forward": {64: (96, 128, 208), 128: (96, 128)},
    "dq": {64: (112, 128), 128: (64, 96)},
    "dkdv": {64: (96, 112), 128: (64,)},
}
"""The values of TILE_N, by pass and `padded_dim`. Each is a variant of the kernel."""
_SAMPLED_TILES = 32


class Tiling(NamedTuple):
    own: Sides
    halo: Sides
    width: int  # the N of Q K^T: a halo tile fills this, or nearly
    steps: float  # halo tiles for the average own tile; for a long axis it is an estimate


class _Axis(NamedTuple):
    window: Window
    owns_keys: bool
    skip_saving: float  # the share of a step's time saved if one consumer skips it

    def halo(self, own: range) -> range:
        return self.window.queries_of(own) if self.owns_keys else self.window.halo(own)


@functools.lru_cache(4096)
def _halos(axis: _Axis, side: int) -> dict[tuple[int, int, int], float]:
    """How many own tiles have which halo: its size, and how much of its start the tile's second
    half does not meet, and of its end the first half."""
    length, tiles = axis.window.group_length(), axis.window.tiles(side)
    samples, half = min(tiles, _SAMPLED_TILES), ceil_div(side, 2)
    found: Counter[tuple[int, int, int]] = Counter()
    for i in range(samples):
        start = (2 * i + 1) * tiles // (2 * samples) * side
        own = range(start, min(start + side, length))
        whole = first = second = axis.halo(own)
        if axis.skip_saving:
            first, second = axis.halo(own[: max(1, len(own) - side // 2)]), axis.halo(own[-half:])
        found[len(whole), second.start - whole.start, whole.stop - first.stop] += 1
    return {halo: count * tiles / samples for halo, count in found.items()}


@functools.lru_cache(4096)
def _steps(axis: _Axis, own_side: int, side: int) -> float:
    """Of all own tiles on the axis. Halo tiles are aligned to the halo's end."""
    total = 0.0
    for (size, start, end), count in _halos(axis, own_side).items():
        steps = ceil_div(size, side)
        skipped = steps - ceil_div(size - start, side) + end // side
        total += count * (steps - axis.skip_saving * skipped)
    return total


@functools.lru_cache(4096)
def _steps_by_side(axis: _Axis, own_side: int, most: int) -> list[tuple[int, float]]:
    """For each side of a halo tile that takes fewer steps than all shorter ones."""
    found, least = [], inf
    for side in range(1, min(most, max(_halos(axis, own_side))[0]) + 1):
        if (steps := _steps(axis, own_side, side)) < least:
            found.append((side, least := steps))
    return found


def _own_sides(window: Window, most: int) -> list[int]:
    """Those that split the axis evenly, or keep in step with its stride."""
    length, stride = window.group_length(), window.stride
    return [
        side
        for side in range(1, min(most, length) + 1)
        if side == ceil_div(length, ceil_div(length, side))
        or (stride > 1 and (side % stride == 0 or stride % side == 0))
    ]


def _boxes(sides: Sequence[Sequence[int]], most: int) -> Iterator[Sides]:
    """Of at most so many tokens. Each axis's sides come in rising order."""
    for side in sides[0]:
        if side > most:
            return
        for rest in _boxes(sides[1:], most // side) if sides[1:] else [()]:
            yield side, *rest


def _best_halo(axes: Sequence[list[tuple[int, float]]], most: int) -> tuple[float, Sides]:
    """Of equals, the one with the shortest outer sides."""
    fitting = [(steps, (side,)) for side, steps in axes[0] if side <= most]
    if not axes[1:]:
        return fitting[-1]
    pairs = ((steps, side, _best_halo(axes[1:], most // side[0])) for steps, side in fitting)
    return min((steps * inner, side + sides) for steps, side, (inner, sides) in pairs)


def _filled(axes: Sequence[_Axis], own: Sides, halo: Sides, width: int) -> Sides:
    """Only a tile that fills the width can go without a mask."""
    for a, side in enumerate(halo):
        longer, rest = divmod(width, prod(halo) // side)
        if not rest and _steps(axes[a], own[a], longer) <= _steps(axes[a], own[a], side):
            return *halo[:a], longer, *halo[a + 1 :]
    return halo


@functools.lru_cache(256)
def best_tiling(
    windows: tuple[Window, ...],
    widths: tuple[int, ...],
    per_step: float,
    per_tile: float,
    owns_keys: bool = False,
    skip_saving: float = 0.0,
) -> Tiling:
    """Tries the own tiles with the least work first, until none can beat the best. The consumers
    halve an own tile along its outermost axis, so only there can they skip."""
    axes = [_Axis(w, owns_keys, 0.0 if a else skip_saving) for a, w in enumerate(windows)]

    def work_tiles(sides: Sides) -> int:
        return prod(map(Window.tiles, windows, sides))

    def least_time(sides: Sides) -> float:
        met = prod(_steps(axis, side, 1) for axis, side in zip(axes, sides, strict=True))
        return met * (1 + per_step / max(widths)) + work_tiles(sides) * per_tile

    boxes = list(_boxes([_own_sides(window, TILE_M) for window in windows], TILE_M))
    fullest = max(map(prod, boxes))
    best_time, best = inf, Tiling((), (), 0, 0)
    for own in sorted((x for x in boxes if 2 * prod(x) > fullest), key=least_time):
        if least_time(own) >= best_time:
            break
        choices = [_steps_by_side(x, side, max(widths)) for x, side in zip(axes, own, strict=True)]
        for width in widths:
            steps, halo = _best_halo(choices, width)
            if (time := steps * (width + per_step) + work_tiles(own) * per_tile) < best_time:
                best_time = time
                best = Tiling(own, _filled(axes, own, halo, width), width, steps / work_tiles(own))
    return best


def padded_dim(problem: Problem) -> int:
    """The wider head dim, in whole TMA boxes."""
    return round_up(max(int(problem.dim), int(problem.value_dim)), 64)


def uses_tma(problem: Problem) -> bool:
    """See loads.cuh."""
    return packing.access_bytes(problem) == ALIGNMENT


def _widths(problem: Problem, kind: str) -> tuple[int, ...]:
    """Each producer thread locates one token of a tile that it copies or masks. A bias needs
    registers, and its gradient shared memory."""
    widths = WIDTHS[kind][padded_dim(problem)]
    if problem.operands["rpb"]:
        widths = widths[:1]
    is_plain = uses_tma(problem) and not problem.operands["mask"]
    return widths if is_plain else tuple(sorted({min(width, TILE_M) for width in widths}))


def tiling_of(problem: Problem, kind: str = "forward") -> Tiling:
    """For a pass of `WIDTHS`. The search runs on rounded sizes."""
    tuned = tuning(problem.gpu, "sm90_attention")
    windows = specialized(tuple(w.bucketed(problem.bucket_bits) for w in problem.windows))
    if kind == "forward":
        costs = tuned.per_step, tuned.per_tile, False, 0.0
    else:
        costs = tuned.backward_per_step, tuned.per_tile, kind == "dkdv", tuned.skip_saving
    tiling = best_tiling(windows, _widths(problem, kind), *costs)
    return tiling._replace(own=tuple(map(_evened, problem.windows, tiling.own)))


def _evened(window: Window, side: int) -> int:
    """The shortest side that makes no more tiles, unless it must keep in step with a stride."""
    length = window.group_length()
    return ceil_div(length, window.tiles(side)) if window.stride == 1 else min(side, length)


def covering_tile(problem: Problem, width: int) -> Sides:
    """The halo tile that covers the whole grid in the fewest steps."""
    lengths = tuple(bucket(window.length, problem.bucket_bits) for window in problem.windows)
    return _covering_tile(specialized(lengths), width)


@functools.lru_cache(256)
def _covering_tile(lengths: Sides, width: int) -> Sides:
    axes = [_Axis(Window(n, n, 1, 1, False), False, 0.0) for n in lengths]
    choices = [_steps_by_side(axis, n, width) for axis, n in zip(axes, lengths, strict=True)]
    return _filled(axes, lengths, _best_halo(choices, width)[1], width)
