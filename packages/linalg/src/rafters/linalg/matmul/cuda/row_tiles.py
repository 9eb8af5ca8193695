"""The host's side of row_tiles.cuh: what the launchers of bf16x6.cu and fp16x3.cu share."""

from typing import Any

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.integers import ceil_div
from rafters.core.symbolic import specialized
from rafters.linalg.matmul.cuda.launch import gemm, is_mn_major, is_packed
from rafters.linalg.matmul.cuda.schedules import TILE_M, Schedule
from rafters.linalg.matmul.problem import Matrices, Problem

BARRIER_BYTES = 512


def oriented(problem: Problem, schedule: Schedule) -> Problem:
    """As the kernel sees it."""
    return problem.transposed() if schedule.swaps else problem


def blocks(problem: Problem, schedule: Schedule) -> int:
    tiles = oriented(problem, schedule).tiles(TILE_M, schedule.tile_n)
    return ceil_div(tiles, ceil_div(tiles, gpu(problem).sm_count))


def copy_settings(name: str, x: Matrices) -> dict[str, Setting]:
    """Of a `TileCopier`."""
    return {f"{name}_MN_MAJOR": is_mn_major(x), f"{name}_PACK": 4 if is_packed(x) else 1}


def arguments(seen: Problem, schedule: Schedule, layout: dict[str, Any]) -> dict[str, Any]:
    """`seen` is `oriented`, and the `layout` of a `Scratch` is not."""
    if schedule.swaps:
        layout = layout | {"rows": layout["columns"], "columns": layout["rows"]}
    tile_n = specialized(schedule.tile_n)
    fields = {"gemm": gemm(seen), "tiles": seen.tiles(TILE_M, tile_n)}
    fields |= {"tile_rows": ceil_div(seen.m, TILE_M), "tile_columns": ceil_div(seen.n, tile_n)}
    return {**fields, "layout": layout}
