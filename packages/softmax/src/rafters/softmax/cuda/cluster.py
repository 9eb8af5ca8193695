"""Launches cluster.cu."""

from dataclasses import replace

from rafters.core.backend import hopper_refusal
from rafters.core.device import MAX_CLUSTER, WARP
from rafters.core.integers import clamp, previous_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, gpu, launch, row_pack, tile_of
from rafters.softmax.problem import Problem

_MIN_THREADS = 128  # smaller blocks are bound by the rate at which they start


def refusal(problem: Problem) -> str | None:
    if reason := hopper_refusal(problem):
        return reason
    tile, size = choose_tile(problem)
    if tile.threads(problem.width, size) > MAX_THREADS:
        return f"a cluster's registers cannot hold a row of {problem.width}"
    return None


def is_fastest(problem: Problem) -> bool:
    """While an SM holds two blocks, one can load as the other waits."""
    tile, size = choose_tile(problem)
    return tile.threads(problem.width, size) <= MAX_THREADS // 2


def choose_tile(problem: Problem) -> tuple[Tile, int]:
    """The tile, and the blocks in a cluster. Small blocks win, until the cluster is full."""
    pack = row_pack(problem)
    full, half = (tile_of(problem, pack, full_packs(problem, pack) // n) for n in (1, 2))
    leaves_sms_idle = problem.rows.count * MAX_CLUSTER <= gpu(problem).sm_count
    is_short = problem.width <= 16384 or (
        leaves_sms_idle and half.threads(problem.width, MAX_CLUSTER) <= MAX_THREADS // 2
    )
    tile = half if is_short else full
    size = previous_power_of_two(tile.threads(problem.width) // _MIN_THREADS)
    return tile, clamp(size, 2, MAX_CLUSTER)


def plan(problem: Problem) -> KernelPlan:
    tile, size = choose_tile(problem)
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
    return KernelPlan([replace(kernel, cluster=size)], problem.result)
