"""Launches columns.cu."""

from dataclasses import dataclass

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.layout import View
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, gpu, launch
from rafters.softmax.problem import Problem

_MIN_THREADS = 128
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Block:
    rows: int
    """Per thread."""
    columns: int
    """Per thread."""
    spacing: int
    """Threads side by side, on different rows."""
    parts: int
    """Threads that share a row."""

    def count(self, problem: Problem) -> int:
        return ceil_div(problem.rows.count, self.rows * self.spacing)


def is_fastest(problem: Problem) -> bool:
    """For an inner axis, unless a few blocks would stream long rows while the GPU idles."""
    if problem.output.column_stride == 1:
        return False
    block = choose_block(problem)
    return problem.width <= 2 * block.parts * block.columns or block.count(problem) >= 16


def choose_block(problem: Problem) -> Block:
    rows = next(n for n in (4, 2, 1) if n == 1 or _rows_come_in_packs(problem, n))
    columns = min(next_power_of_two(problem.width), full_packs(problem, rows))
    neighbours = min(next_power_of_two(problem.rows.batch_sizes[0] // rows), WARP // rows)
    # Where rows are few, narrow the blocks to spread them, but not below a sector.
    narrowest = max(_SECTOR_BYTES // (rows * problem.inputs[0].dtype.itemsize), 1)
    while (
        neighbours > narrowest
        and 2 * problem.rows.count <= rows * neighbours * gpu(problem).sm_count
    ):
        neighbours //= 2
    parts = clamp(next_power_of_two(ceil_div(problem.width, columns)), 1, MAX_THREADS // neighbours)
    if parts * columns < problem.width:
        columns //= 2
    return Block(rows, columns, max(neighbours, _MIN_THREADS // parts), parts)


def plan(problem: Problem) -> KernelPlan:
    block = choose_block(problem)
    threads, chunk = block.parts * block.spacing, block.parts * block.columns
    kernel = launch(
        problem,
        "columns",
        Tile(1, block.columns, lanes=1),
        blocks=block.count(problem),
        threads=threads,
        shared_bytes=8 * block.rows * threads,
        parts=block.parts,
        chunk=chunk,
        ROWS=block.rows,
        RESIDENT=chunk >= problem.width,
    )
    return KernelPlan([kernel], problem.result)


def _rows_come_in_packs(problem: Problem, pack: int) -> bool:
    """Whether each column of `pack` neighbouring rows is contiguous and aligned, in all tensors."""

    def is_packed(view: View) -> bool:
        innermost, *outer = view.batch_strides
        offsets = (view.column_stride, *outer, view.misalignment // view.dtype.itemsize)
        return innermost == 1 and all(offset % pack == 0 for offset in offsets)

    return problem.rows.batch_sizes[0] % pack == 0 and all(map(is_packed, problem.rows.views))
