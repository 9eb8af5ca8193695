"""Launches block.cu."""

from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, launch, row_pack, tile_of
from rafters.softmax.problem import Problem


def refusal(problem: Problem) -> str | None:
    if choose_tile(problem).threads(problem.width) > MAX_THREADS:
        return f"a block's registers cannot hold a row of {problem.width}"
    return None


def choose_tile(problem: Problem) -> Tile:
    pack = row_pack(problem)
    packs = next_power_of_two(ceil_div(problem.width, pack * 256))
    return tile_of(problem, pack, clamp(packs, 1, full_packs(problem, pack)))


def plan(problem: Problem, tile: Tile | None = None) -> KernelPlan:
    tile = tile or choose_tile(problem)
    kernel = launch(
        problem, "block", tile, blocks=problem.rows.count, threads=tile.threads(problem.width)
    )
    return KernelPlan([kernel], problem.allocate)
