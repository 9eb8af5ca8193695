"""How a strip kernel's work may be split into blocks. None of this is compiled in."""

import itertools
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from rafters.attention.cuda.strip.layout import layout_of, least_staged, record_bytes
from rafters.attention.cuda.strip.variants import Triple, Variant, axes_of
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, round_up
from rafters.core.symbolic import lift

_REGISTERS_PER_LANE = 512  # of each of an SM's schedulers
SCHEDULERS = 4
PREFETCH_AND_WAVES = tuple(itertools.product((0, 1, 2), (1, 2, 4)))  # see `splitter`


class Split(NamedTuple):
    tiles: Triple  # of a block
    blocks: Triple  # that cover a dilation group; along the rows they are the steps of one block
    staged: Triple  # the positions that shared memory holds
    needed_rows: int  # of those, by one iteration
    resident: int  # how many blocks an SM can hold
    strips: int
    steps: int  # of a strip, through one image after another
    parts: int  # how many blocks share a strip
    long_parts: int = 0  # if there are any, these come first and take three quarters of the steps

    @property
    def lengths(self) -> tuple[int, int, int]:
        """The steps of a part; how many of the first parts take more; and how many more."""
        if not self.long_parts:
            return *divmod(self.steps, self.parts), 1
        long, rest = _long_and_rest(self.steps, self.long_parts)
        short = ceil_div(rest, self.parts - self.long_parts)
        return short, self.long_parts, long - short

    def tapered(self, long_parts: int) -> "Split":
        """Three short parts for each long one go to whichever SMs are done first."""
        _, rest = _long_and_rest(self.steps, long_parts)
        short_parts = ceil_div(rest, ceil_div(rest, 3 * long_parts))
        return self._replace(parts=long_parts + short_parts, long_parts=long_parts)


def _long_and_rest(steps: int, long_parts: int) -> tuple[int, int]:
    long = 3 * steps // (4 * long_parts)
    return long, steps - long * long_parts


def own_heads(problem: Problem, variant: Variant) -> int:
    return problem.key_heads if variant.owns_keys else problem.heads


def tiles_in_group(problem: Problem, variant: Variant) -> Triple:
    return tuple(map(Window.tiles, axes_of(problem), variant.tile))


def block_shapes(problem: Problem, variant: Variant) -> list[Triple]:
    """In tiles: those that split each axis evenly."""
    most, total = _most_tiles(variant), tiles_in_group(problem, variant)
    even_counts = [{ceil_div(n, ceil_div(n, c)) for c in range(1, most + 1)} for n in total]
    return [x for x in itertools.product(*map(sorted, even_counts)) if prod(x) <= most]


def most_warps(registers: int) -> int:
    """That an SM's registers hold."""
    return SCHEDULERS * (_REGISTERS_PER_LANE // round_up(registers, 8))


def _most_tiles(variant: Variant) -> int:
    return most_warps(variant.registers) // variant.d_splits


def splitter(
    problem: Problem, variant: Variant, most: Triple
) -> Callable[[int, int], Split] | None:
    """Makes splits into blocks of at most this shape; None if one does not fit.

    It takes the room for prefetching (0 for none, 1 for the next iteration, 2 for the next image
    too), and the waves of blocks.
    """
    target, total = gpu(problem), tiles_in_group(problem, variant)
    blocks = tuple(map(ceil_div, total, most))
    tiles = tuple(map(ceil_div, total, blocks))
    rows, *plane = least_staged(problem, variant, tiles)
    row_bytes = prod(plane) * record_bytes(problem, variant)
    other_bytes = layout_of(problem, variant, tiles, (0,)).end
    room = (target.shared_bytes_per_block - other_bytes) // row_bytes
    groups = own_heads(problem, variant) * prod(window.dilation for window in problem.windows)
    strips, steps = groups * prod(blocks[1:]), problem.batches * blocks[0]
    threads = prod(tiles) * variant.d_splits * WARP

    def split(prefetch: int, waves: int) -> Split:
        spare = lift(
            min,
            (0, tiles[0] * variant.tile[0], rows)[prefetch * (not variant.alternates)],
            rows,
            room - rows,
        )
        fitting = lift(target.blocks_per_sm, threads, 1, (rows + spare) * row_bytes + other_bytes)
        resident = lift(min, fitting, _most_tiles(variant) // prod(tiles))
        parts = lift(clamp, waves * resident * target.sm_count // strips, 1, steps)
        return Split(tiles, blocks, (rows + spare, *plane), rows, resident, strips, steps, parts)

    return split if room >= rows else None
