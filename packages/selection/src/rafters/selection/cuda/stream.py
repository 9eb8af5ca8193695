"""Launches stream.cu with a block for each row, or for each group of interleaved rows."""

from dataclasses import dataclass, replace
from typing import Any

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, clamp, previous_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.selection.cuda.launch import interleaved_rows, launch, memory_refusal, width_refusal
from rafters.selection.problem import Order, Problem

_STATIC_SHARED_BYTES = 256  # merge.cuh's
_ITEMS = 32  # filter.cuh's


@dataclass(frozen=True)
class Tile:
    """The settings of stream.cu and its headers."""

    threads: int  # for one row
    spare: int  # room for candidates beyond k
    registers: int = 64
    one_wave: bool = False  # each block has an SM to itself, so the slowest row sets the time
    groups: int = 1  # rows in a block
    cluster: int = 1  # blocks for a row

    @property
    def samples(self) -> int:
        return 4 if self.threads <= 256 else 2

    def capacity(self, problem: Problem) -> int:
        """Holds a sample, k and a warp's tile, or k twice for sorting; or else the whole row."""
        k, sample = problem.winners, 2 * self.samples * self.threads
        wanted = max(sample, k + max(self.spare, WARP * _ITEMS))
        return round_up(max(min(wanted, problem.width), 2 * k), 2)

    @property
    def select_bytes(self) -> int:
        """The size of `RadixSelect`."""
        return 16 * self.threads + 8 * min(self.threads, 128) + 12 * WARP + 48

    def shared_bytes(self, problem: Problem) -> int:
        return self.groups * (self.select_bytes + 8 * self.capacity(problem))

    def refusal(self, problem: Problem) -> str | None:
        shared_bytes = _STATIC_SHARED_BYTES + self.shared_bytes(problem)
        return memory_refusal(problem, shared_bytes) or width_refusal(problem)


def whole_sm(problem: Problem) -> Tile:
    return Tile(512, tuning(problem.gpu, "topk").one_wave_spare, registers=128, one_wave=True)


def refusal(problem: Problem) -> str | None:
    return choose_tile(problem).refusal(problem)


def is_preferred(problem: Problem) -> bool:
    """It spends fewer instructions on a score than `cuda.radix` does, and more on a row."""
    tuned, sms = tuning(problem.gpu, "topk"), gpu(problem).sm_count
    width, k = problem.width, problem.k
    if 2 * problem.rows <= sms and width >= tuned.cluster_min_width:
        return False
    if interleaved_rows(problem) > 1:
        return True
    if width < tuned.stream_min_width:
        return False
    if problem.order == Order.BY_COLUMN and k * tuned.stream_by_column_share > width:
        return False
    if problem.scores.dtype.itemsize == 4:
        return True
    if problem.rows <= sms:
        return bool(k > tuned.radix_merge_max_k)
    return bool(k > tuned.radix_small_k or width > tuned.radix_small_k_width)


def choose_tile(problem: Problem) -> Tile:
    rows, sms, tuned = problem.rows, gpu(problem).sm_count, tuning(problem.gpu, "topk")
    most = clamp(previous_power_of_two(problem.width // _ITEMS), 64, MAX_THREADS)
    groups = previous_power_of_two(min(interleaved_rows(problem), 4 * rows // sms))
    while groups > 1:
        tile = Tile(min(most, 256, MAX_THREADS // groups), tuned.stream_spare, groups=groups)
        if not tile.refusal(problem):
            return tile
        groups //= 2
    tile = whole_sm(problem)
    if rows <= sms and most >= tile.threads and not tile.refusal(problem):
        return tile
    tile = Tile(min(most, _threads(problem)), tuned.stream_spare)
    is_packed = problem.scores.dtype.itemsize == 2 and problem.scores.column_stride == 1
    if is_packed and tile.threads == 256 and rows > 4 * sms:
        return replace(tile, registers=48, spare=tuned.five_blocks_spare)
    return tile


def _threads(problem: Problem) -> int:
    """Small blocks overlap one row's selection with more rows' reading, if enough of them fit."""
    to_fill_sms = MAX_THREADS * gpu(problem).sm_count // problem.rows
    least = 128 if problem.winners <= 256 and problem.width <= 2**18 else 256
    return previous_power_of_two(max(min(to_fill_sms, 512), problem.winners // 8, least))


def launches(problem: Problem, tile: Tile | None = None) -> list[CudaLaunch]:
    tile = tile or choose_tile(problem)
    stride = problem.scores.column_stride
    settings: dict[str, Setting] = {
        "STRIDE": stride if stride in (1, tile.groups) else 0,
        "THREADS": tile.threads,
        "SELECT_BYTES": tile.select_bytes,
        "SAMPLES": tile.samples,
        "GROUPS": tile.groups,
        "CLUSTER": tile.cluster,
        "REGISTERS": tile.registers,
        "ONE_WAVE": tile.one_wave,
    }
    blocks = ceil_div(problem.rows, tile.groups) * tile.cluster
    grid: dict[str, Any] = {
        "blocks": blocks,
        "threads": tile.threads * tile.groups,
        "cluster": tile.cluster,
    }
    capacity, shared_bytes = tile.capacity(problem), tile.shared_bytes(problem)
    return [
        launch(problem, "stream", settings, capacity=capacity, shared_bytes=shared_bytes, **grid)
    ]
