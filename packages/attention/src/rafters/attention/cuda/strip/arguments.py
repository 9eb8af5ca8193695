"""What all strip kernels are told about a call: `Tensors` and `Operands` in operands.cuh, and the
settings that describe it."""

from math import frexp
from typing import Any

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip.variants import axes_of, on_three_axes, token_bytes
from rafters.attention.cuda.window import border_settings
from rafters.attention.problem import Problem
from rafters.core.arguments import Field, f32, i32, i64, u32
from rafters.core.compiler import Setting
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift

_OPTIONS = ("mask", "extra_k", "extra_v")
_VIEWS = ("q", "k", "v", "out", "lse", "grad", "grad_lse", "saved", "dq", "dk", "dv", *_OPTIONS)
_POINTERS = (*_VIEWS, "rpb", "drpb", "drpb_parts", "dextra_k_parts", "dextra_v_parts")


def pointers(problem: Problem) -> dict[str, TensorSpec | None]:
    return {name: problem.tensors.get(name) for name in _POINTERS}


def steps_in_units(problem: Problem, name: str, x: TensorSpec) -> list[int]:
    """As `Strides` counts: vectors of packed rows, pairs of lse and delta, or elements."""
    if name == "saved":
        unit = min(x.shape[-1], 16)
    elif "lse" in name or name == "mask":
        unit = 1
    else:
        names = ("extra_k", "extra_v") if "extra" in name else ()
        is_packed = packing.is_packed(problem, x) and packing.are_packed(problem, *names)
        unit = packing.access_bytes(problem) // x.dtype.itemsize if is_packed else 1
    return [step // unit for step in x.steps]


def _strides(problem: Problem, name: str) -> dict[str, Any]:
    if (x := problem.tensors.get(name)) is None:
        return {"batch": 0, "head": 0, "group": (0, 0, 0), "position": (0, 0, 0), "channel": 0}
    rank, (batch, *rest) = len(problem.windows), steps_in_units(problem, name, x)
    if name == "saved":
        head, groups, positions, channel = rest[0], rest[1 : rank + 1], rest[rank + 1 : -1], 0
    elif "extra" in name:
        groups, positions, (head, channel) = [0], rest[:1], rest[1:]
    else:
        groups, (head, channel, *_) = rest[:rank], (*rest[rank:], 0, 0)
        positions = [step * w.dilation for step, w in zip(groups, problem.windows, strict=True)]
    group, position = (on_three_axes(tuple(n % 2**32 for n in x), 0) for x in (groups, positions))
    outer = {"batch": batch % 2**32, "head": head % 2**32}
    return outer | {"group": group, "position": position, "channel": channel % 2**32}


def operand_fields(
    problem: Problem, bias_start: int, drpb_start: int, heads: int, all_steps: int
) -> list[Field]:
    rpb, axes, parts = problem.operands["rpb"], axes_of(problem), problem.operands.get("drpb_parts")
    rpb_head, *rpb_axes = (step * rpb.dtype.itemsize for step in rpb.steps) if rpb else (0, 0)
    return (
        i64(rpb_head=rpb_head, rpb_axes=on_three_axes(tuple(rpb_axes), 0))
        + u32(**{name: _strides(problem, name) for name in _VIEWS})
        + i32(length=tuple(w.length for w in axes), dilation=tuple(w.dilation for w in axes))
        + u32(bias_start=bias_start, drpb_start=drpb_start)
        + i32(heads=heads, gqa_group=problem.gqa_group, drpb_parts=parts.shape[0] if parts else 0)
        + i32(extra_keys=problem.extra_keys)
        + f32(scale=problem.float32_scale)
        + i32(all_steps=all_steps)
    )


def operand_settings(problem: Problem, is_forward: bool) -> dict[str, Setting]:
    axes, rpb = axes_of(problem), problem.operands["rpb"]
    return {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "DV": problem.value_dim,
        "PADDED_D": token_bytes(problem) // problem["q"].dtype.itemsize,
        "ACCESS_BYTES": packing.access_bytes(problem),
        "RANK": len(problem.windows),
        "SIZE": tuple(window.size for window in axes),
        "STRIDE": tuple(window.stride for window in axes),
        **border_settings(axes),
        "BIASED": rpb is not None,
        "BiasType": rpb.dtype if rpb else torch.float32,
        "FOLD_SCALE": rpb is None and _may_fold_scale(problem.scale, is_forward),
    }


def packing_settings(problem: Problem) -> dict[str, Setting]:
    groups = {name: [name] for name in ("q", "k", "v", "out")} | {"extra": ["extra_k", "extra_v"]}
    return {f"{x.upper()}_PACKED": packing.are_packed(problem, *groups[x]) for x in groups}


def _may_fold_scale(scale: float, is_forward: bool) -> bool:
    return 1e-20 < scale <= 1 and (is_forward or bool(lift(_is_power_of_two, scale)))


def _is_power_of_two(scale: float) -> bool:
    return frexp(scale)[0] == 0.5
