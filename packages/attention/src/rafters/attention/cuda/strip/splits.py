"""How a strip kernel's work may be split into blocks. None of this is compiled in."""

import itertools
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from rafters.attention.cuda.strip.layout import layout_of, least_staged, record_bytes
from rafters.attention.cuda.strip.variants import Triple, Variant, axes_of
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, round_up

_REGISTERS_PER_LANE = 512  # of each of an SM's schedulers
SCHEDULERS = 4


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


def candidates(problem: Problem, variant: Variant) -> Iterator[Split]:
    """Each shape of block that fits, with a few sizes of halo buffer and a few numbers of parts."""
    target, total = gpu(problem), tiles_in_group(problem, variant)
    most = SCHEDULERS * (_REGISTERS_PER_LANE // round_up(variant.registers, 8)) // variant.d_splits
    groups = own_heads(problem, variant) * prod(window.dilation for window in problem.windows)
    even_counts = [{ceil_div(n, ceil_div(n, c)) for c in range(1, most + 1)} for n in total]
    for tiles in itertools.product(*map(sorted, even_counts)):
        if prod(tiles) > most:
            continue
        blocks = tuple(map(ceil_div, total, tiles))
        rows, *plane = least_staged(problem, variant, tiles)
        row_bytes = prod(plane) * record_bytes(problem)
        other_bytes = layout_of(problem, variant, tiles, (0,)).end
        room = (target.shared_bytes_per_block - other_bytes) // row_bytes
        if room < rows:
            continue
        strips, steps = groups * prod(blocks[1:]), problem.batches * blocks[0]
        threads, next_rows = prod(tiles) * variant.d_splits * WARP, tiles[0] * variant.tile[0]
        # No room to prefetch; room for the next iteration; room for the next image too.
        for spare in sorted({min(x, rows, room - rows) for x in (0, next_rows, rows)}):
            fitting = target.blocks_per_sm(threads, 1, (rows + spare) * row_bytes + other_bytes)
            resident = min(fitting, most // prod(tiles))
            wave = resident * target.sm_count
            for parts in sorted({clamp(n * wave // strips, 1, steps) for n in (1, 2, 4)}):
                staged = (rows + spare, *plane)
                yield Split(tiles, blocks, staged, rows, resident, strips, steps, parts)
