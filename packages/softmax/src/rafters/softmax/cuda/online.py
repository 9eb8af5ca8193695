"""Launches online.cu."""

from rafters.core.integers import ceil_div, clamp
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import MAX_THREADS, Tile, full_packs, gpu, launch, row_pack
from rafters.softmax.problem import Problem

_REDUCE, _WRITE = 1, 2


def plan(problem: Problem) -> KernelPlan:
    pack, rows = row_pack(problem), problem.rows.count
    tile = Tile(pack, full_packs(problem, pack) // 2)
    threads = min(tile.threads(problem.width), MAX_THREADS)
    chunk = (threads * tile.packs - tile.slack(problem.width)) * pack
    parts = clamp(gpu(problem).sm_count // rows, 1, ceil_div(problem.width, chunk))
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
    return KernelPlan(launches, problem.result, scratch_words=rows * parts if parts > 1 else 0)
