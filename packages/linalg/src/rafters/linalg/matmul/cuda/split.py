"""Launches split.cu."""

from typing import Any

import torch

from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, next_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.linalg.matmul.cuda.launch import STRIDED, is_mn_major, launch, layout_of, strides
from rafters.linalg.matmul.cuda.scratch import Scratch
from rafters.linalg.matmul.problem import Matrices, Problem

_SPLIT_RUN, _WARP_VALUES = 32, 1024
_STATS_BYTES, _STAGING_BYTES = 16, 4 * 36  # for each row of a warp
_STRIP, _WARPS, _LARGEST_CLUSTER = 32, 8, 8


def parts_of(x: Matrices) -> Matrices:
    """The high and the low float16 parts."""
    return x.packed("scratch", torch.float16, 2 * round_up(x.columns, _SPLIT_RUN))


def part_bytes(problem: Problem) -> tuple[int, ...]:
    return tuple(x.count * x.rows * parts_of(x).columns * 2 for x in (problem.a, problem.b))


def split(problem: Problem, scratch: Scratch, is_long: bool) -> CudaLaunch:
    a, b = problem.a, problem.b
    warps_in_strip = ceil_div(problem.k, _WARP_VALUES // _STRIP)
    cluster = min(next_power_of_two(ceil_div(warps_in_strip, _WARPS)), _LARGEST_CLUSTER)
    rereads = warps_in_strip > cluster * MAX_THREADS // WARP
    rounds = ceil_div(warps_in_strip, cluster * 16) if rereads else 1
    warps = ceil_div(warps_in_strip, cluster * rounds)
    strips = [x.count * ceil_div(x.rows, _STRIP) for x in (a, b)]
    fields: dict[str, Any] = {"k": problem.k, "last_k": problem.last_k or 0, "rounds": rounds}
    fields["cluster"] = cluster
    fields |= {"strips_of_a": strips[0], "repair_info_offset": scratch.repair_info}
    for x, parts, scales in ((a, 0, scratch.a_scales), (b, scratch.b_parts, scratch.b_scales)):
        fields[x.name] = {"rows": x.rows, "batch": x.batch_sizes, "strides": strides(x)}
        fields[x.name] |= {"parts_offset": parts, "scales_offset": scales}
    layouts = {"A_LAYOUT": layout_of(a), "B_LAYOUT": layout_of(b)}
    row_bytes = _STATS_BYTES + _STAGING_BYTES * (STRIDED in layouts.values())
    layouts |= {"A_MN_MAJOR": is_mn_major(a), "B_MN_MAJOR": is_mn_major(b)}
    return launch(
        problem,
        "split",
        {"LARGEST_CLUSTER": _LARGEST_CLUSTER, "REREADS": rereads, "LONG_SUM": is_long, **layouts},
        {"a": a, "b": b, "scratch": scratch.tensor},
        fields,
        blocks=sum(strips) * cluster,
        threads=warps * WARP,
        shared_bytes=warps * _STRIP * row_bytes,
        cluster=cluster,
    )
