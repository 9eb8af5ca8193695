"""Launches resident.cu with a block or a cluster for each row."""

from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, next_power_of_two, previous_power_of_two, round_up
from rafters.core.plan import ChainPlan
from rafters.selection.cuda import stream
from rafters.selection.cuda.plan import (
    interleaved_rows,
    largest_cluster,
    memory_refusal,
    single_launch,
    width_refusal,
)
from rafters.selection.problem import Order, Problem

_MIN_ITEMS, _MAX_ITEMS = 8, 32
_THREADS = 256  # more repeat the work that each warp does once
_STATIC_SHARED_BYTES = 20_000  # a bound on `Census` and `Ranking`
_PAIRS = 16_384  # that a block compares in the time of a histogram


class Tile(NamedTuple):
    """The settings of resident.cu's headers."""

    cluster: int
    threads: int
    items: int
    registers: int

    @property
    def most_doubtful(self) -> int:
        return 128 if self.cluster == 1 else 1024

    def capacity(self, problem: Problem) -> int:
        """The most entries that are ranked."""
        return self.most_doubtful + problem.winners * (problem.order != Order.ANY)

    def shared_bytes(self, problem: Problem) -> int:
        """Those entries, this block's columns among them, and its sure winners' columns."""
        sure = min(problem.k, self.threads * self.items) * (problem.order == Order.ANY)
        return 12 * self.capacity(problem) + 4 * sure


def refusal(problem: Problem) -> str | None:
    widest = largest_cluster(problem) * MAX_THREADS * _MAX_ITEMS
    return width_refusal(problem, widest) or memory_refusal(
        problem, _STATIC_SHARED_BYTES + choose_tile(problem).shared_bytes(problem)
    )


def is_fastest(problem: Problem) -> bool:
    """It spends more instructions on a score than streaming does, and fewer on a row."""
    if problem.order != Order.ANY and problem.k**2 > _PAIRS * choose_tile(problem).cluster:
        return False
    if problem.order == Order.ANY and stream.refusal(problem):
        return True
    is_small = problem.rows * problem.width <= 48 * 1024 * gpu(problem).sm_count
    return is_small or (problem.width <= _THREADS * _MAX_ITEMS and interleaved_rows(problem) <= 4)


def choose_tile(problem: Problem) -> Tile:
    """Fills the registers, unless that leaves SMs idle."""
    width, sms = problem.width, gpu(problem).sm_count
    fewest, most = ceil_div(width, _MAX_ITEMS), ceil_div(width, _MIN_ITEMS)
    spread = previous_power_of_two(min(sms // problem.rows, most // _THREADS))
    needed = next_power_of_two(ceil_div(fewest, _THREADS))
    cluster = min(max(needed, spread), largest_cluster(problem))
    wanted = min(most, _THREADS) if problem.rows <= 2 * sms else 1
    threads = max(ceil_div(fewest, cluster), wanted)
    threads = round_up(threads, 2 * WARP) if threads > WARP else WARP
    items = round_up(ceil_div(width, cluster * threads), _MIN_ITEMS)
    has_sm_to_itself = problem.rows * cluster <= sms // 2 and threads <= MAX_THREADS // 2
    return Tile(cluster, threads, items, registers=128 if has_sm_to_itself else 64)


def plan(problem: Problem) -> ChainPlan:
    tile = choose_tile(problem)
    return single_launch(
        problem,
        "resident",
        {
            "ITEMS": tile.items,
            "THREADS": tile.threads,
            "CLUSTER": tile.cluster,
            "REGISTERS": tile.registers,
            "MOST_DOUBTFUL": tile.most_doubtful,
            "MOST_PAIRS": _PAIRS,
        },
        blocks=problem.rows * tile.cluster,
        threads=tile.threads,
        capacity=tile.capacity(problem),
        shared_bytes=tile.shared_bytes(problem),
        cluster=tile.cluster,
    )
