"""Launches split.cu, and lays out the scratch memory that it fills."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch

from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import ceil_div, next_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.linalg.matmul.cuda.launch import launch, layout_of, strides
from rafters.linalg.matmul.problem import Matrices, Problem

_SPLIT_RUN, _WARP_VALUES = 32, 1024
_SCALE_BYTES, _STATS_BYTES, _REPAIR_INFO_BYTES = 16, 16, 4 * (WARP + 1)
_STRIP, _WARPS, _LARGEST_CLUSTER = 32, 8, 8


class Offsets(NamedTuple):
    """In bytes of the scratch memory."""

    a_parts: int
    b_parts: int
    a_scales: int
    b_scales: int
    repair_info: int
    end: int

    @property
    def scratch(self) -> TensorSpec:
        return TensorSpec.contiguous("scratch", torch.int8, (self.end,))


def parts_of(x: Matrices) -> Matrices:
    """The high and the low float16 parts."""
    return x.packed("scratch", torch.float16, 2 * round_up(x.columns, _SPLIT_RUN))


def offsets_of(problem: Problem) -> Offsets:
    operands = (problem.a, problem.b)
    sizes = [x.count * x.rows * parts_of(x).columns * 2 for x in operands]
    sizes += [x.count * x.rows * _SCALE_BYTES for x in operands]
    return Offsets(0, *accumulate([*sizes, _REPAIR_INFO_BYTES]))


def scratch_layout(problem: Problem, offsets: Offsets) -> dict[str, Any]:
    """The fields of a `ScratchLayout`."""
    of_a, of_b = (strides(x.packed("scratch", x.dtype, 1)) for x in (problem.a, problem.b))
    return {
        "rows": {"offset": offsets.a_scales, "strides": of_a},
        "columns": {"offset": offsets.b_scales, "strides": of_b},
        "repair_info_offset": offsets.repair_info,
    }


def split(problem: Problem, offsets: Offsets) -> CudaLaunch:
    a, b = problem.a, problem.b
    warps_in_strip = ceil_div(problem.k, _WARP_VALUES // _STRIP)
    cluster = min(next_power_of_two(ceil_div(warps_in_strip, _WARPS)), _LARGEST_CLUSTER)
    rereads = warps_in_strip > cluster * MAX_THREADS // WARP
    rounds = ceil_div(warps_in_strip, cluster * 16) if rereads else 1
    warps = ceil_div(warps_in_strip, cluster * rounds)
    strips = [x.count * ceil_div(x.rows, _STRIP) for x in (a, b)]
    fields: dict[str, Any] = {"k": problem.k, "rounds": rounds, "cluster": cluster}
    fields |= {"strips_of_a": strips[0], "repair_info_offset": offsets.repair_info}
    for x, parts, scales in zip((a, b), offsets[:2], offsets[2:4], strict=True):
        fields[x.name] = {"rows": x.rows, "batch": x.batch_sizes, "strides": strides(x)}
        fields[x.name] |= {"parts_offset": parts, "scales_offset": scales}
    layouts = {"A_LAYOUT": layout_of(a), "B_LAYOUT": layout_of(b)}
    return launch(
        problem,
        "split",
        {"LARGEST_CLUSTER": _LARGEST_CLUSTER, "REREADS": rereads, **layouts},
        {"a": a, "b": b, "scratch": offsets.scratch},
        fields,
        blocks=sum(strips) * cluster,
        threads=warps * WARP,
        shared_bytes=warps * _STRIP * _STATS_BYTES,
        cluster=cluster,
    )
