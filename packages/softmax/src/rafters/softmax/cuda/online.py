"""Launches online.cu."""

from functools import partial

from rafters.core.backend import gpu
from rafters.core.device import MAX_THREADS
from rafters.core.integers import ceil_div, clamp
from rafters.core.launch import CudaLaunch
from rafters.softmax.cuda.launch import Slice, launch, max_packs, row_pack, scratch_for
from rafters.softmax.problem import Problem

_REDUCE, _WRITE = 1, 2


def launches(problem: Problem) -> list[CudaLaunch]:
    pack = row_pack(problem)
    held = Slice(pack, max_packs(problem, pack) // 2)
    threads = min(held.threads(problem.width), MAX_THREADS)
    chunk = (threads * held.packs - held.slack(problem.width)) * pack
    splits = clamp(gpu(problem).sm_count // problem.rows, 1, ceil_div(problem.width, chunk))
    blocks = problem.rows * splits
    online = partial(launch, problem, "online", held, blocks=blocks, threads=threads, chunk=chunk)
    if splits == 1:
        return [online(phases=_REDUCE | _WRITE)]
    partials = scratch_for(blocks)
    return [online(splits=splits, partials=partials, phases=phase) for phase in (_REDUCE, _WRITE)]
