"""Launches block.cu."""

from rafters.core.backend import gpu
from rafters.core.device import MAX_THREADS, Feature
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.softmax.cuda.launch import Slice, launch, max_packs, row_pack, slice_of
from rafters.softmax.problem import Problem


def refusal(problem: Problem) -> str | None:
    if choose_slice(problem).threads(problem.width) > MAX_THREADS:
        return f"a block's registers cannot hold a row of {problem.width}"
    return None


def is_preferred(problem: Problem) -> bool:
    """On wider rows, a cluster's smaller blocks overlap their loads and stores better."""
    pack = row_pack(problem)
    widest: int = tuning(problem.gpu, "softmax").block_threads * pack * _min_packs(pack)
    return not gpu(problem).has(Feature.CLUSTERS) or problem.width <= widest


def choose_slice(problem: Problem) -> Slice:
    pack, threads = row_pack(problem), tuning(problem.gpu, "softmax").block_threads
    packs = next_power_of_two(ceil_div(problem.width, pack * threads))
    return slice_of(problem, pack, clamp(packs, _min_packs(pack), max_packs(problem, pack)))


def launches(problem: Problem) -> list[CudaLaunch]:
    held, rows = choose_slice(problem), problem.rows
    return [launch(problem, "block", held, blocks=rows, threads=held.threads(problem.width))]


def _min_packs(pack: int) -> int:
    """The packs per thread that keep enough bytes in flight."""
    return 2 if pack > 1 else 8
