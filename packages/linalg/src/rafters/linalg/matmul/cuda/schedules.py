"""How bf16x6.cu and fp16x3.cu cut up a product: the way with the least estimated time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import Gpu
from rafters.core.integers import bucket, ceil_div, round_up
from rafters.core.symbolic import lift, unpacked
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda.launch import are_packed
from rafters.linalg.matmul.cuda.split_k import LEAST_CHUNK, SPLIT_BYTES, reduction_microseconds
from rafters.linalg.matmul.problem import Problem

TILE_M, TILE_K = 128, 32
WIDTHS = range(32, 129, 16)
_FREE_SCRATCH_BYTES = 32 << 20  # beyond this, splits take no more than the operands


class Schedule(NamedTuple):
    swaps: bool  # whether it computes the transposed product
    tile_n: int
    splits: int  # of K, at most
    microseconds: float = 0


class _Shape(NamedTuple):
    kernel: str
    sides: tuple[int, ...]  # M and N
    k: int
    counts: tuple[int, ...]  # of matrices in A, B and the result
    promote_k: int
    are_packed: tuple[bool, ...]  # A, B and the result
    may_split: bool


def of_bf16x6(problem: Problem, *, may_split: bool = True) -> Schedule:
    return _schedule(problem, "bf16x6", summation.of_bf16x6(problem).promote_k, may_split)


def of_fp16x3(problem: Problem) -> Schedule:
    return _schedule(problem, "fp16x3", summation.of_fp16x3(problem).promote_k, True)


def _schedule(problem: Problem, kernel: str, promote_k: int, may_split: bool) -> Schedule:
    m, n, k = (bucket(round_up(size, 16), 6) for size in (problem.m, problem.n, problem.k))
    counts = tuple(x.count for x in problem.matrices.values())
    shape = _Shape(kernel, (m, n), k, counts, promote_k, are_packed(problem), may_split)
    return unpacked(lift(_fastest, shape, gpu(problem)))


@functools.lru_cache(maxsize=4096)
def _fastest(shape: _Shape, gpu: Gpu) -> Schedule:
    return min(_schedules(shape, gpu), key=lambda schedule: schedule.microseconds)


def _schedules(shape: _Shape, gpu: Gpu) -> Iterator[Schedule]:
    tuned, (m, n), sms = tuning(gpu, "matmul"), shape.sides, gpu.sm_count
    costs, matrices = getattr(tuned, shape.kernel), shape.counts[2]
    results = matrices * m * n
    operands = [shape.counts[i] * shape.sides[i] * shape.k for i in range(2)]
    memory = costs["per_mb"] * 4e-6 * (results + sum(operands))
    stage, *per_column = costs["stage"]
    for swaps in (False, True):
        rows, columns = shape.sides[swaps], shape.sides[not swaps]
        slow_a, slow_b = (not shape.are_packed[i] for i in (swaps, not swaps))
        ahead = operands[not swaps] * (shape.kernel == "fp16x3")  # elements that split.cu takes
        start = costs["start"] + tuned.split_per_mb[slow_b] * 4e-6 * ahead
        room = max(4 * (sum(operands) - ahead), _FREE_SCRATCH_BYTES)
        most = room // (SPLIT_BYTES * results) * shape.may_split
        most = min(most, shape.k // LEAST_CHUNK) if ahead else most
        fewest = ceil_div(columns, WIDTHS[-1])
        counts = (fewest, fewest + 1, ceil_div(4 * fewest, 3), 2 * fewest)
        for width in {max(round_up(ceil_div(columns, count), 16), WIDTHS[0]) for count in counts}:
            tiles = matrices * ceil_div(rows, TILE_M) * ceil_div(columns, width)
            step = stage + width * per_column[shape.promote_k < TILE_K]
            step += costs["unpacked"] * (slow_a + slow_b * (not ahead) * width / TILE_M)
            wanted = {1, 2, 3, 4, *(min(most, waves * sms // tiles) for waves in (1, 2, 3))}
            for splits in (count for count in wanted if count == 1 or 0 < count <= most):
                is_ragged = splits == 1 and not shape.are_packed[2]
                epilogue = costs["tile"] + width * costs["epilogue"][is_ragged * (1 + swaps)]
                each = ceil_div(shape.k, splits * TILE_K) * step + epilogue
                time = ((ceil_div(tiles * splits, sms) * each) ** 4 + memory**4) ** 0.25
                if splits > 1:
                    time += reduction_microseconds(gpu, splits, 4e-6 * results)
                yield Schedule(swaps, width, splits, start + time)
