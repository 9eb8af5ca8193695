"""Launches stream.cu with a cluster of blocks for each row."""

from dataclasses import replace

from rafters.core.backend import gpu
from rafters.core.integers import clamp, previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.selection.cuda import stream
from rafters.selection.cuda.launch import cluster_refusal, largest_cluster
from rafters.selection.problem import Problem


def refusal(problem: Problem) -> str | None:
    return cluster_refusal(problem) or choose_tile(problem).refusal(problem)


def is_preferred(problem: Problem) -> bool:
    is_long: bool = problem.width >= tuning(problem.gpu, "topk").cluster_min_width
    return is_long and 2 * problem.rows <= gpu(problem).sm_count


def choose_tile(problem: Problem) -> stream.Tile:
    """Large clusters cannot use every SM, and a second wave of them doubles the time."""
    usable = gpu(problem).sm_count * 7 // 8
    size = previous_power_of_two(clamp(usable // problem.rows, 2, largest_cluster(problem)))
    return replace(stream.whole_sm(problem), cluster=size)


def launches(problem: Problem) -> list[CudaLaunch]:
    return stream.launches(problem, choose_tile(problem))
