"""Launches stream.cu with a cluster of blocks for each row."""

from dataclasses import replace

from rafters.core.backend import gpu
from rafters.core.integers import clamp, previous_power_of_two
from rafters.core.plan import ChainPlan
from rafters.selection.cuda import stream
from rafters.selection.cuda.plan import cluster_refusal, largest_cluster
from rafters.selection.problem import Problem


def refusal(problem: Problem) -> str | None:
    return cluster_refusal(problem) or choose_tile(problem).refusal(problem)


def is_fastest(problem: Problem) -> bool:
    return 2 * problem.rows <= gpu(problem).sm_count and problem.width >= 32_768


def choose_tile(problem: Problem) -> stream.Tile:
    """Large clusters cannot use every SM, and a second wave of them doubles the time."""
    usable = gpu(problem).sm_count * 7 // 8
    size = previous_power_of_two(clamp(usable // problem.rows, 2, largest_cluster(problem)))
    return replace(stream.WHOLE_SM, cluster=size)


def plan(problem: Problem) -> ChainPlan:
    return stream.plan(problem, choose_tile(problem))
