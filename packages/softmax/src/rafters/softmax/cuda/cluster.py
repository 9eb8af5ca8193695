"""Launches cluster.cu."""

from typing import Any

from rafters.core.backend import gpu, missing_feature
from rafters.core.device import MAX_THREADS, WARP, Feature
from rafters.core.integers import clamp, previous_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.softmax.cuda.launch import Slice, launch, max_packs, row_pack, slice_of
from rafters.softmax.problem import Problem


def refusal(problem: Problem) -> str | None:
    held, size = choose_slice(problem)
    too_wide = f"a cluster's registers cannot hold a row of {problem.width}"
    registers = tuning(problem.gpu, "softmax").cluster_registers
    threads = round_up(held.threads(problem.width, size), 4 * WARP)
    fits = threads <= MAX_THREADS and gpu(problem).blocks_per_sm(threads, registers, 0) > 0
    return missing_feature(problem, Feature.CLUSTERS) or (None if fits else too_wide)


def is_preferred(problem: Problem) -> bool:
    """While an SM holds two blocks, one can load as the other waits."""
    held, size = choose_slice(problem)
    return held.threads(problem.width, size) <= MAX_THREADS // 2


def choose_slice(problem: Problem) -> tuple[Slice, int]:
    """The slice, and the blocks in a cluster. Small blocks win, until the cluster is full."""
    pack, tuned = row_pack(problem), tuning(problem.gpu, "softmax")
    full, half = (slice_of(problem, pack, max_packs(problem, pack) // n) for n in (1, 2))
    most = max(gpu(problem).largest_cluster, 2)
    leaves_sms_idle = problem.rows * most <= gpu(problem).sm_count
    is_short = problem.width <= tuned.cluster_short_row or (
        leaves_sms_idle and half.threads(problem.width, most) <= MAX_THREADS // 2
    )
    held = half if is_short else full
    size = previous_power_of_two(held.threads(problem.width) // tuned.cluster_min_threads)
    return held, clamp(size, 2, most)


def launches(problem: Problem) -> list[CudaLaunch]:
    held, size = choose_slice(problem)
    threads = held.threads(problem.width, size)
    grid: dict[str, Any] = {"blocks": problem.rows * size, "threads": threads, "cluster": size}
    shared_bytes = 8 * size * threads // WARP
    settings = {"CLUSTER": size, "REGISTERS": tuning(problem.gpu, "softmax").cluster_registers}
    return [launch(problem, "cluster", held, settings, shared_bytes=shared_bytes, **grid)]
