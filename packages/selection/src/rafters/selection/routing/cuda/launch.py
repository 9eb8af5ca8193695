"""Launches route.cu. The counts of experts, groups and winners are compile-time constants."""

from pathlib import Path

import torch

from rafters.core.arguments import f32, i64, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import alignment, ceil_div, next_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import specialized
from rafters.core.tuning import tuning
from rafters.selection.routing.problem import POINTERS, STRIDED, Problem

_MOST_OWN, _MOST_K, _MOST_GROUP_TOP = 32, 64, 8  # the first, experts of a lane


def refusal(problem: Problem) -> str | None:
    options, lanes = problem.options, WARP // next_power_of_two(problem.options.groups)
    if problem.experts > _MOST_OWN * lanes * options.groups:
        return f"it takes {WARP} groups and {_MOST_OWN * WARP} experts, with groups padded to 2^n"
    if options.k > _MOST_K or options.group_top > _MOST_GROUP_TOP:
        return f"it takes k up to {_MOST_K}, and group_top up to {_MOST_GROUP_TOP}"
    return None


def _group_lanes(problem: Problem, group_size: int) -> int:
    """Few tokens are spread widely, for latency. Many take fewer lanes, for fewer instructions."""
    tuned, groups = tuning(problem.gpu, "routing"), next_power_of_two(problem.options.groups)
    most = min(WARP // groups, next_power_of_two(group_size))
    own = tuned.lane_bytes // problem.logits.dtype.itemsize
    fewer = min(next_power_of_two(ceil_div(group_size, own)), most)
    is_few = problem.rows * groups * most <= tuned.few_threads_per_sm * gpu(problem).sm_count
    return most if is_few and group_size * groups > own else fewer


def _pack(x: TensorSpec, *counts: int) -> int:
    """The most elements that every access can move."""
    if x.column_stride != 1:
        return 1
    offsets = x.misalignment // x.dtype.itemsize, *x.batch_strides
    return alignment(16 // x.dtype.itemsize, *offsets, *counts)


def launches(problem: Problem) -> list[CudaLaunch]:
    options, tensors, logits = problem.options, problem.tensors, problem.logits
    experts, bias = specialized(problem.experts), tensors.get("bias")
    group_size, threads = experts // options.groups, tuning(problem.gpu, "routing").threads
    group_lanes = _group_lanes(problem, group_size)
    lanes, own = group_lanes * next_power_of_two(options.groups), ceil_div(group_size, group_lanes)
    strided = [tensors.get(name, logits) for name in STRIDED]
    settings: dict[str, Setting] = {
        **problem.constants,
        "T": logits.dtype,
        "Bias": bias.dtype if bias else torch.float32,
        "HAS_BIAS": bias is not None,
        "BACKWARD": "dlogits" in tensors,
        "EXPERTS": experts,
        "AXES": len(logits.batch_sizes),
        "UNIT_STRIDE": sum((x.column_stride == 1) << t for t, x in enumerate(strided)),
        "PACK": _pack(logits, own, group_size),
        "BIAS_PACK": _pack(bias, own, group_size) if bias else 1,
        "LANES": lanes,
        "GROUP_LANES": group_lanes,
        "RANK_LANES": min(lanes, next_power_of_two(options.k)),
        "OWN": own,
        "THREADS": threads,
    }
    launch = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("route.cu"),
        "route_tokens",
        settings,
        {name: tensors.get(name) for name in POINTERS},
        i64(sizes=logits.batch_sizes, strides=[x.row_strides for x in strided])
        + i64(bias_stride=bias.column_stride if bias else 0)
        + u32(tokens=problem.rows)
        + f32(scale=options.scale),
        blocks=ceil_div(problem.rows * lanes, threads),
        threads=threads,
    )
    return [launch]
