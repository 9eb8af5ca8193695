"""Launches network.cu."""

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import (
    ceil_div,
    clamp,
    log2,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from rafters.core.launch import CudaLaunch
from rafters.core.staging import NOT_STAGED, staging_of
from rafters.core.tuning import tuning
from rafters.selection.cuda.launch import launch, width_refusal
from rafters.selection.problem import Problem

_WIDEST = 2048
_LIST_BYTES = 128  # of scores, whose entries take twice as many registers


def refusal(problem: Problem) -> str | None:
    most = _LIST_BYTES // problem.scores.dtype.itemsize
    if problem.k > most:
        return f"it takes k up to {most} in this dtype, not {problem.k}"
    return width_refusal(problem, _WIDEST)


def is_preferred(problem: Problem) -> bool:
    """Its time for a score grows with k, and it needs many rows to fill the GPU."""
    tuned = tuning(problem.gpu, "topk")
    if problem.rows < tuned.network_min_rows_per_sm * gpu(problem).sm_count:
        return False
    widest = tuned.network_fp32 if problem.scores.dtype.itemsize == 4 else tuned.network_16bit
    return bool(problem.width <= widest[log2(next_power_of_two(problem.k))])


def launches(problem: Problem) -> list[CudaLaunch]:
    scores, width, tuned = problem.scores, problem.width, tuning(problem.gpu, "topk")
    kept, threads = next_power_of_two(problem.k), tuned.network_threads
    chunk, row_bytes = max(kept, 8), width * scores.dtype.itemsize
    # More lanes take less shared memory each and fill idle SMs, but each must merge its list.
    to_fit = next_power_of_two(ceil_div(row_bytes, tuned.network_lane_bytes))
    to_fill = previous_power_of_two(
        tuned.network_threads_per_sm * gpu(problem).sm_count // problem.rows
    )
    lanes = min(max(to_fit, min(to_fill, previous_power_of_two(width // (2 * chunk)))), WARP)
    turns = previous_power_of_two(clamp(tuned.network_min_lane_bytes // row_bytes, 1, 8))
    tile_rows = threads // lanes * turns
    shared_bytes = round_up(2 * tile_rows * (kept | 2 * (kept > 2)), 16)
    staging = NOT_STAGED
    if scores.column_stride == 1:
        staging = staging_of(scores, tile_rows)
        overrun = lanes * chunk * scores.dtype.itemsize  # of the last row's last chunk
        shared_bytes += staging.shared_bytes(tile_rows) + overrun
    settings: dict[str, Setting] = {
        "K": kept,
        "LANES": lanes,
        "THREADS": threads,
        "VECTOR": 16 // scores.dtype.itemsize if scores.is_packed else 1,  # scores in a load
    }
    grid = {"blocks": ceil_div(problem.rows, tile_rows), "threads": threads}
    tile = {"tile_rows": tile_rows, "shared_bytes": shared_bytes}
    return [launch(problem, "network", settings, staging=staging, **tile, **grid)]
