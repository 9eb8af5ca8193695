"""Launches the two kernels of double.cuh: double.cu and repair.cu."""

from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, next_power_of_two, previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.plan import ChainPlan, Step
from rafters.linalg.matmul.cuda.launches import packed, product, program, runs
from rafters.linalg.matmul.problem import Problem

TILE = 32
WARPS, WARP_DEPTH = 8, 16
_EXCHANGE_BYTES = WARPS * TILE * TILE * 8


def slices_of(problem: Problem) -> int:
    """Warps share a tile's depth while that gives work to idle ones."""
    idle = previous_power_of_two(gpu(problem).sm_count * WARPS // problem.tiles(TILE, TILE))
    return min(idle, next_power_of_two(ceil_div(problem.depth, WARP_DEPTH)), WARPS)


def plan(problem: Problem) -> ChainPlan:
    tiles, slices = problem.tiles(TILE, TILE), slices_of(problem)
    layouts = {"A_RUNS": runs(problem.a), "B_RUNS": runs(problem.b), "OUT_RUNS": runs(problem.out)}
    launch = CudaLaunch(
        gpu(problem),
        program(problem, "double", SLICES=slices, **layouts),
        ceil_div(tiles, WARPS // slices),
        WARPS * WARP,
        packed((*product(problem), tiles)),
        shared_bytes=_EXCHANGE_BYTES if slices > 1 else 0,
        overlap=True,
    )
    return problem.chain([Step(launch, ("a", "b", "out"))])


def repair(problem: Problem, flags_offset: int, flags: int) -> Step:
    tiles = problem.tiles(TILE, TILE)
    launch = CudaLaunch(
        gpu(problem),
        program(problem, "repair", A_RUNS=runs(problem.a), B_RUNS=runs(problem.b)),
        min(tiles, gpu(problem).sm_count),
        WARPS * WARP,
        packed((*product(problem), tiles, flags_offset, flags)),
        shared_bytes=_EXCHANGE_BYTES,
        overlap=True,
    )
    return Step(launch, ("a", "b", "out", "scratch"))
