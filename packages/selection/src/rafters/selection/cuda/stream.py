"""Launches stream.cu with a block for each row, or for each group of interleaved rows."""

from dataclasses import dataclass, replace

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, previous_power_of_two, round_up
from rafters.core.plan import ChainPlan
from rafters.selection.cuda.plan import gpu, single_launch, width_refusal
from rafters.selection.problem import Problem

MAX_THREADS = 1024
_STATIC_SHARED_BYTES = 256  # merge.cuh's
_MAX_GROUP = 8


@dataclass(frozen=True)
class Tile:
    """The settings of stream.cu's headers."""

    threads: int
    samples: int
    items: int = 32
    group: int = 1
    cluster: int = 1
    registers: int = 64
    early: bool = False
    spare: int = 2048
    """The room for candidates beyond k, unless k itself is more."""
    ahead: int = 0
    hint: int = 0
    xz: int = 30
    xc: int = 16
    xsparse: int = 16
    ticks: bool = False

    def capacity(self, problem: Problem) -> int:
        """Holds a sample, k and a warp's tile, or k twice for sorting; or else the whole row."""
        k, sample = problem.winners, 2 * self.samples * self.threads
        wanted = max(sample, k + max(self.spare, WARP // self.group * self.items))
        return round_up(max(min(wanted, problem.width), 2 * k), 2)

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `Team` in team.cuh, and its entries."""
        team = 16 * self.threads + 8 * min(self.threads, 128) + 12 * WARP + 48
        return self.group * (team + 8 * self.capacity(problem))

    def fits(self, problem: Problem) -> bool:
        room = gpu(problem).shared_bytes_per_block - _STATIC_SHARED_BYTES
        return self.shared_bytes(problem) <= room


def tile_refusal(problem: Problem, tile: Tile) -> str | None:
    if not tile.fits(problem):
        return f"the candidates for k={problem.k} do not fit in this GPU's shared memory"
    return width_refusal(problem)


def refusal(problem: Problem) -> str | None:
    return tile_refusal(problem, choose_tile(problem))


def choose_tile(problem: Problem) -> Tile:
    threads = clamp(previous_power_of_two(problem.width // 32), 64, 256)
    tile = Tile(threads, samples=4)
    group = _interleaved_rows(problem)
    while group > 1:
        grouped = replace(tile, group=group, threads=min(threads, MAX_THREADS // group))
        if grouped.fits(problem):
            return grouped
        group //= 2
    return tile


def _interleaved_rows(problem: Problem) -> int:
    """How many neighbouring rows to read together, because they share sectors."""
    scores = problem.scores
    if scores.column_stride == 1 or scores.batch_strides[0] != 1:
        return 1
    return previous_power_of_two(min(problem.batch_sizes[0], _MAX_GROUP))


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
            "ITEMS": tile.items,
            "GROUP": tile.group,
            "CLUSTER": tile.cluster,
            "REGISTERS": tile.registers,
            "EARLY": tile.early,
            "AHEAD": tile.ahead,
            "HINT": tile.hint,
            "XZ": tile.xz,
            "XC": tile.xc,
            "XSPARSE": tile.xsparse,
            "TICKS": tile.ticks,
        },
        blocks=ceil_div(problem.rows, tile.group) * tile.cluster,
        threads=tile.threads * tile.group,
        capacity=tile.capacity(problem),
        shared_bytes=tile.shared_bytes(problem),
        cluster=tile.cluster,
    )
