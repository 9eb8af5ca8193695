"""Launches grid.cu."""

from dataclasses import dataclass, replace

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import Tile, dense_views, full_packs, gpu, launch, row_pack
from rafters.softmax.problem import Problem

_PATIENCE = 512  # polls of about a microsecond
_MAX_PARTS = 320
_STATIC_SHARED_BYTES = 8 * (WARP + _MAX_PARTS)
_WORK, _CLEAR = 0, 1


@dataclass(frozen=True)
class Slice:
    """What a block holds; grid.cu explains the terms."""

    tile: Tile
    threads: int
    held: int
    staged: int

    def parts(self, problem: Problem) -> int:
        return ceil_div(self.tile.threads(problem.width), self.threads * (self.held + self.staged))

    def shared_bytes(self, problem: Problem) -> int:
        column_bytes = sum(view.dtype.itemsize for view in problem.inputs)
        return self.threads * self.staged * self.tile.packs * self.tile.pack * column_bytes

    def blocks_per_sm(self, problem: Problem) -> int:
        shared_bytes = _STATIC_SHARED_BYTES + self.shared_bytes(problem)
        return gpu(problem).blocks_per_sm(self.threads, self.tile.registers, shared_bytes)

    def rows_at_once(self, problem: Problem) -> int:
        blocks = min(self.blocks_per_sm(problem) * gpu(problem).sm_count, _MAX_PARTS)
        return blocks // self.parts(problem)


def refusal(problem: Problem) -> str | None:
    if choose_slice(problem).rows_at_once(problem) == 0:
        return f"the GPU's registers and shared memory cannot hold a row of {problem.width}"
    return None


def is_fastest(problem: Problem) -> bool:
    """While one row waits, another must be there to keep memory busy."""
    return choose_slice(problem).rows_at_once(problem) >= min(problem.rows.count, 2)


def choose_slice(problem: Problem) -> Slice:
    """The smallest at which all rows are resident at once. Failing that, the largest."""
    pack = row_pack(problem)
    tile = Tile(pack, full_packs(problem, pack) // 2)
    if pack * problem.inputs[0].dtype.itemsize >= 4 and all(dense_views(problem, pack)):
        slices = [Slice(tile, 256, 1, 1), *(Slice(tile, 512, 1, n) for n in (1, 2, 3))]
    else:  # cp.async cannot move these
        slices = [Slice(tile, 256, 2, 0), Slice(tile, 512, 2, 0)]
    slices = [s for s in slices if s.blocks_per_sm(problem) >= 2]
    return next((s for s in slices if s.rows_at_once(problem) >= problem.rows.count), slices[-1])


def plan(problem: Problem, patience: int = _PATIENCE) -> KernelPlan:
    chosen = choose_slice(problem)
    parts = chosen.parts(problem)
    blocks = problem.rows.count * parts

    def phase(phases: int) -> CudaLaunch:
        return launch(
            problem,
            "grid",
            chosen.tile,
            blocks=blocks,
            threads=chosen.threads,
            shared_bytes=chosen.shared_bytes(problem),
            parts=parts,
            phases=phases,
            patience=patience,
            HELD=chosen.held,
            STAGED=chosen.staged,
            MAX_PARTS=_MAX_PARTS,
        )

    clear = replace(phase(_CLEAR), blocks=ceil_div(blocks, chosen.threads))
    return KernelPlan([clear, phase(_WORK)], problem.result, scratch_words=blocks)
