"""The tiles of wgmma.cu, and the choice among them for a 16-bit or a TF32 product."""

from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.integers import ceil_div
from rafters.core.symbolic import fastest, lift, specialized
from rafters.core.tensor_map import SWIZZLE_BYTES
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.problem import Problem

WARP_ROWS = 16
_MOST_STAGES = 8
_BARRIER_BYTES = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    cluster: int
    stages: int
    store_stages: int  # the boxes of shared memory through which each warp writes its result
    shared_bytes: int


def tile_for(problem: Problem) -> Tile:
    return specialized(fastest(tiles_for(problem), _times(problem)))


def least_time(problem: Problem) -> float:
    time: float = lift(min, _times(problem))
    return time


def _times(problem: Problem) -> tuple[float, ...]:
    return tuple(_microseconds(problem, tile) for tile in tiles_for(problem))


def tiles_for(problem: Problem) -> list[Tile]:
    """A second accumulator leaves no registers for the widest."""
    widest = 128 if summation.of_wgmma(problem).segment else 256
    return [_tile(problem, m, n) for m, n in _stage_times(problem) if n <= widest]


def _stage_times(problem: Problem) -> dict[tuple[int, int], float]:
    return {(m, n): time for m, n, time in tuning(problem.gpu, "matmul").plain_stage}


def waves(problem: Problem, tile: Tile) -> int:
    tasks = problem.tiles(tile.rows * tile.cluster, tile.columns)
    return ceil_div(tasks, gpu(problem).sm_count // tile.cluster)


def _microseconds(problem: Problem, tile: Tile) -> float:
    """An estimate, like those of costs.py: the longer of the products and the reads from L2."""
    stages = ceil_div(problem.k * problem.dtype.itemsize, SWIZZLE_BYTES)
    tuned, stage = tuning(problem.gpu, "matmul"), _stage_times(problem)[tile.rows, tile.columns]
    epilogue = tuned.plain_epilogue * tile.rows * tile.columns * problem.out.dtype.itemsize / 2**16
    box_rows = problem.tiles(tile.rows, tile.columns) * (tile.rows + tile.columns // tile.cluster)
    products = waves(problem, tile) * (stages * stage + epilogue)
    reads = box_rows * stages * SWIZZLE_BYTES / tuned.l2_bytes_per_us
    time: float = lift(max, products, reads) + tuned.cluster_launch * (tile.cluster - 1)
    return time


def pair_size(down: int) -> int:
    """Large tiles pair up and share B, unless that leaves many blocks without rows."""
    return 2 if down % 2 == 0 or down > 16 else 1


def _tile(problem: Problem, rows: int, columns: int) -> Tile:
    down = ceil_div(problem.m, rows)
    cluster = lift(pair_size, down) if min(rows, columns) >= 128 else 1
    store_stages = min(columns * problem.out.dtype.itemsize // SWIZZLE_BYTES, 2)
    return filled(
        problem, rows, columns, cluster, store_stages, store_stages * rows * SWIZZLE_BYTES
    )


def filled(
    problem: Problem, rows: int, columns: int, cluster: int, store_stages: int, other_bytes: int
) -> Tile:
    """With as many stages as fit."""
    fixed, stage = other_bytes + _BARRIER_BYTES, (rows + columns) * SWIZZLE_BYTES
    stages = min((gpu(problem).shared_bytes_per_block - fixed) // stage, _MOST_STAGES)
    return Tile(rows, columns, cluster, stages, store_stages, fixed + stages * stage)
