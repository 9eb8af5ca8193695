"""The launchers: which kernels a call runs, on how many programs, and with what scratch memory."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from rafters.attention.builder import Builder
from rafters.attention.problem import BACKWARD_INPUTS, FORWARD_INPUTS, Operand, Problem
from rafters.attention.triton import arguments, tiling
from rafters.attention.triton.arguments import Heads, divisor, option_divisor
from rafters.attention.triton.backward import attention_dkdv, attention_dq
from rafters.attention.triton.forward import attention_forward
from rafters.attention.triton.shared_gradients import add_parts, attention_dmore, attention_drpb
from rafters.attention.triton.tiling import Tiling
from rafters.attention.window import Window
from rafters.core.integers import ceil_div, clamp
from rafters.core.plan import ChainPlan, Step
from rafters.core.triton_launch import Integer, Scalar, TritonLaunch

_SCRATCH_SHARE = 1 / 64  # of the gradients, for each kind of partial sum
_PROGRAMS_PER_SM = 8  # more parts than this gain nothing
_SUM_TILE = {"ROWS": 32, "COLUMNS": 32}

# The key of a kernel in Triton's disk cache depends on which of its helpers were hashed before it.
for _kernel in (attention_forward, attention_dq, attention_dkdv, attention_drpb, attention_dmore):
    hash(_kernel)


class _Builder(Builder):
    def view(self, name: str) -> Operand | None:
        """Kernels see every tensor as [B, *grid, H, D]."""
        return (x := self.tensors[name]) and _as_tokens(name, x)

    def launch(
        self, kernel: Any, tiles: Tiling, programs: int, scalars: Sequence[Scalar], **renamed: str
    ) -> None:
        """A kernel's parameter NAME_ptr gets the tensor NAME, unless it is `renamed`."""
        names = [p.removesuffix("_ptr") for p in kernel.arg_names if p.endswith("_ptr")]
        names = [renamed.get(name, name) for name in names]
        views = [self.view(name) for name in names]
        launch = TritonLaunch(
            gpu=self.problem.gpu,
            kernel=kernel,
            programs=programs,
            warps=tiles.warps,
            stages=tiles.stages,
            pointers=[*map(arguments.pointer, views)],
            scalars=[*map(arguments.layout, views), *scalars],
            constants={
                "OWN": tiles.own,
                "OTHER": tiles.other,
                "D": self.problem.dim,
                "DV": self.problem.value_dim,
            },
        )
        self.steps.append(Step(launch, names))

    def launch_per_tile(self, kernel: Any, tiles: Tiling, heads: int, *more: Scalar) -> None:
        problem = self.problem
        # Heads that share cache lines run together, unless their halos would crowd the cache.
        keys = problem["k"].steps
        inner = heads if keys[-2] < max(keys[1:-2]) and tiling.has_small_window(problem) else 1
        axes, places = _axes(problem.windows, tiles.own)
        scalars: list[Scalar] = [axes, _heads(problem, heads // inner, inner), problem.scale, *more]
        self.launch(kernel, tiles, problem.batches * heads * places, scalars)

    def add_parts(self, parts: str, name: str) -> None:
        size = prod(self.buffers[name].shape)
        launch = TritonLaunch(
            gpu=self.problem.gpu,
            kernel=add_parts,
            programs=ceil_div(size, _SUM_TILE["COLUMNS"]),
            warps=4,
            pointers=[arguments.pointer(self.view(x)) for x in (parts, name)],
            scalars=[prod(self.buffers[parts].shape) // size, size],
            constants=_SUM_TILE,
        )
        self.steps.append(Step(launch, (parts, name)))

    def affordable_parts(self, floats: int, programs: int) -> int:
        """How many partial sums to keep, if each has this size and takes this many programs."""
        problem = self.problem
        gradients = sum(prod(problem[x].shape) for x in "qkv") * problem["q"].dtype.itemsize
        wanted = ceil_div(_PROGRAMS_PER_SM * (problem.gpu.sm_count if problem.gpu else 1), programs)
        return clamp(int(gradients * _SCRATCH_SHARE) // (4 * floats), 1, wanted)


def forward(problem: Problem) -> ChainPlan:
    builder = _Builder(problem)
    results = builder.allocate_outputs()
    tiles = tiling.choose(problem, "forward")
    builder.launch_per_tile(attention_forward, tiles, problem.heads, Integer(problem.additional))
    return builder.plan(FORWARD_INPUTS, results)


def backward(problem: Problem) -> ChainPlan:
    builder = _Builder(problem)
    results = builder.allocate_gradients()
    builder.allocate("delta", (*problem["q"].shape[:-1], 1), torch.float32, heads_first=True)

    tiles = tiling.choose(problem, "dq")
    builder.launch_per_tile(attention_dq, tiles, problem.heads, Integer(problem.additional))
    builder.launch_per_tile(attention_dkdv, tiling.choose(problem, "dkdv"), problem.key_heads)
    if problem.needs_drpb:
        results += _add_drpb(builder)
    if problem.operands["more_k"]:
        results += _add_dmore(builder)
    return builder.plan(BACKWARD_INPUTS, results)


def _add_drpb(builder: _Builder) -> list[str]:
    problem = builder.problem
    table, tiles = problem["rpb"], tiling.choose(problem, "drpb")
    axes, places = _axes(problem.windows, tiles.own)
    parts = builder.affordable_parts(prod(table.shape), problem.heads)
    place_parts = min(places, parts)
    batch_parts = min(problem.batches, parts // place_parts)
    parts = place_parts * batch_parts

    builder.allocate("drpb", table.shape, table.dtype)
    shape = (parts, *table.shape[1:], problem.heads, 1)
    builder.allocate("parts", shape, torch.float32, heads_first=True)
    counts = Integer(problem.batches), divisor(batch_parts), Integer(places), Integer(place_parts)
    entries = Integer(prod(table.shape[1:]))
    scalars: list[Scalar] = [
        axes,
        _heads(problem, 1, problem.heads),
        problem.scale,
        *counts,
        entries,
    ]
    builder.launch(attention_drpb, tiles, parts * problem.heads, scalars)
    builder.add_parts("parts", "drpb")
    return ["drpb"]


def _add_dmore(builder: _Builder) -> list[str]:
    problem = builder.problem
    inputs = {"dmore_k": problem["more_k"], "dmore_v": problem["more_v"]}
    for name, x in inputs.items():
        builder.allocate(name, x.shape, x.dtype)
    if not problem.additional:
        return [*inputs]

    tiles = tiling.choose(problem, "dmore")
    axes, places = _axes([Window(w.length, 1, 1, 1, False) for w in problem.windows], tiles.other)
    key_tiles = ceil_div(problem.additional, tiles.own[0])
    programs = problem.batches * problem.key_heads * key_tiles
    parts = builder.affordable_parts(sum(prod(x.shape) for x in inputs.values()), programs)
    parts = min(parts, places)

    targets = {name: name if parts == 1 else f"{name}_parts" for name in inputs}
    if parts > 1:
        for name, x in inputs.items():
            builder.allocate(targets[name], (parts * x.shape[0], *x.shape[1:]), torch.float32)
    scalars: list[Scalar] = [
        *(axes, _heads(problem, 1, problem.key_heads), problem.scale, Integer(problem.additional)),
        *(divisor(key_tiles), divisor(problem.batches), Integer(places), Integer(parts)),
    ]
    kernel, (dk, dv) = attention_dmore, targets.values()
    builder.launch(kernel, tiles, parts * programs, scalars, dk=dk, dv=dv)
    if parts > 1:
        for name, target in targets.items():
            builder.add_parts(target, name)
    return [*inputs]


def _axes(windows: Sequence[Window], tile: Sequence[int]) -> tuple[tuple[Any, ...], int]:
    """The kernel's `axes`, and how many tiles cover one head of one image."""
    axes = tuple(map(arguments.axis, windows, tile))
    return axes, prod(map(arguments.places, windows, tile))


def _heads(problem: Problem, outer: int, inner: int) -> Heads:
    return Heads(divisor(outer), divisor(inner), option_divisor(problem.heads // problem.key_heads))


def _as_tokens(name: str, x: Operand) -> Operand:
    """Gives a tensor the axes of `[B, *grid, H, D]` that it lacks."""
    if name == "rpb":
        shape, strides = ((1, *sizes[1:], sizes[0], 1) for sizes in (x.shape, x.strides))
    else:
        missing = (1,) * {"lse": 1, "grad_lse": 1, "mask": 2}.get(name, 0)
        shape, strides = (*x.shape, *missing), (*x.strides, *missing)
    return replace(x, shape=shape, strides=strides)
