"""Launches columns.cu."""

from dataclasses import dataclass
from typing import Any

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.tuning import tuning
from rafters.softmax.cuda.launch import Slice, launch, max_packs
from rafters.softmax.problem import Problem

_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Block:
    rows: int  # per thread
    columns: int  # per thread
    spacing: int  # threads side by side, on different rows
    splits: int  # threads that share a row

    def count(self, problem: Problem) -> int:
        return ceil_div(problem.rows, self.rows * self.spacing)


def is_preferred(problem: Problem) -> bool:
    """For an inner axis, unless a few blocks would stream long rows while the GPU idles."""
    if problem.output.column_stride == 1:
        return False
    block = choose_block(problem)
    enough: int = tuning(problem.gpu, "softmax").columns_min_blocks
    return problem.width <= 2 * block.splits * block.columns or block.count(problem) >= enough


def has_wide_accesses(problem: Problem) -> bool:
    """Whether neighbouring lanes access neighbouring words, or rows so short that L1 makes up."""
    size, tuned = problem.dtypes[0].itemsize, tuning(problem.gpu, "softmax")
    run = problem.output.batch_sizes[0] * size  # the bytes of the rows that lie side by side
    if problem.width <= tuned.columns_any_layout_width:
        if run < _SECTOR_BYTES and problem.width >= tuned.columns_part_sector_width:
            return False
        return size == 4 or problem.width * _rows_of_a_thread(problem) > 4
    is_side_by_side = all(x.batch_strides[0] <= 1 for x in problem.tensors)
    return is_side_by_side and _rows_of_a_thread(problem) * size >= 4 and 2 * run >= _SECTOR_BYTES


def _rows_of_a_thread(problem: Problem) -> int:
    return next(n for n in (4, 2, 1) if n == 1 or _rows_come_in_packs(problem, n))


def choose_block(problem: Problem) -> Block:
    rows = _rows_of_a_thread(problem)
    columns = min(next_power_of_two(problem.width), max_packs(problem, rows))
    neighbours = min(next_power_of_two(problem.output.batch_sizes[0] // rows), WARP // rows)
    # Where rows are few, narrow the blocks to spread them, but not below a sector.
    narrowest = max(_SECTOR_BYTES // (rows * problem.dtypes[0].itemsize), 1)
    while neighbours > narrowest and 2 * problem.rows <= rows * neighbours * gpu(problem).sm_count:
        neighbours //= 2
    wanted = next_power_of_two(ceil_div(problem.width, columns))
    splits = clamp(wanted, 1, MAX_THREADS // neighbours)
    if splits * columns < problem.width:
        columns //= 2
    min_threads = tuning(problem.gpu, "softmax").columns_min_threads
    return Block(rows, columns, max(neighbours, min_threads // splits), splits)


def launches(problem: Problem) -> list[CudaLaunch]:
    block = choose_block(problem)
    threads, chunk = block.splits * block.spacing, block.splits * block.columns
    held = Slice(1, block.columns, lanes=1)
    settings: dict[str, Setting] = {"ROWS": block.rows, "RESIDENT": chunk >= problem.width}
    grid: dict[str, Any] = {"blocks": block.count(problem), "threads": threads}
    grid["shared_bytes"] = 8 * block.rows * threads
    return [launch(problem, "columns", held, settings, splits=block.splits, chunk=chunk, **grid)]


def _rows_come_in_packs(problem: Problem, pack: int) -> bool:
    """Whether each column of `pack` neighbouring rows is contiguous and aligned, in all tensors."""

    def is_packed(x: TensorSpec) -> bool:
        innermost, *outer = x.batch_strides
        offsets = (x.column_stride, *outer, x.misalignment // x.dtype.itemsize)
        return innermost == 1 and all(offset % pack == 0 for offset in offsets)

    return problem.output.batch_sizes[0] % pack == 0 and all(map(is_packed, problem.tensors))
