"""Launches bf16x6.cu, with the kernels that repair its result and add up its splits of K."""

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.symbolic import specialized
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda import bf16x6_plan, double, split_k
from rafters.linalg.matmul.cuda.bf16x6_plan import TILE_K, TILE_M, Schedule
from rafters.linalg.matmul.cuda.launch import gemm, launch
from rafters.linalg.matmul.cuda.scratch import Scratch
from rafters.linalg.matmul.problem import Problem

_THREADS, _STEP_K = 512, 16
_BARRIER_BYTES = 512
_MOST_RAW_STAGES = 6


def launches(problem: Problem) -> list[CudaLaunch]:
    schedule = bf16x6_plan.schedule_for(problem)
    seen = split_k.in_splits(problem, schedule.splits)
    scratch = Scratch.of(seen, (0, 0), blocks(seen, schedule))
    found = [product(problem, seen, schedule, scratch), double.repair(seen, scratch)]
    return [*found, *split_k.reduction(problem, seen)]


def blocks(problem: Problem, schedule: Schedule) -> int:
    tiles = (problem.transposed() if schedule.swaps else problem).tiles(TILE_M, schedule.tile_n)
    return ceil_div(tiles, ceil_div(tiles, gpu(problem).sm_count))


def product(whole: Problem, seen: Problem, schedule: Schedule, scratch: Scratch) -> CudaLaunch:
    """`seen` is the `whole` problem, or its splits."""
    layout = scratch.layout(seen)
    if schedule.swaps:
        whole, seen = whole.transposed(), seen.transposed()
        layout |= {"rows": layout["columns"], "columns": layout["rows"]}
    out, tile_n = seen.out, specialized(schedule.tile_n)
    has_pairs = out.has_aligned_rows and (seen.last_k is not None or out.columns % 4 == 0)
    # After a long sum, the shared memory is better spent on stages.
    in_bulk = out.column_stride == 1 and (not has_pairs or whole.k <= 4 * TILE_K)
    settings = _pipelines(seen, tile_n, in_bulk)
    for name, x in (("A", whole.a), ("B", whole.b)):
        settings[f"{name}_MN_MAJOR"] = bf16x6_plan.is_mn_major(x)
        settings[f"{name}_PACK"] = 4 if bf16x6_plan.is_packed(x) else 1
    settings["PROMOTE_STEPS"] = summation.of_bf16x6(whole).promote_k // _STEP_K
    settings |= {"TILE_N": tile_n, "BULK_STORE": in_bulk, "OUT_PACKED": has_pairs}
    settings["TAKES_OVER"] = scratch.takeover_work > 0
    fields = {"gemm": gemm(seen), "tiles": seen.tiles(TILE_M, tile_n)}
    fields |= {"tile_rows": ceil_div(seen.m, TILE_M), "tile_columns": ceil_div(seen.n, tile_n)}
    return launch(
        seen,
        "bf16x6",
        settings,
        seen.pointers | {"scratch": scratch.tensor},
        {**fields, "layout": layout},
        blocks=scratch.blocks,
        threads=_THREADS,
        shared_bytes=settings["SHARED_BYTES"],
    )


def _pipelines(problem: Problem, tile_n: int, in_bulk: bool) -> dict[str, Setting]:
    """The stages of B's parts, and those of float32 tiles, that `SharedStorage` has room for."""
    stage = tile_n * TILE_K * 6 + TILE_M * 4
    raw = (TILE_M + round_up(tile_n, WARP)) * TILE_K * 4
    fixed = in_bulk * TILE_M * (tile_n + 8) * 4 + _BARRIER_BYTES
    room = gpu(problem).shared_bytes_per_block - fixed
    stages = 3 if room >= 3 * stage + 4 * raw else 2
    raw_stages = min((room - stages * stage) // raw, _MOST_RAW_STAGES)
    shared_bytes = fixed + stages * stage + raw_stages * raw
    return {"STAGES": stages, "RAW_STAGES": raw_stages, "SHARED_BYTES": shared_bytes}
