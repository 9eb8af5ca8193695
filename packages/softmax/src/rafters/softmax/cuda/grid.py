"""Launches grid.cu."""

from dataclasses import dataclass

from rafters.core.backend import gpu
from rafters.core.clear import clearing
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.softmax.cuda.launch import REGISTERS, Slice, launch, max_packs, row_pack, scratch_for
from rafters.softmax.problem import Problem

_MAX_POLLS = 512  # each takes about a microsecond
_MAX_SPLITS = 320
_STATIC_SHARED_BYTES = 8 * (WARP + _MAX_SPLITS)


@dataclass(frozen=True)
class Split:
    """What a block holds of a row: for each thread, some slices in registers and some more."""

    held: Slice
    threads: int
    in_registers: int
    in_smem: int

    def splits(self, problem: Problem) -> int:
        slices = self.threads * (self.in_registers + self.in_smem)
        return ceil_div(self.held.threads(problem.width), slices)

    def shared_bytes(self, problem: Problem) -> int:
        column_bytes = sum(dtype.itemsize for dtype in problem.dtypes[:-1])
        return self.threads * self.in_smem * self.held.packs * self.held.pack * column_bytes

    def blocks_per_sm(self, problem: Problem) -> int:
        shared_bytes = _STATIC_SHARED_BYTES + self.shared_bytes(problem)
        return gpu(problem).blocks_per_sm(self.threads, REGISTERS, shared_bytes)

    def rows_at_once(self, problem: Problem) -> int:
        blocks = min(self.blocks_per_sm(problem) * gpu(problem).sm_count, _MAX_SPLITS)
        return blocks // self.splits(problem)


def refusal(problem: Problem) -> str | None:
    if choose_split(problem).rows_at_once(problem) == 0:
        return f"the GPU's registers and shared memory cannot hold a row of {problem.width}"
    return None


def is_preferred(problem: Problem) -> bool:
    """While one row waits, another must be there to keep memory busy."""
    return choose_split(problem).rows_at_once(problem) >= min(problem.rows, 2)


def choose_split(problem: Problem) -> Split:
    """The smallest at which all rows are resident at once. Failing that, the largest."""
    pack = row_pack(problem)
    held = Slice(pack, max_packs(problem, pack) // 2)
    if pack * problem.dtypes[0].itemsize >= 4 and all(problem.vectorized(pack)):
        options = [Split(held, 256, 1, 1), *(Split(held, 512, 1, n) for n in (1, 2, 3))]
    else:  # cp.async cannot move these
        options = [Split(held, 256, 2, 0), Split(held, 512, 2, 0)]
    options = [s for s in options if s.blocks_per_sm(problem) >= 2]
    return next((s for s in options if s.rows_at_once(problem) >= problem.rows), options[-1])


def launches(problem: Problem, max_polls: int = _MAX_POLLS) -> list[CudaLaunch]:
    split = choose_split(problem)
    blocks = problem.rows * split.splits(problem)
    partials = scratch_for(blocks)
    main = launch(
        problem,
        "grid",
        split.held,
        {"REG_SLICES": split.in_registers, "SMEM_SLICES": split.in_smem, "MAX_SPLITS": _MAX_SPLITS},
        threads=split.threads,
        shared_bytes=split.shared_bytes(problem),
        splits=split.splits(problem),
        max_polls=max_polls,
        partials=partials,
        blocks=blocks,
    )
    return [clearing(gpu(problem), partials), main]
