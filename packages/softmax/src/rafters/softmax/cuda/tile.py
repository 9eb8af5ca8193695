"""Launches tile.cu."""

from dataclasses import dataclass
from typing import Any

from rafters.core.arguments import u32
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.staging import NOT_STAGED, Staging, staging_of
from rafters.core.symbolic import lift
from rafters.core.tuning import tuning
from rafters.softmax.cuda import columns
from rafters.softmax.cuda.launch import launch, merge_bytes, row_pack, slice_of
from rafters.softmax.problem import Problem

_MAX_ROW_THREADS = 8
_ITEMS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # the columns that a thread holds of a row


@dataclass(frozen=True)
class Tile:
    rows: int
    row_threads: int
    items: int
    repeats: int = 1  # rows of a thread

    @property
    def threads(self) -> int:
        return round_up(self.rows // self.repeats * self.row_threads, WARP)


def refusal(problem: Problem) -> str | None:
    widest = _MAX_ROW_THREADS * _ITEMS[-1] // len(problem.inputs)
    return (
        f"it takes rows of up to {widest}, not {problem.width}" if problem.width > widest else None
    )


def is_preferred(problem: Problem) -> bool:
    """For many short rows, where the other kernels' accesses would be narrow or scattered."""
    tuned, width, size = tuning(problem.gpu, "softmax"), problem.width, problem.dtypes[0].itemsize
    if problem.rows * width < tuned.transposing_min_elements:
        return False
    if problem.output.column_stride != 1:
        return bool(width <= tuned.tile_max_width) and not columns.has_wide_accesses(problem)
    if any(x.column_stride > 1 for x in problem.tensors):
        return True
    if width * size < tuned.tile_min_row_bytes:
        return False
    # With two 16-bit inputs, the instructions that stage and merge longer rows would bound it.
    most = tuned.tile_max_16bit_backward if problem.backward and size == 2 else tuned.tile_max_width
    # Rows with gaps between them would be staged element by element.
    if width > most or any(x.batch_strides != (width,) for x in problem.tensors):
        return False
    pack = row_pack(problem)
    return pack * size < 16 and (pack * size < 8 or size == 2 or width <= 16)


def _interleaved(problem: Problem, x: TensorSpec) -> int:
    """How many rows of `x` fill each other's gaps, if they are too few for a tile's side, or 0."""
    inner = x.batch_sizes[0]
    is_few = inner <= tuning(problem.gpu, "softmax").tile_max_interleaved
    return inner if x.column_stride == inner > 1 and x.batch_strides[0] == 1 and is_few else 0


def choose_tile(problem: Problem) -> Tile:
    tuned, width = tuning(problem.gpu, "softmax"), problem.width
    most = _ITEMS[-1] // len(problem.inputs)
    # A tile takes whole groups of interleaved rows.
    unit = max(_interleaved(problem, x) for x in problem.tensors) or 1
    if width <= most:
        items = next(n for n in _ITEMS if n >= width)
        repeats = min(most // items, 8)
        return Tile(
            lift(max, tuned.tile_short_threads // unit, 1) * unit * repeats, 1, items, repeats
        )
    # Tensors whose rows lie side by side need enough of them to fill sectors.
    direct = [x for x in problem.tensors if x.column_stride != 1 and not _interleaved(problem, x)]
    side = max([tuned.tile_side_bytes // x.dtype.itemsize for x in direct], default=1)
    rows = round_up(side, unit) if problem.rows > 2 * side else problem.rows
    row_threads = ceil_div(width, most)
    items = next(n for n in _ITEMS if n * row_threads >= width)
    return Tile(rows * lift(max, tuned.tile_threads // (rows * row_threads), 1), row_threads, items)


def _staging(problem: Problem, tile: Tile, x: TensorSpec) -> Staging:
    inner = _interleaved(problem, x)
    if x.column_stride == 1 or (inner and tile.rows > inner and tile.rows % inner == 0):
        return staging_of(x, tile.rows)
    return NOT_STAGED


def launches(problem: Problem) -> list[CudaLaunch]:
    tile = choose_tile(problem)
    staging = [_staging(problem, tile, x) for x in problem.tensors]
    *inputs, output = (0 if x is NOT_STAGED else x.shared_bytes(tile.rows) for x in staging)
    merge = merge_bytes(tile.rows, tile.threads) * (tile.row_threads > 1)
    settings: dict[str, Setting] = {
        "STAGED": sum((x is not NOT_STAGED) << t for t, x in enumerate(staging)),
        "REPEATS": tile.repeats,
    }
    own = u32(tile_rows=tile.rows, row_threads=tile.row_threads, merge_packs=merge // 16)
    own += u32(staging=[x._asdict() for x in staging])
    grid: dict[str, Any] = {"blocks": ceil_div(problem.rows, tile.rows), "threads": tile.threads}
    grid["shared_bytes"] = merge + lift(max, sum(inputs), output)
    held = slice_of(problem, 1, tile.items, lanes=1)
    return [launch(problem, "tile", held, settings, own=own, **grid)]
