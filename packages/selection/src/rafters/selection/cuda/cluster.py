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
    """For few rows. If they are very long, it must also keep up with the memory."""
    tuned, sms = tuning(problem.gpu, "topk"), gpu(problem).sm_count
    if problem.width < tuned.cluster_min_width or 2 * problem.rows > sms:
        return False
    if problem.k > tuned.cluster_max_k:
        return False
    size, itemsize = choose_tile(problem).cluster, problem.scores.dtype.itemsize
    if problem.width * itemsize <= tuned.cluster_block_bytes * size:
        return True
    return bool(itemsize == 4 and problem.rows * size >= tuned.cluster_sm_share * sms)


def choose_tile(problem: Problem) -> stream.Tile:
    """Large clusters cannot use every SM, and a second wave of them doubles the time."""
    usable = gpu(problem).sm_count * 7 // 8
    size = previous_power_of_two(clamp(usable // problem.rows, 2, largest_cluster(problem)))
    return replace(stream.whole_sm(problem), cluster=size)


def launches(problem: Problem) -> list[CudaLaunch]:
    return stream.launches(problem, choose_tile(problem))
