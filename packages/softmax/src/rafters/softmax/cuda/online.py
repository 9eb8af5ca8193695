"""Launches online.cu."""

from rafters.core.integers import ceil_div, clamp
from rafters.core.plan import KernelPlan, scratch_allocator
from rafters.softmax.cuda.plan import Tile, full_packs, gpu, launch, row_pack
from rafters.softmax.problem import Problem

_THREADS = 512
_REDUCE, _WRITE = 1, 2


def plan(
    problem: Problem, tile: Tile | None = None, threads: int = _THREADS, per_sm: int = 2
) -> KernelPlan:
    pack, rows = row_pack(problem), problem.rows.count
    tile = tile or Tile(pack, full_packs(problem, pack) // 2)
    threads = min(tile.threads(problem.width), threads)
    chunk = (threads * tile.packs - tile.slack(problem.width)) * pack
    parts = clamp(per_sm * gpu(problem).sm_count // rows, 1, ceil_div(problem.width, chunk))
    launches = [
        launch(
            problem,
            "online",
            tile,
            blocks=rows * parts,
            threads=threads,
            parts=parts,
            chunk=chunk,
            phases=phases,
        )
        for phases in ([_REDUCE | _WRITE] if parts == 1 else [_REDUCE, _WRITE])
    ]
    partials = None if parts == 1 else scratch_allocator(rows * parts, cleared=False)
    return KernelPlan(launches, problem.allocate, partials)
