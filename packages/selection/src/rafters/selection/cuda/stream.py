"""Launches stream.cu with a block for each row, or for each group of interleaved rows."""

from dataclasses import dataclass, replace

from rafters.core.backend import gpu
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, clamp, previous_power_of_two, round_up
from rafters.core.plan import ChainPlan
from rafters.selection.cuda.plan import (
    interleaved_rows,
    memory_refusal,
    single_launch,
    width_refusal,
)
from rafters.selection.problem import Problem

_STATIC_SHARED_BYTES = 256  # merge.cuh's
_ITEMS = 32  # reader.cuh's


@dataclass(frozen=True)
class Tile:
    """The settings of stream.cu and its headers."""

    threads: int
    registers: int = 64
    spare: int = 2368
    """The room for candidates beyond k, unless k itself is more. Any more would shrink the L1 of
    four blocks with k = 2048, and with it the loads in flight."""
    one_wave: bool = False
    group: int = 1
    cluster: int = 1

    @property
    def samples(self) -> int:
        return 4 if self.threads <= 256 else 2

    def capacity(self, problem: Problem) -> int:
        """Holds a sample, k and a warp's tile, or k twice for sorting; or else the whole row."""
        k, sample = problem.winners, 2 * self.samples * self.threads
        wanted = max(sample, k + max(self.spare, WARP * _ITEMS))
        return round_up(max(min(wanted, problem.width), 2 * k), 2)

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Team` in team.cuh, and its entries."""
        team = 16 * self.threads + 8 * min(self.threads, 128) + 12 * WARP + 48
        return self.group * (team + 8 * self.capacity(problem))

    def refusal(self, problem: Problem) -> str | None:
        shared_bytes = _STATIC_SHARED_BYTES + self.shared_bytes(problem)
        return memory_refusal(problem, shared_bytes) or width_refusal(problem)


WHOLE_SM = Tile(512, registers=128, spare=6144, one_wave=True)


def refusal(problem: Problem) -> str | None:
    return choose_tile(problem).refusal(problem)


def choose_tile(problem: Problem) -> Tile:
    rows, sms = problem.rows, gpu(problem).sm_count
    most = clamp(previous_power_of_two(problem.width // _ITEMS), 64, MAX_THREADS)
    group = previous_power_of_two(min(interleaved_rows(problem), 4 * rows // sms))
    while group > 1:
        tile = Tile(min(most, 256, MAX_THREADS // group), group=group)
        if not tile.refusal(problem):
            return tile
        group //= 2
    if rows <= sms and most >= WHOLE_SM.threads and not WHOLE_SM.refusal(problem):
        return WHOLE_SM
    tile = Tile(min(most, _threads(problem)))
    is_packed = problem.scores.dtype.itemsize == 2 and problem.scores.column_stride == 1
    if is_packed and tile.threads == 256 and rows > 4 * sms:
        return replace(tile, registers=48, spare=2048)  # bound by instructions: a fifth block helps
    return tile


def _threads(problem: Problem) -> int:
    """Small blocks overlap one row's selection with more rows' reading, if enough of them fit."""
    to_fill_sms = MAX_THREADS * gpu(problem).sm_count // problem.rows
    least = 128 if problem.winners <= 256 and problem.width <= 2**18 else 256
    return previous_power_of_two(max(min(to_fill_sms, 512), problem.winners // 8, least))


def plan(problem: Problem, tile: Tile | None = None) -> ChainPlan:
    tile = tile or choose_tile(problem)
    stride = problem.scores.column_stride
    return single_launch(
        problem,
        "stream",
        {
            "STRIDE": stride if stride in (1, tile.group) else 0,
            "THREADS": tile.threads,
            "SAMPLES": tile.samples,
            "GROUP": tile.group,
            "CLUSTER": tile.cluster,
            "REGISTERS": tile.registers,
            "ONE_WAVE": tile.one_wave,
        },
        blocks=ceil_div(problem.rows, tile.group) * tile.cluster,
        threads=tile.threads * tile.group,
        capacity=tile.capacity(problem),
        shared_bytes=tile.shared_bytes(problem),
        cluster=tile.cluster,
    )
