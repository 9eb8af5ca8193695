"""Launches fp16x3.cu, with the kernels that split its smaller operand and repair its result."""

from dataclasses import replace

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import round_up
from rafters.core.launch import CudaLaunch
from rafters.core.symbolic import lift, specialized
from rafters.core.tensor_map import SWIZZLE_BYTES
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda import bf16x6, row_store, row_tiles, schedules, split, split_k
from rafters.linalg.matmul.cuda.launch import is_mn_major, launch
from rafters.linalg.matmul.cuda.schedules import TILE_M, Schedule
from rafters.linalg.matmul.cuda.scratch import Scratch
from rafters.linalg.matmul.cuda.tma import TmaView
from rafters.linalg.matmul.problem import Matrices, Problem

_THREADS, _CONSUMER_WARPS = 384, 8
_MOST_STAGES = 8
_SWIZZLE_ALIGNMENT = 1024


def launches(problem: Problem) -> list[CudaLaunch]:
    schedule = schedules.of_fp16x3(problem)
    seen = split_k.in_splits(problem, schedule.splits)
    ahead = replace(seen, b=_sample(seen.b)) if schedule.swaps else replace(seen, a=_sample(seen.a))
    scratch, rest = bf16x6.follow_up(problem, seen, split.part_bytes(ahead))
    first = split.split(ahead, scratch, summation.is_long(problem, summation.of_fp16x3(problem)))
    return [first, _product(problem, seen, schedule, scratch), *rest]


def _sample(x: Matrices) -> Matrices:
    """The first rows, whose statistics show whether the operand is heavy-tailed."""
    return replace(x, shape=(*[1] * len(x.batch_sizes), lift(min, x.rows, WARP), x.columns))


def _product(whole: Problem, seen: Problem, schedule: Schedule, scratch: Scratch) -> CudaLaunch:
    """`seen` is the `whole` problem, or its splits."""
    layout, tile_n = scratch.layout(seen), specialized(schedule.tile_n)
    summed, fewest = summation.of_fp16x3(whole), row_tiles.blocks(seen, schedule)
    whole, seen = (row_tiles.oriented(x, schedule) for x in (whole, seen))
    a, b = TmaView(whole.a, is_mn_major(whole.a)), TmaView(split.parts_of(seen.b), False)
    by_tma = a.is_possible
    settings = row_store.settings(seen) | row_tiles.copy_settings("A", whole.a)
    settings |= _pipeline(seen, tile_n) | {"A_BY_TMA": by_tma, "EVEN_ROWS_FIRST": by_tma}
    settings |= {"TILE_N": tile_n, "SEGMENT_K": summed.segment}
    # It learns A's statistics too late to adapt its promotion, so it repairs instead.
    settings["SHORT_SUM"] = summed.adapts
    settings["LONG_SUM"] = summation.is_long(whole, summed)
    b_map = b.map(1, tile_n, 0 if schedule.swaps else scratch.b_parts)
    in_coordinates = replace(
        seen, a=_in_splits(a, seen.a) if by_tma else seen.a, b=b.in_coordinates
    )
    fields = row_tiles.arguments(in_coordinates, schedule, layout)
    return launch(
        seen,
        "fp16x3",
        settings,
        replace(seen, b=b.matrices).pointers | {"scratch": scratch.tensor},
        fields,
        blocks=lift(_blocks, fewest, fields["tile_columns"], gpu(seen).sm_count),
        threads=_THREADS,
        shared_bytes=settings["SHARED_BYTES"],
        maps=(a.map(0, TILE_M) if by_tma else b_map, b_map),
    )


def _in_splits(whole: TmaView, seen: Matrices) -> Matrices:
    """In the map's coordinates, in which all splits of K are one matrix."""
    *batch, row, column = whole.in_coordinates.strides
    of_splits = [0] * (len(seen.shape) - len(whole.matrices.shape))
    return replace(seen, strides=(*batch, *of_splits, row, column))


def _blocks(fewest: int, columns: int, sms: int) -> int:
    """Some more than the `fewest`, if that makes whole rows of tiles."""
    return fewest if round_up(fewest, columns) > sms else round_up(fewest, columns)


def _pipeline(problem: Problem, tile_n: int) -> dict[str, Setting]:
    """The stages that `SharedStorage` has room for."""
    column_scales = _CONSUMER_WARPS * (8 * round_up(tile_n, WARP) + 16 + 4 * WARP)
    fixed = row_store.buffer_bytes(TILE_M, tile_n) + column_scales + row_tiles.BARRIER_BYTES
    fixed, stage = round_up(fixed, _SWIZZLE_ALIGNMENT), (TILE_M + tile_n) * SWIZZLE_BYTES
    stages = min((gpu(problem).shared_bytes_per_block - fixed) // stage, _MOST_STAGES)
    return {"STAGES": stages, "SHARED_BYTES": fixed + stages * stage}
