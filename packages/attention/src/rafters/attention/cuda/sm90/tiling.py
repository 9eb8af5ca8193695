"""The shapes of the tiles of queries and of keys, from counting the work of each pair."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.integers import ceil_div
from rafters.core.symbolic import specialized
from rafters.core.tuning import tuning

Sides = tuple[int, ...]

TILE_M = 128
"""The queries in a tile, at most."""
WIDTHS = {64: (96, 128, 208), 128: (96, 128)}
"""The values of TILE_N, by head dim. Each is a variant of the kernel."""
_SAMPLED_TILES = 32


class Tiling(NamedTuple):
    queries: Sides
    keys: Sides
    width: int  # the N of Q K^T: a tile of keys fills this, or nearly
    steps: float  # key tiles for the average query tile; for a long axis it is an estimate


@functools.lru_cache(4096)
def _halos(window: Window, side: int) -> dict[int, float]:
    """How many tiles of queries see how many keys."""
    length, tiles = window.group_length(), window.tiles(side)
    samples = min(tiles, _SAMPLED_TILES)
    starts = ((2 * i + 1) * tiles // (2 * samples) * side for i in range(samples))
    sizes = Counter(len(window.halo(range(x, min(x + side, length)))) for x in starts)
    return {size: count * tiles / samples for size, count in sizes.items()}


@functools.lru_cache(4096)
def _steps_by_side(window: Window, query_side: int, most: int) -> list[tuple[int, float]]:
    """For each side of a key tile that takes fewer steps than all shorter ones."""
    halos, found, least = _halos(window, query_side), [], inf
    for side in range(1, min(most, max(halos)) + 1):
        if (steps := sum(n * ceil_div(size, side) for size, n in halos.items())) < least:
            found.append((side, least := steps))
    return found


def _query_sides(window: Window, most: int) -> list[int]:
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


def _best_keys(axes: Sequence[list[tuple[int, float]]], most: int) -> tuple[float, Sides]:
    """Of equals, the one with the shortest outer sides."""
    fitting = [(steps, (side,)) for side, steps in axes[0] if side <= most]
    if not axes[1:]:
        return fitting[-1]
    pairs = ((steps, side, _best_keys(axes[1:], most // side[0])) for steps, side in fitting)
    return min((steps * inner, side + sides) for steps, side, (inner, sides) in pairs)


def _filled(keys: Sides, width: int) -> Sides:
    """Only a tile that fills the width can go without a mask."""
    for axis, side in enumerate(keys):
        if width % (others := prod(keys) // side) == 0:
            return *keys[:axis], width // others, *keys[axis + 1 :]
    return keys


@functools.lru_cache(256)
def best_tiling(
    windows: tuple[Window, ...], widths: tuple[int, ...], per_step: float, per_tile: float
) -> Tiling:
    """Tries the tiles of queries with the least work first, until none can beat the best."""

    def work_tiles(sides: Sides) -> int:
        return prod(map(Window.tiles, windows, sides))

    @functools.cache
    def seen(window: Window, side: int) -> float:
        return sum(size * count for size, count in _halos(window, side).items())

    def least_time(sides: Sides) -> float:
        keys = prod(map(seen, windows, sides))
        return keys * (1 + per_step / max(widths)) + work_tiles(sides) * per_tile

    boxes = list(_boxes([_query_sides(window, TILE_M) for window in windows], TILE_M))
    fullest = max(map(prod, boxes))
    best_time, best = inf, Tiling((), (), 0, 0)
    for sides in sorted((x for x in boxes if 2 * prod(x) > fullest), key=least_time):
        if least_time(sides) >= best_time:
            break
        axes = [_steps_by_side(w, x, max(widths)) for w, x in zip(windows, sides, strict=True)]
        for width in widths:
            steps, keys = _best_keys(axes, width)
            if (time := steps * (width + per_step) + work_tiles(sides) * per_tile) < best_time:
                best_time = time
                best = Tiling(sides, _filled(keys, width), width, steps / work_tiles(sides))
    return best


def tiling_of(problem: Problem) -> Tiling:
    """The search runs on rounded sizes."""
    tuned = tuning(problem.gpu, "sm90_attention")
    windows, widths = (
        tuple(w.bucketed(problem.bucket_bits) for w in problem.windows),
        WIDTHS[int(problem.dim)],
    )
    tiling = best_tiling(specialized(windows), widths, tuned.per_step, tuned.per_tile)
    return tiling._replace(queries=tuple(map(_evened, problem.windows, tiling.queries)))


def _evened(window: Window, side: int) -> int:
    """The shortest side that makes no more tiles, unless it must keep in step with a stride."""
    length = window.group_length()
    return ceil_div(length, window.tiles(side)) if window.stride == 1 else min(side, length)
