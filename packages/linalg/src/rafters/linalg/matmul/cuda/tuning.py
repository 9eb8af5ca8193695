"""The tiles of wgmma.cu, and the choice among them."""

from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.integers import ceil_div
from rafters.core.tensor_map import ROW_BYTES
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.problem import Problem

WARP_ROWS = 16
_MOST_STAGES = 8
_BARRIER_BYTES = 1024

# For each tile's rows and columns: the microseconds of one stage.
_PLAIN = {(128, 256): 0.57, (128, 128): 0.3, (64, 128): 0.17, (64, 64): 0.13}
_SPLIT = {(128, 128): 0.54, (64, 128): 0.34, (64, 64): 0.22}


class Tile(NamedTuple):
    rows: int
    columns: int
    cluster: int
    stages: int
    slots: int
    """The boxes of shared memory through which each warp writes its result."""

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (self.rows + self.columns) + self.slots * self.rows
        return lines * ROW_BYTES + _BARRIER_BYTES


def tile_for(problem: Problem) -> Tile:
    return min(tiles_for(problem), key=lambda tile: microseconds(problem, tile))


def tiles_for(problem: Problem) -> list[Tile]:
    """A second sum leaves no registers for the widest."""
    widest = 128 if summation.fastest(problem).segment else 256
    shapes = _SPLIT if problem.is_float32 else _PLAIN
    return [_tile(problem, rows, columns) for rows, columns in shapes if columns <= widest]


def waves(problem: Problem, tile: Tile) -> int:
    tasks = problem.tiles(tile.rows * tile.cluster, tile.columns)
    return ceil_div(tasks, gpu(problem).sm_count // tile.cluster)


def microseconds(problem: Problem, tile: Tile) -> float:
    """An estimate, like those of costs.py: the longer of the products and the reads from L2."""
    sums, size = summation.fastest(problem), problem.dtype.itemsize
    stages = ceil_div(problem.depth * size, ROW_BYTES)
    if problem.is_float32:
        pace = 1.5 if sums.carry == 16 else 1 if sums.compensated else 0.87
        stage, ending = _SPLIT[tile.rows, tile.columns] * pace, 4.2
    else:
        stage, ending = _PLAIN[tile.rows, tile.columns], 0.8
    ending *= tile.rows * tile.columns * size / 2**16
    lines = problem.tiles(tile.rows, tile.columns) * (tile.rows + tile.columns // tile.cluster)
    products = waves(problem, tile) * (stages * stage + ending)
    return max(products, lines * stages * ROW_BYTES / 9.5e6) + (0.7 if tile.cluster > 1 else 0)


def _tile(problem: Problem, rows: int, columns: int) -> Tile:
    """Large tiles pair up and share B, unless that leaves many blocks without rows."""
    down = ceil_div(problem.rows, rows)
    cluster = 2 if min(rows, columns) >= 128 and (down % 2 == 0 or down > 16) else 1
    boxes = columns * problem.dtype.itemsize // ROW_BYTES
    slots = min(boxes, 2) if summation.fastest(problem).compensated else boxes
    lines = (gpu(problem).shared_bytes_per_block - _BARRIER_BYTES) // ROW_BYTES - slots * rows
    return Tile(rows, columns, cluster, min(lines // (rows + columns), _MOST_STAGES), slots)
