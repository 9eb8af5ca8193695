"""Launches block.cu."""

from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, gpu, launch, row_pack, tile_of
from rafters.softmax.problem import Problem

_THREADS = 512


def refusal(problem: Problem) -> str | None:
    if choose_tile(problem).threads(problem.width) > MAX_THREADS:
        return f"a block's registers cannot hold a row of {problem.width}"
    return None


def is_fastest(problem: Problem) -> bool:
    """Beyond this, a cluster's smaller blocks overlap their loads and stores better."""
    tile = choose_tile(problem)
    return not gpu(problem).is_hopper or problem.width <= _THREADS * tile.pack * _fewest(tile.pack)


def choose_tile(problem: Problem) -> Tile:
    pack = row_pack(problem)
    packs = next_power_of_two(ceil_div(problem.width, pack * _THREADS))
    return tile_of(problem, pack, clamp(packs, _fewest(pack), full_packs(problem, pack)))


def plan(problem: Problem) -> KernelPlan:
    tile = choose_tile(problem)
    kernel = launch(
        problem, "block", tile, blocks=problem.rows.count, threads=tile.threads(problem.width)
    )
    return KernelPlan([kernel], problem.result)


def _fewest(pack: int) -> int:
    """The packs per thread that keep enough bytes in flight."""
    return 2 if pack > 1 else 8
