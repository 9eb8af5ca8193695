"""Launches stream.cu with a cluster of blocks for each row."""

from rafters.core.device import MAX_BLOCKS
from rafters.core.integers import clamp, previous_power_of_two
from rafters.core.plan import ChainPlan
from rafters.selection.cuda import stream
from rafters.selection.cuda.plan import gpu
from rafters.selection.problem import Problem

_MAX_CLUSTER = 16


def refusal(problem: Problem) -> str | None:
    if not gpu(problem).is_hopper:
        return f"it needs a Hopper GPU, and this one is {gpu(problem).arch}"
    if problem.rows > MAX_BLOCKS // _MAX_CLUSTER:
        return f"it takes up to {MAX_BLOCKS // _MAX_CLUSTER} rows, not {problem.rows}"
    return stream.tile_refusal(problem, choose_tile(problem))


def is_fastest(problem: Problem) -> bool:
    return 2 * problem.rows <= gpu(problem).sm_count and problem.width >= 32_768


def choose_tile(problem: Problem) -> stream.Tile:
    size = clamp(previous_power_of_two(gpu(problem).sm_count // problem.rows), 2, _MAX_CLUSTER)
    return stream.Tile(512, samples=2, cluster=size, registers=128, early=True, spare=6144)


def plan(problem: Problem) -> ChainPlan:
    return stream.plan(problem, choose_tile(problem))
