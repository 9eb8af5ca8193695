"""The fields of `Arguments` in arguments.cuh."""

from typing import Any

from rafters.attention.cuda.strip import splits
from rafters.attention.cuda.strip.layout import layout_of
from rafters.attention.cuda.strip.splits import Split
from rafters.attention.cuda.strip.variants import Variant, axes_of, on_three_axes
from rafters.attention.problem import Problem
from rafters.core.arguments import Field, f32, i32, i64, u32
from rafters.core.integers import ceil_div
from rafters.core.layout import TensorSpec

_VIEWS = ("q", "k", "v", "out", "lse", "grad", "grad_lse", "statistics", "dq", "dk", "dv")


def statistics_shape(problem: Problem) -> tuple[int, ...]:
    """Of each query's lse and delta: by dilation group, so that a halo's columns are contiguous."""
    groups = (window.dilation for window in problem.windows)
    positions = (window.group_length() for window in problem.windows)
    return (problem.batches, problem.heads, *groups, *positions, 2)


def steps_in_units(name: str, x: TensorSpec) -> list[int]:
    """As `Strides` counts: in pairs of statistics, in 16 bytes of packed rows, or in elements."""
    if name == "statistics":
        return [step // 2 for step in x.steps]
    unit = 16 // x.dtype.itemsize if "lse" not in name and x.is_packed else 1
    return [step // unit for step in x.steps]


def _strides(problem: Problem, name: str) -> dict[str, Any]:
    if (x := problem.tensors.get(name)) is None:
        return {"batch": 0, "head": 0, "group": (0, 0, 0), "position": (0, 0, 0), "channel": 0}
    rank, (batch, *rest) = len(problem.windows), steps_in_units(name, x)
    if name == "statistics":
        head, groups, positions, channel = rest[0], rest[1 : rank + 1], rest[rank + 1 : -1], 0
    else:
        groups, (head, channel, *_) = rest[:rank], (*rest[rank:], 0)
        positions = [step * w.dilation for step, w in zip(groups, problem.windows, strict=True)]
    group, position = (on_three_axes(tuple(n % 2**32 for n in x), 0) for x in (groups, positions))
    outer = {"batch": batch % 2**32, "head": head % 2**32}
    return outer | {"group": group, "position": position, "channel": channel % 2**32}


def fields(problem: Problem, variant: Variant, split: Split) -> list[Field]:
    rpb, axes, parts = problem.operands["rpb"], axes_of(problem), problem.operands.get("drpb_parts")
    rpb_head, *rpb_axes = (step * rpb.dtype.itemsize for step in rpb.steps) if rpb else (0, 0)
    (rows, middle, width), (steps, long_parts, extra_steps) = split.staged, split.lengths
    layout = layout_of(problem, variant, split.tiles, split.staged)
    return (
        i64(rpb_head=rpb_head, rpb_axes=on_three_axes(tuple(rpb_axes), 0))
        + u32(**{name: _strides(problem, name) for name in _VIEWS})
        + i32(length=tuple(w.length for w in axes), dilation=tuple(w.dilation for w in axes))
        + i32(tiles=split.tiles, blocks=split.blocks, staged=split.staged)
        + u32(per_row=ceil_div(2**32, middle * width), per_width=ceil_div(2**32, width))
        + u32(row_bytes=layout.own // rows, buffer_bytes=layout.own, split_d_start=layout.split_d)
        + u32(bias_start=layout.bias, drpb_start=layout.drpb)
        + i32(heads=splits.own_heads(problem, variant), gqa_group=problem.gqa_group)
        + i32(all_steps=split.steps, steps=steps, long_parts=long_parts, extra_steps=extra_steps)
        + i32(drpb_parts=parts.shape[0] if parts else 0)
        + f32(scale=problem.float32_scale)
    )
