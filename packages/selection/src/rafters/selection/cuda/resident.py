"""Launches resident.cu with a block or a cluster for each row."""

from typing import Any, NamedTuple

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, next_power_of_two, previous_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.selection.cuda.launch import (
    interleaved_rows,
    largest_cluster,
    launch,
    memory_refusal,
    width_refusal,
)
from rafters.selection.problem import Order, Problem

_MIN_ITEMS, _MAX_ITEMS = 8, 32
_STATIC_SHARED_BYTES = 20_000  # a bound on `ClusterHistogram` and `Ranking`


class Tile(NamedTuple):
    """How a row is spread: over blocks, their threads, and each thread's registers."""

    cluster: int
    threads: int
    items: int
    registers: int

    @property
    def max_candidates(self) -> int:
        return 128 if self.cluster == 1 else 1024

    def capacity(self, problem: Problem) -> int:
        """The most entries that are ranked."""
        return self.max_candidates + problem.winners * (problem.order != Order.ANY)

    def shared_bytes(self, problem: Problem) -> int:
        """Those entries, this block's columns among them, and its winners' columns."""
        winners = min(problem.k, self.threads * self.items) * (problem.order == Order.ANY)
        return 12 * self.capacity(problem) + 4 * winners


def refusal(problem: Problem) -> str | None:
    widest = largest_cluster(problem) * MAX_THREADS * _MAX_ITEMS
    if too_wide := width_refusal(problem, widest):
        return too_wide
    return memory_refusal(
        problem, _STATIC_SHARED_BYTES + choose_tile(problem).shared_bytes(problem)
    )


def is_preferred(problem: Problem) -> bool:
    """It spends more instructions on a score than streaming does, and fewer on a row."""
    tuned, is_ordered = tuning(problem.gpu, "topk"), problem.order != Order.ANY
    if is_ordered and problem.k**2 > tuned.resident_pairs * choose_tile(problem).cluster:
        return False
    is_small = problem.rows * problem.width <= tuned.resident_scores_per_sm * gpu(problem).sm_count
    if is_ordered and _is_slowed_by_order(problem):
        return False
    is_short = problem.width <= tuned.resident_threads * _MAX_ITEMS
    return bool(is_small or (is_short and interleaved_rows(problem) <= 4))


def _is_slowed_by_order(problem: Problem) -> bool:
    """It takes more passes to write by column, and for the many ties of 16-bit scores."""
    tuned, k = tuning(problem.gpu, "topk"), problem.k
    if problem.scores.dtype.itemsize == 4:
        return bool(problem.order == Order.BY_COLUMN and k > tuned.resident_by_column_k)
    if problem.rows * problem.width <= tuned.resident_16bit_scores_per_sm * gpu(problem).sm_count:
        return False
    return not (
        tuned.radix_small_k < k <= tuned.resident_by_column_k
        and problem.width <= tuned.resident_16bit_width
    )


def choose_tile(problem: Problem) -> Tile:
    """Fills the registers, unless that leaves SMs idle."""
    width, sms, tuned = problem.width, gpu(problem).sm_count, tuning(problem.gpu, "topk")
    fewest, most = ceil_div(width, _MAX_ITEMS), ceil_div(width, _MIN_ITEMS)
    spread = previous_power_of_two(min(sms // problem.rows, most // tuned.resident_threads))
    needed = next_power_of_two(ceil_div(fewest, tuned.resident_threads))
    cluster = min(max(needed, spread), largest_cluster(problem))
    wanted = min(most, tuned.resident_threads) if problem.rows <= 2 * sms else 1
    threads = max(ceil_div(fewest, cluster), wanted)
    threads = round_up(threads, 2 * WARP) if threads > WARP else WARP
    items = round_up(ceil_div(width, cluster * threads), _MIN_ITEMS)
    has_sm_to_itself = problem.rows * cluster <= sms // 2 and threads <= MAX_THREADS // 2
    return Tile(cluster, threads, items, registers=128 if has_sm_to_itself else 64)


def launches(problem: Problem) -> list[CudaLaunch]:
    tile = choose_tile(problem)
    settings: dict[str, Setting] = {
        "ITEMS": tile.items,  # scores that a thread holds
        "THREADS": tile.threads,
        "CLUSTER": tile.cluster,
        "REGISTERS": tile.registers,
        "ONE_WAVE": problem.rows * tile.cluster <= gpu(problem).sm_count,  # so latency is all
        "MAX_CANDIDATES": tile.max_candidates,  # that are ranked by comparing all pairs
        "MAX_PAIRS": tuning(problem.gpu, "topk").resident_pairs,  # of those, for one block
    }
    grid: dict[str, Any] = {
        "blocks": problem.rows * tile.cluster,
        "threads": tile.threads,
        "cluster": tile.cluster,
    }
    capacity, shared_bytes = tile.capacity(problem), tile.shared_bytes(problem)
    return [
        launch(problem, "resident", settings, capacity=capacity, shared_bytes=shared_bytes, **grid)
    ]
