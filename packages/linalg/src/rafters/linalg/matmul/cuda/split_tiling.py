"""How wgmma.cu cuts up a float32 product: the way with the least estimated time."""

from collections.abc import Iterator
from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import Gpu
from rafters.core.integers import ceil_div, clamp, round_up
from rafters.core.symbolic import lift, specialized, unpacked
from rafters.core.tensor_map import SWIZZLE_BYTES
from rafters.core.tuning import cached_search, tuning
from rafters.linalg.matmul.cuda import row_store, tiling
from rafters.linalg.matmul.cuda.search import Shape, microseconds
from rafters.linalg.matmul.cuda.split_k import LEAST_CHUNK, SPLIT_BYTES
from rafters.linalg.matmul.cuda.tma import writable
from rafters.linalg.matmul.problem import Problem

TILES = ((128, 128), (128, 112), (128, 96), (128, 80), (128, 64), (64, 128), (64, 96), (64, 64))
_TILE_K, _BOX_COLUMNS = 32, SWIZZLE_BYTES // 4
_SCALE_BYTES = 2048  # of the `TileScales`, beyond what the barriers leave


class Schedule(NamedTuple):
    rows: int
    columns: int
    cluster: int
    splits: int  # of K, at most
    microseconds: float = 0


def schedule_for(problem: Problem) -> Schedule:
    return unpacked(lift(_fastest, Shape.of(problem), gpu(problem)))


def tile_of(problem: Problem, schedule: Schedule) -> tiling.Tile:
    """TMA stores the result if it can, and then has a box for each 32 columns."""
    rows, columns, cluster = specialized(schedule[:3])
    boxes = columns // _BOX_COLUMNS if columns % _BOX_COLUMNS == 0 and writable(problem.out) else 0
    buffers = boxes * rows * SWIZZLE_BYTES or row_store.buffer_bytes(rows, columns)
    return tiling.filled(problem, rows, columns, cluster, boxes, buffers + _SCALE_BYTES)


@cached_search
def _fastest(shape: Shape, gpu: Gpu) -> Schedule:
    return min(_schedules(shape, gpu), key=lambda schedule: schedule.microseconds)


def _schedules(shape: Shape, gpu: Gpu) -> Iterator[Schedule]:
    """The partial sums of a split K take no more memory than the operands."""
    tuned, (m, n), k, sms = tuning(gpu, "matmul"), shape.sides, shape.k, gpu.sm_count
    costs, matrices, (of_a, of_b) = tuned.float16_parts, shape.counts[2], shape.operands
    most = max(min(4 * (of_a + of_b) // (SPLIT_BYTES * shape.results), k // LEAST_CHUNK), 1)
    per_mb = [tuned.split_per_mb[not is_packed] for is_packed in shape.are_packed]
    start = costs["start"] + 4e-6 * (per_mb[0] * of_a + per_mb[1] * of_b)
    for rows, columns in TILES:
        down = ceil_div(m, rows)
        cluster = tiling.pair_size(down) if rows == 128 and columns >= 96 else 1
        tiles = matrices * round_up(down, cluster) * ceil_div(n, columns)
        fixed, per_column = costs["stage"][rows // 128]
        wanted = (1, 2, 3, 4, sms // tiles, 2 * sms // tiles)
        for splits in {clamp(count, 1, most) for count in wanted}:
            per_stored = costs["epilogue"][not shape.are_packed[2] and splits == 1]
            epilogue = costs["tile"] + per_stored * columns * rows / 128
            each = ceil_div(k, splits * _TILE_K) * (fixed + columns * per_column) + epilogue
            time = microseconds(shape, gpu, tiles, splits, each, costs["per_mb"])
            yield Schedule(rows, columns, cluster, splits, start + time)
