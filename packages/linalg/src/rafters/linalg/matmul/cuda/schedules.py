"""How bf16x6.cu and fp16x3.cu cut up a product: the way with the least estimated time."""

from collections.abc import Iterator
from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import Gpu
from rafters.core.integers import ceil_div, round_up
from rafters.core.symbolic import lift, unpacked
from rafters.core.tuning import cached_search, tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda.search import Shape, microseconds
from rafters.linalg.matmul.cuda.split_k import LEAST_CHUNK, SPLIT_BYTES
from rafters.linalg.matmul.problem import Problem

TILE_M, TILE_K = 128, 32
WIDTHS = range(32, 129, 16)
_FREE_SCRATCH_BYTES = 32 << 20  # beyond this, splits take no more than the operands


class Schedule(NamedTuple):
    swaps: bool  # whether it computes the transposed product
    tile_n: int
    splits: int  # of K, at most
    microseconds: float = 0


def of_bf16x6(problem: Problem, *, may_split: bool = True) -> Schedule:
    options = "bf16x6", summation.of_bf16x6(problem).promote_k, may_split
    return unpacked(lift(_fastest, Shape.of(problem), gpu(problem), *options))


def of_fp16x3(problem: Problem) -> Schedule:
    options = "fp16x3", summation.of_fp16x3(problem).promote_k, True
    return unpacked(lift(_fastest, Shape.of(problem), gpu(problem), *options))


@cached_search
def _fastest(shape: Shape, gpu: Gpu, kernel: str, promote_k: int, may_split: bool) -> Schedule:
    found = _schedules(shape, gpu, kernel, promote_k, may_split)
    return min(found, key=lambda schedule: schedule.microseconds)


def _schedules(
    shape: Shape, gpu: Gpu, kernel: str, promote_k: int, may_split: bool
) -> Iterator[Schedule]:
    tuned, sms = tuning(gpu, "matmul"), gpu.sm_count
    costs, matrices, operands = getattr(tuned, kernel), shape.counts[2], shape.operands
    stage, *per_column = costs["stage"]
    for swaps in (False, True):
        rows, columns = shape.sides[swaps], shape.sides[not swaps]
        slow_a, slow_b = (not shape.are_packed[i] for i in (swaps, not swaps))
        ahead = operands[not swaps] * (kernel == "fp16x3")  # elements that split.cu takes
        start = costs["start"] + tuned.split_per_mb[slow_b] * 4e-6 * ahead
        room = max(4 * (sum(operands) - ahead), _FREE_SCRATCH_BYTES)
        most = room // (SPLIT_BYTES * shape.results) * may_split
        most = min(most, shape.k // LEAST_CHUNK) if ahead else most
        fewest = ceil_div(columns, WIDTHS[-1])
        counts = (fewest, fewest + 1, ceil_div(4 * fewest, 3), 2 * fewest)
        for width in {max(round_up(ceil_div(columns, count), 16), WIDTHS[0]) for count in counts}:
            tiles = matrices * ceil_div(rows, TILE_M) * ceil_div(columns, width)
            step = stage + width * per_column[promote_k < TILE_K]
            step += costs["unpacked"] * (slow_a + slow_b * (not ahead) * width / TILE_M)
            wanted = {1, 2, 3, 4, *(min(most, waves * sms // tiles) for waves in (1, 2, 3))}
            for splits in (count for count in wanted if count == 1 or 0 < count <= most):
                is_ragged = splits == 1 and not shape.are_packed[2]
                epilogue = costs["tile"] + width * costs["epilogue"][is_ragged * (1 + swaps)]
                each = ceil_div(shape.k, splits * TILE_K) * step + epilogue
                time = microseconds(shape, gpu, tiles, splits, each, costs["per_mb"])
                yield Schedule(swaps, width, splits, start + time)
