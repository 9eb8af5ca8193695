"""Launches columns.cu."""

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, launch, tile_of
from rafters.softmax.problem import Problem

_MIN_THREADS = 128


def block_shape(problem: Problem) -> tuple[Tile, int, int]:
    """The tile, the threads that share a row, and the rows of a block."""
    packs = min(next_power_of_two(problem.width), full_packs(problem, 1))
    neighbours = min(next_power_of_two(problem.rows.batch_sizes[0]), WARP)
    parts = clamp(next_power_of_two(ceil_div(problem.width, packs)), 1, MAX_THREADS // neighbours)
    resident = parts * packs >= problem.width
    tile = tile_of(problem, 1, packs, lanes=1) if resident else Tile(1, packs, lanes=1)
    return tile, parts, max(neighbours, _MIN_THREADS // parts)


def plan(problem: Problem, choice: tuple[Tile, int, int] | None = None) -> KernelPlan:
    tile, parts, rows = choice or block_shape(problem)
    kernel = launch(
        problem,
        "columns",
        tile,
        blocks=ceil_div(problem.rows.count, rows),
        threads=parts * rows,
        shared_bytes=8 * parts * rows,
        parts=parts,
        chunk=parts * tile.packs,
        RESIDENT=parts * tile.packs >= problem.width,
    )
    return KernelPlan([kernel], problem.allocate)
