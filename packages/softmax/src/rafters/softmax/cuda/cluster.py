"""Launches cluster.cu."""

from dataclasses import replace

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, gpu, launch, row_pack, tile_of
from rafters.softmax.problem import Problem

_MAX_CLUSTER = 16


def refusal(problem: Problem) -> str | None:
    if not gpu(problem).is_hopper:
        return f"it needs a Hopper GPU, and this one is {gpu(problem).arch}"
    tile, size = choose_tile(problem)
    if tile.threads(problem.width, size) > MAX_THREADS:
        return f"a cluster's registers cannot hold a row of {problem.width}"
    return None


def choose_tile(problem: Problem) -> tuple[Tile, int]:
    """The tile, and the blocks in a cluster."""
    pack = row_pack(problem)
    tile = tile_of(problem, pack, full_packs(problem, pack))
    return tile, clamp(
        next_power_of_two(ceil_div(tile.threads(problem.width), 256)), 2, _MAX_CLUSTER
    )


def plan(problem: Problem, choice: tuple[Tile, int] | None = None) -> KernelPlan:
    tile, size = choice or choose_tile(problem)
    threads = tile.threads(problem.width, size)
    kernel = launch(
        problem,
        "cluster",
        tile,
        blocks=problem.rows.count * size,
        threads=threads,
        shared_bytes=8 * size * threads // WARP,
        CLUSTER=size,
    )
    return KernelPlan([replace(kernel, cluster=size)], problem.allocate)
