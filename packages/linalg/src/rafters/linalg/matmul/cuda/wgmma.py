"""Launches wgmma.cu, with the kernels that prepare its operands and repair its result."""

from dataclasses import replace

import torch

from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.tensor_map import SWIZZLE_BYTES
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda import bf16x6, row_store, split, split_k, split_tiling, tiling
from rafters.linalg.matmul.cuda.launch import gemm, launch
from rafters.linalg.matmul.cuda.repack import repacked
from rafters.linalg.matmul.cuda.scratch import Scratch
from rafters.linalg.matmul.cuda.tma import TmaView, readable, writable
from rafters.linalg.matmul.problem import Problem

LARGEST_SIZE = 2**30 - 1024  # coordinates have 32 bits, a split doubles K, and tiles overhang
_WGMMA_K = 16


def refusal(problem: Problem) -> str | None:
    if (size := max(problem.m, problem.n, problem.k, problem.tiles(64, 64))) > LARGEST_SIZE:
        return f"it takes M, N, K and a count of tiles of up to {LARGEST_SIZE}, not {size}"
    return None


def launches(problem: Problem) -> list[CudaLaunch]:
    if problem.is_float32:
        return _in_parts(problem)
    copies, operands = [], []
    for x in (problem.a, problem.b):
        if (operand := readable(x)) is None:
            copy, repack = repacked(problem, x)
            copies.append(repack)
            operand = TmaView(copy, False)
        operands.append(operand)
    tile, scratch = tiling.tile_for(problem), Scratch.of(problem, (0, 0), 0)
    return [*copies, _launch(problem, problem, tile, scratch, *operands)]


def _in_parts(problem: Problem) -> list[CudaLaunch]:
    schedule = split_tiling.schedule_for(problem)
    seen = split_k.in_splits(problem, schedule.splits)
    tile = split_tiling.tile_of(seen, schedule)
    scratch, rest = bf16x6.follow_up(problem, seen, split.part_bytes(seen))
    is_long = summation.is_long(problem, summation.of_wgmma(problem))
    a, b = (TmaView(split.parts_of(x), False) for x in (seen.a, seen.b))
    return [split.split(seen, scratch, is_long), _launch(problem, seen, tile, scratch, a, b), *rest]


def _launch(
    whole: Problem, problem: Problem, tile: tiling.Tile, scratch: Scratch, a: TmaView, b: TmaView
) -> CudaLaunch:
    """`problem` is the `whole` one, or its splits."""
    out, summed = writable(problem.out) if tile.store_stages else None, summation.of_wgmma(whole)
    element = a.matrices.dtype
    settings: dict[str, Setting] = {
        "Element": element,
        "Result": problem.out.dtype,
        "SPLIT": problem.is_float32,
        "A_MN_MAJOR": a.mn_major,
        "B_MN_MAJOR": b.mn_major,
        "TMA_STORE": out is not None,
        **row_store.settings(problem, may_buffer=problem.is_float32 and out is None),
        "SHARED_BYTES": tile.shared_bytes,
        "CONSUMERS": tile.rows // 64,  # warpgroups
        "TILE_N": tile.columns,
        "CLUSTER": tile.cluster,
        "STAGES": tile.stages,
        "STORE_STAGES": tile.store_stages,
        "SEGMENT": summed.segment * problem.dtype.itemsize // SWIZZLE_BYTES,  # in stages
        "PROMOTE_STEPS": summed.promote_k // _WGMMA_K,
        "ADAPTS": summed.adapts,
        "SHORT_SUM": summation.is_short(whole),
        "LONG_SUM": summation.is_long(whole, summed),
    }
    a_offset, b_offset = 0, scratch.b_parts if problem.is_float32 else 0
    a_map = a.map(0, tile.rows, a_offset, element == torch.float32)
    b_map = b.map(1, tile.columns // tile.cluster, b_offset, element == torch.float32)
    cluster_m = tile.rows * tile.cluster
    cluster_tiles = problem.tiles(cluster_m, tile.columns)
    cluster_rows = ceil_div(problem.m, cluster_m)
    seen = replace(problem, a=a.in_coordinates, b=b.in_coordinates)
    fields = {
        "gemm": gemm(replace(seen, out=out.in_coordinates) if out else seen),
        "cluster_tiles": cluster_tiles,
        "cluster_rows": cluster_rows,
        "tile_columns": ceil_div(problem.n, tile.columns),
        "group_m": min(tuning(problem.gpu, "matmul").raster_rows // cluster_m, cluster_rows),
        "layout": scratch.layout(problem),
    }
    pointers = replace(problem, a=a.matrices, b=b.matrices).pointers
    return launch(
        problem,
        "wgmma",
        settings,
        pointers | {"scratch": scratch.tensor if problem.is_float32 else None},
        fields,
        blocks=ceil_div(cluster_tiles, tiling.waves(problem, tile)) * tile.cluster,
        threads=(tile.rows // 64 + 1) * 4 * WARP,
        shared_bytes=tile.shared_bytes,
        cluster=tile.cluster,
        maps=(a_map, b_map, out.map(3, tiling.WARP_ROWS) if out else a_map),
    )
