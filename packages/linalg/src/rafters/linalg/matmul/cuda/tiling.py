"""The tiles of wgmma.cu, and the choice among them."""

from math import floor, inf
from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import Gpu
from rafters.core.integers import ceil_div
from rafters.core.symbolic import fastest, lift, specialized, unpacked
from rafters.core.tensor_map import SWIZZLE_BYTES
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda import split_k
from rafters.linalg.matmul.problem import Problem

WARP_ROWS = 16
_LEAST_CHUNK = 1536  # of a split K. Shorter sums are promoted twice as often.
_MOST_STAGES = 8
_BARRIER_BYTES = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    cluster: int
    stages: int
    store_stages: int  # the boxes of shared memory through which each warp writes its result

    @property
    def shared_bytes(self) -> int:
        box_rows = self.stages * (self.rows + self.columns) + self.store_stages * self.rows
        return box_rows * SWIZZLE_BYTES + _BARRIER_BYTES


def tile_for(problem: Problem) -> Tile:
    return specialized(fastest(tiles_for(problem), times(problem)))


def splits_for(problem: Problem) -> int:
    splits, time = _best_splits(problem)
    return splits if time < lift(min, times(problem)) else 1


def least_time(problem: Problem) -> float:
    time: float = lift(min, *times(problem), _best_splits(problem)[1])
    return time


def _best_splits(problem: Problem) -> tuple[int, float]:
    """Of a float32 product's K, in the largest tiles, and their time. The partial sums take no more
    memory than the operands."""
    if not problem.is_float32 or problem.k < 2 * _LEAST_CHUNK:
        return 1, inf
    results, operands = problem.out.megabytes, problem.a.megabytes + problem.b.megabytes
    most = lift(
        min, problem.k // _LEAST_CHUNK, floor(4 * operands / (split_k.SPLIT_BYTES * results))
    )
    tiles = problem.tiles(128, 128)
    return unpacked(lift(_search_splits, most, tiles, problem.k, results, gpu(problem)))


def _search_splits(most: int, tiles: int, k: int, megabytes: float, gpu: Gpu) -> tuple[int, float]:
    tuned, sms = tuning(gpu, "matmul"), gpu.sm_count

    def time(splits: int) -> float:
        each: float = ceil_div(k, 32 * splits) * tuned.split_stage[0][2] + tuned.split_epilogue
        reduction = split_k.reduction_microseconds(gpu, splits, megabytes)
        return ceil_div(tiles * splits, sms) * each + reduction

    counts = {min(most, count) for count in (2, 3, 4, sms // tiles, 2 * sms // tiles)}
    options = [(splits, time(splits)) for splits in counts if splits > 1]
    return min(options, key=lambda option: option[1], default=(1, inf))


def times(problem: Problem) -> tuple[float, ...]:
    return tuple(microseconds(problem, tile) for tile in tiles_for(problem))


def tiles_for(problem: Problem) -> list[Tile]:
    """A second accumulator leaves no registers for the widest."""
    widest = 128 if summation.fastest(problem).segment else 256
    return [_tile(problem, m, n) for m, n in _stage_times(problem) if n <= widest]


def _stage_times(problem: Problem) -> dict[tuple[int, int], float]:
    tuned = tuning(problem.gpu, "matmul")
    rows = tuned.split_stage if problem.is_float32 else tuned.plain_stage
    return {(m, n): time for m, n, time in rows}


def waves(problem: Problem, tile: Tile) -> int:
    tasks = problem.tiles(tile.rows * tile.cluster, tile.columns)
    return ceil_div(tasks, gpu(problem).sm_count // tile.cluster)


def microseconds(problem: Problem, tile: Tile) -> float:
    """An estimate, like those of costs.py: the longer of the products and the reads from L2."""
    summed, size = summation.fastest(problem), problem.dtype.itemsize
    stages = ceil_div(problem.k * size, SWIZZLE_BYTES)
    tuned, stage = tuning(problem.gpu, "matmul"), _stage_times(problem)[tile.rows, tile.columns]
    if problem.is_float32 and summed.promote_k == 16:
        stage *= tuned.promote_16
    elif not summed.compensated:
        stage *= tuned.no_kahan
    epilogue = tuned.split_epilogue if problem.is_float32 else tuned.plain_epilogue
    epilogue *= tile.rows * tile.columns * problem.out.dtype.itemsize / 2**16
    box_rows = problem.tiles(tile.rows, tile.columns) * (tile.rows + tile.columns // tile.cluster)
    products = waves(problem, tile) * (stages * stage + epilogue)
    reads = box_rows * stages * SWIZZLE_BYTES / tuned.l2_bytes_per_us
    time: float = lift(max, products, reads) + tuned.cluster_launch * (tile.cluster - 1)
    return time


def _pair_size(down: int) -> int:
    return 2 if down % 2 == 0 or down > 16 else 1


def _tile(problem: Problem, rows: int, columns: int) -> Tile:
    """Large tiles pair up and share B, unless that leaves many blocks without rows."""
    down = ceil_div(problem.m, rows)
    cluster = lift(_pair_size, down) if min(rows, columns) >= 128 else 1
    boxes = columns * problem.out.dtype.itemsize // SWIZZLE_BYTES
    store_stages = boxes if problem.is_float32 else min(boxes, 2)
    box_rows = (gpu(problem).shared_bytes_per_block - _BARRIER_BYTES) // SWIZZLE_BYTES
    stages = min((box_rows - store_stages * rows) // (rows + columns), _MOST_STAGES)
    return Tile(rows, columns, cluster, stages, store_stages)
