"""The bytes of `Arguments` in `arguments.cuh`."""

import ctypes
import struct
from collections.abc import Mapping

from rafters.attention.cuda import splits
from rafters.attention.cuda.layout import layout_of
from rafters.attention.cuda.splits import Split
from rafters.attention.cuda.variants import Variant, axes_of, on_three_axes
from rafters.attention.problem import Operand, Problem
from rafters.core.integers import ceil_div

_VIEWS = ("q", "k", "v", "out", "lse", "grad", "grad_lse", "statistics", "dq", "dk", "dv")
_ARGUMENTS = struct.Struct(f"4q {9 * len(_VIEWS)}I 15i 7I 7i f")


def statistics_shape(problem: Problem) -> tuple[int, ...]:
    """Of each query's lse and delta: by dilation group, so that a line of a halo is dense."""
    groups = (window.dilation for window in problem.windows)
    positions = (window.group_length() for window in problem.windows)
    return (problem.batches, problem.heads, *groups, *positions, 2)


def steps_in_units(name: str, x: Operand) -> list[int]:
    """As a `View` counts: in pairs of statistics, in 16 bytes of packed rows, or in elements."""
    if name == "statistics":
        return [step // 2 for step in x.steps]
    unit = 16 // x.dtype.itemsize if "lse" not in name and x.is_packed else 1
    return [step // unit for step in x.steps]


def _view(problem: Problem, name: str, x: Operand | None) -> tuple[int, ...]:
    if x is None:
        return (0,) * 9
    rank, (batch, *rest) = len(problem.windows), steps_in_units(name, x)
    if name == "statistics":
        head, groups, positions, channel = rest[0], rest[1 : rank + 1], rest[rank + 1 : -1], 0
    else:
        groups, (head, channel, *_) = rest[:rank], (*rest[rank:], 0)
        positions = [step * w.dilation for step, w in zip(groups, problem.windows, strict=True)]
    axes = (*on_three_axes(tuple(groups), 0), *on_three_axes(tuple(positions), 0))
    return tuple(step % 2**32 for step in (batch, head, *axes, channel))


def pack(
    problem: Problem,
    tensors: Mapping[str, Operand | None],
    variant: Variant,
    split: Split,
    drpb_parts: int,
) -> bytes:
    rpb, axes = tensors["rpb"], axes_of(problem)
    rpb_head, *rpb_axes = (step * rpb.dtype.itemsize for step in rpb.steps) if rpb else (0, 0)
    rows, depth, width = split.staged
    layout = layout_of(problem, variant, split.tiles, split.staged)
    return _ARGUMENTS.pack(
        *(rpb_head, *on_three_axes(tuple(rpb_axes), 0)),
        *(step for name in _VIEWS for step in _view(problem, name, tensors.get(name))),
        *(window.length for window in axes),
        *(window.dilation for window in axes),
        *(*split.tiles, *split.blocks, *split.staged),
        *(ceil_div(2**32, depth * width), ceil_div(2**32, width)),
        *(layout.own // rows, layout.own, layout.partners, layout.bias, layout.drpb),
        *(splits.own_heads(problem, variant), problem.heads // problem.key_heads),
        *(split.steps, *split.lengths),
        *(drpb_parts, ctypes.c_float(problem.scale).value),
    )
