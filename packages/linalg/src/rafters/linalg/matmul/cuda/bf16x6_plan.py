"""How bf16x6.cu cuts up a product: the way with the least estimated time, in microseconds."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import Gpu
from rafters.core.integers import bucket, ceil_div, round_up
from rafters.core.symbolic import lift, unpacked
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda.split_k import SPLIT_BYTES, reduction_microseconds
from rafters.linalg.matmul.problem import Matrices, Problem

TILE_M, TILE_K = 128, 32
WIDTHS = range(32, 129, 16)
_FREE_SCRATCH_BYTES = 32 << 20  # beyond this, splits take no more than the operands


class Schedule(NamedTuple):
    swaps: bool  # whether it computes the transposed product
    tile_n: int
    splits: int  # of K, at most
    microseconds: float = 0


class _Shape(NamedTuple):
    sides: tuple[int, ...]  # M and N
    k: int
    counts: tuple[int, ...]  # of matrices in A, B and the result
    promote_k: int
    are_packed: tuple[bool, ...]  # A, B and the result
    may_split: bool


def is_mn_major(x: Matrices) -> bool:
    row, column = x.steps[-2:]
    return row == 1 or 0 < row < column


def is_packed(x: Matrices) -> bool:
    """Whether an operand can be copied 16 bytes at a time."""
    return (x.transposed() if is_mn_major(x) else x).is_packed


def schedule_for(problem: Problem, *, may_split: bool = True) -> Schedule:
    m, n, k = (bucket(round_up(size, 16), 6) for size in (problem.m, problem.n, problem.k))
    are_packed = is_packed(problem.a), is_packed(problem.b), problem.out.is_packed
    promote_k = summation.of_bf16x6(problem).promote_k
    counts = tuple(x.count for x in problem.matrices.values())
    shape = _Shape((m, n), k, counts, promote_k, are_packed, may_split)
    return unpacked(lift(_fastest, shape, gpu(problem)))


@functools.lru_cache(maxsize=4096)
def _fastest(shape: _Shape, gpu: Gpu) -> Schedule:
    return min(_schedules(shape, gpu), key=lambda schedule: schedule.microseconds)


def _schedules(shape: _Shape, gpu: Gpu) -> Iterator[Schedule]:
    tuned, (m, n), sms = tuning(gpu, "matmul"), shape.sides, gpu.sm_count
    of_a, of_b, matrices = shape.counts
    results, operands = matrices * m * n, (of_a * m + of_b * n) * shape.k
    most = max(4 * operands, _FREE_SCRATCH_BYTES) // (SPLIT_BYTES * results) * shape.may_split
    memory = tuned.bf16x6_per_mb * 4e-6 * (results + operands)
    stage, *per_column, unpacked_stage = tuned.bf16x6_stage
    for swaps in (False, True):
        rows, columns = shape.sides[swaps], shape.sides[not swaps]
        slow_a, slow_b = (not shape.are_packed[i] for i in (swaps, not swaps))
        fewest = ceil_div(columns, WIDTHS[-1])
        counts = (fewest, fewest + 1, ceil_div(4 * fewest, 3), 2 * fewest)
        for width in {max(round_up(ceil_div(columns, count), 16), WIDTHS[0]) for count in counts}:
            tiles = matrices * ceil_div(rows, TILE_M) * ceil_div(columns, width)
            step = stage + width * per_column[shape.promote_k // TILE_K]
            step += unpacked_stage * (slow_a + slow_b * width / TILE_M)
            wanted = {sms // tiles, 2 * sms // tiles, 3 * sms // tiles, 1, 2, 3, 4}
            for splits in (count for count in wanted if count == 1 or 0 < count <= most):
                is_ragged = splits == 1 and not shape.are_packed[2]
                epilogue = width * tuned.bf16x6_epilogue[is_ragged * (1 + swaps)]
                each = ceil_div(shape.k, splits * TILE_K) * step + epilogue
                time = ((ceil_div(tiles * splits, sms) * each) ** 4 + memory**4) ** 0.25
                if splits > 1:
                    time += reduction_microseconds(gpu, splits, 4e-6 * results)
                yield Schedule(swaps, width, splits, tuned.bf16x6_start + time)
