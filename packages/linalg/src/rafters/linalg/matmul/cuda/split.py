"""Launches split.cu, and lays out the scratch memory that it fills."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch

from rafters.core.backend import gpu
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, next_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.plan import Step
from rafters.linalg.matmul.cuda.launches import packed, program, runs
from rafters.linalg.matmul.problem import Matrices, Problem

_HALF_RUN, _WARP_VALUES = 32, 1024
_SCALE_BYTES, _SURVEY_BYTES, _VERDICT_BYTES = 16, 16, 4 * (WARP + 1)
_STRIP, _WARPS, _LARGEST_CLUSTER = 32, 8, 8


class Layout(NamedTuple):
    """Offsets in bytes."""

    a_halves: int
    b_halves: int
    a_scales: int
    b_scales: int
    verdict: int
    end: int


def halves_of(x: Matrices) -> Matrices:
    length = 2 * round_up(x.length, _HALF_RUN)
    return replace(x.packed("scratch", torch.float16, length), length=length)


def layout(problem: Problem) -> Layout:
    operands = (problem.a, problem.b)
    sizes = [x.count * x.lines * halves_of(x).length * 2 for x in operands]
    sizes += [x.count * x.lines * _SCALE_BYTES for x in operands]
    return Layout(0, *accumulate([*sizes, _VERDICT_BYTES]))


def places(problem: Problem) -> tuple[int, ...]:
    """The fields of a `Places`."""
    offsets = layout(problem)
    of_a, of_b = (x.packed("scratch", x.dtype, 1).strides for x in (problem.a, problem.b))
    return offsets.a_scales, *of_a, offsets.b_scales, *of_b, offsets.verdict


def step(problem: Problem) -> Step:
    a, b, offsets = problem.a, problem.b, layout(problem)
    warps_in_strip = ceil_div(problem.depth, _WARP_VALUES // _STRIP)
    cluster = min(next_power_of_two(ceil_div(warps_in_strip, _WARPS)), _LARGEST_CLUSTER)
    rereads = warps_in_strip > cluster * MAX_THREADS // WARP
    rounds = ceil_div(warps_in_strip, cluster * 16) if rereads else 1
    warps = ceil_div(warps_in_strip, cluster * rounds)
    strips = [x.count * ceil_div(x.lines, _STRIP) for x in (a, b)]
    fields = (
        *(problem.depth, rounds, cluster, strips[0], offsets.verdict),
        *(a.lines, *a.batch_sizes, *a.strides, offsets.a_halves, offsets.a_scales),
        *(b.lines, *b.batch_sizes, *b.strides, offsets.b_halves, offsets.b_scales),
    )
    layouts = {"A_RUNS": runs(a), "B_RUNS": runs(b)}
    launch = CudaLaunch(
        gpu(problem),
        program(problem, "split", LARGEST_CLUSTER=_LARGEST_CLUSTER, REREADS=rereads, **layouts),
        sum(strips) * cluster,
        warps * WARP,
        packed(fields),
        shared_bytes=warps * _STRIP * _SURVEY_BYTES,
        cluster=cluster,
        overlap=True,
    )
    return Step(launch, ("a", "b", "scratch"))
