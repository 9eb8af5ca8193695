"""Launches bf16x6.cu, with the kernels that repair its result and add up its splits of K."""

from math import prod

from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import round_up
from rafters.core.launch import CudaLaunch
from rafters.core.symbolic import specialized
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda import double, row_store, row_tiles, schedules, split_k
from rafters.linalg.matmul.cuda.launch import launch
from rafters.linalg.matmul.cuda.schedules import TILE_K, TILE_M, Schedule
from rafters.linalg.matmul.cuda.scratch import Scratch
from rafters.linalg.matmul.problem import Problem

_THREADS, _STEP_K = 512, 16
_MOST_RAW_STAGES = 6


def launches(problem: Problem) -> list[CudaLaunch]:
    schedule = schedules.of_bf16x6(problem)
    seen = split_k.in_splits(problem, schedule.splits)
    scratch = Scratch.of(seen, (0, 0), row_tiles.blocks(seen, schedule))
    found = [_product(problem, seen, schedule, scratch), double.repair(seen, scratch)]
    return [*found, *split_k.reduction(problem, seen)]


def _stands_by(problem: Problem) -> bool:
    """After a product of float16 parts. Its idle launch would show in a small one."""
    return bool(prod(problem.shape) * problem.k >= tuning(problem.gpu, "matmul").takeover_fmas)


def follow_up(
    whole: Problem, seen: Problem, part_bytes: tuple[int, ...]
) -> tuple[Scratch, list[CudaLaunch]]:
    """The scratch memory of a product of float16 parts, and all that is launched after it."""
    scratch, takeover = Scratch.of(seen, part_bytes, 0), []
    if _stands_by(whole):
        schedule = schedules.of_bf16x6(seen, may_split=False)
        work = double.repair_work_in(seen, schedule.microseconds)
        scratch = Scratch.of(seen, part_bytes, row_tiles.blocks(seen, schedule), work)
        takeover = [_product(whole, seen, schedule, scratch)]
    return scratch, [*takeover, double.repair(seen, scratch), *split_k.reduction(whole, seen)]


def _product(whole: Problem, seen: Problem, schedule: Schedule, scratch: Scratch) -> CudaLaunch:
    """`seen` is the `whole` problem, or its splits."""
    layout, tile_n = scratch.layout(seen), specialized(schedule.tile_n)
    whole, seen = (row_tiles.oriented(x, schedule) for x in (whole, seen))
    # After a long sum, the shared memory is better spent on stages.
    may_buffer = not row_store.has_pairs(seen) or whole.k <= 4 * TILE_K
    settings = row_store.settings(seen, may_buffer=may_buffer) | {"TILE_N": tile_n}
    buffers = row_store.buffer_bytes(TILE_M, tile_n) if settings["BULK_STORE"] else 0
    settings |= _pipelines(seen, tile_n, buffers)
    settings |= row_tiles.copy_settings("A", whole.a) | row_tiles.copy_settings("B", whole.b)
    settings["PROMOTE_STEPS"] = summation.of_bf16x6(whole).promote_k // _STEP_K
    settings["TAKES_OVER"] = scratch.takeover_work > 0
    return launch(
        seen,
        "bf16x6",
        settings,
        seen.pointers | {"scratch": scratch.tensor},
        row_tiles.arguments(seen, schedule, layout),
        blocks=scratch.blocks,
        threads=_THREADS,
        shared_bytes=settings["SHARED_BYTES"],
    )


def _pipelines(problem: Problem, tile_n: int, buffer_bytes: int) -> dict[str, Setting]:
    """The stages of B's parts, and those of float32 tiles, that `SharedStorage` has room for."""
    stage = tile_n * TILE_K * 6 + TILE_M * 4
    raw = (TILE_M + round_up(tile_n, WARP)) * TILE_K * 4
    fixed = buffer_bytes + row_tiles.BARRIER_BYTES
    room = gpu(problem).shared_bytes_per_block - fixed
    stages = 3 if room >= 3 * stage + 4 * raw else 2
    raw_stages = min((room - stages * stage) // raw, _MOST_RAW_STAGES)
    shared_bytes = fixed + stages * stage + raw_stages * raw
    return {"STAGES": stages, "RAW_STAGES": raw_stages, "SHARED_BYTES": shared_bytes}
