"""Turns a kernel and its tiles into a launch, and the sums over all queries into several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from rafters.attention.builder import Builder
from rafters.attention.problem import Operand
from rafters.attention.triton import arguments, tiling
from rafters.attention.triton.arguments import Heads, divisor, option_divisor
from rafters.attention.triton.shared_gradients import add_parts
from rafters.attention.triton.tiling import Tiling
from rafters.attention.window import Window
from rafters.core.integers import ceil_div, clamp
from rafters.core.plan import Step
from rafters.core.triton_launch import Integer, Scalar, TritonLaunch

_SCRATCH_SHARE = 1 / 64  # of the gradients, for each kind of partial sum
_PROGRAMS_PER_SM = 8  # more parts than this gain nothing
_SUM_TILE = {"ROWS": 32, "COLUMNS": 32}


class Launcher(Builder):
    """A kernel's parameter NAME_ptr gets the tensor NAME, unless it is `renamed`. Their layouts
    follow, then scalars, which it also takes by name."""

    def view(self, name: str | None) -> Operand | None:
        """Kernels see every tensor as [B, *grid, H, D]."""
        return _as_tokens(name, x) if name and (x := self.tensors[name]) else None

    def launch(
        self,
        kernel: Any,
        tiles: Tiling,
        programs: int,
        scalars: Mapping[str, Scalar],
        **renamed: str | None,
    ) -> None:
        problem = self.problem
        names = [p.removesuffix("_ptr") for p in kernel.arg_names if p.endswith("_ptr")]
        names = [renamed.get(name, name) for name in names]
        views = [self.view(name) for name in names]
        scalars = {"scale": problem.scale, "more": Integer(problem.additional), **scalars}
        launch = TritonLaunch(
            gpu=problem.gpu,
            kernel=kernel,
            programs=programs,
            warps=tiles.warps,
            stages=tiles.stages,
            pointers=[*map(arguments.pointer, views)],
            scalars=[
                *map(arguments.layout, views),
                *(scalars[name] for name in kernel.arg_names if name in scalars),
            ],
            constants={
                "OWN": tiles.own,
                "OTHER": tiles.other,
                "D": problem.dim,
                "DV": problem.value_dim,
            },
        )
        self.steps.append(Step(launch, names))

    def launch_per_tile(
        self,
        kernel: Any,
        tiles: Tiling,
        heads: int,
        scalars: Mapping[str, Scalar] | None = None,
        **renamed: str | None,
    ) -> None:
        problem = self.problem
        # Heads that share cache lines run together, unless their halos would crowd the cache.
        keys = problem["k"].steps
        inner = heads if keys[-2] < max(keys[1:-2]) and tiling.has_small_window(problem) else 1
        axes, places = _axes(problem.windows, tiles.own)
        scalars = {"axes": axes, "heads": self._heads(heads // inner, inner), **(scalars or {})}
        self.launch(kernel, tiles, problem.batches * heads * places, scalars, **renamed)

    def add_bias_gradient(
        self, kernel: Any, tiles: Tiling, slices: int = 1, **renamed: str | None
    ) -> list[str]:
        """`slices` programs share each head's table. Returns the result's name."""
        problem, table = self.problem, self.problem["rpb"]
        axes, places = _axes(problem.windows, tiles.own)
        parts = self._affordable_parts(prod(table.shape), problem.heads * slices)
        place_parts = min(places, parts)
        batch_parts = min(problem.batches, parts // place_parts)
        parts = place_parts * batch_parts

        self.allocate("drpb", table.shape, table.dtype)
        shape = (parts, *table.shape[1:], problem.heads, 1)
        self.allocate("parts", shape, torch.float32, heads_first=True)
        scalars: dict[str, Scalar] = {
            "axes": axes,
            "heads": self._heads(1, problem.heads),
            "batches": Integer(problem.batches),
            "batch_parts": divisor(batch_parts),
            "places": Integer(places),
            "place_parts": Integer(place_parts),
            "entries": Integer(prod(table.shape[1:])),
            "slices": divisor(slices),
        }
        self.launch(kernel, tiles, parts * problem.heads * slices, scalars, **renamed)
        self._add_parts("parts", "drpb")
        return ["drpb"]

    def add_additional_gradients(
        self, kernel: Any, tiles: Tiling, results: Mapping[str, str], **renamed: str | None
    ) -> None:
        """`results` maps the kernel's parameters to the buffers that get their sums."""
        problem = self.problem
        if not problem.additional:
            return
        whole_axes = [w._replace(stride=1, dilation=1, causal=False) for w in problem.windows]
        axes, places = _axes(whole_axes, tiles.other)
        key_tiles = ceil_div(problem.additional, tiles.own[0])
        programs = problem.batches * problem.key_heads * key_tiles
        floats = sum(prod(self.buffers[name].shape) for name in results.values())
        parts = min(self._affordable_parts(floats, programs), places)

        targets = {p: name if parts == 1 else f"{name}_parts" for p, name in results.items()}
        if parts > 1:
            for parameter, name in results.items():
                self.allocate_parts(targets[parameter], name, parts)
        scalars: dict[str, Scalar] = {
            "axes": axes,
            "heads": self._heads(1, problem.key_heads),
            "key_tiles": divisor(key_tiles),
            "batches": divisor(problem.batches),
            "places": Integer(places),
            "parts": Integer(parts),
        }
        self.launch(kernel, tiles, parts * programs, scalars, **targets, **renamed)
        if parts > 1:
            for parameter, name in results.items():
                self._add_parts(targets[parameter], name)

    def allocate_parts(self, name: str, total: str, parts: int) -> None:
        """float32 copies of the buffer `total`, one after another."""
        batches, *rest = self.buffers[total].shape
        self.allocate(name, (parts * batches, *rest), torch.float32)

    def _add_parts(self, parts: str, name: str) -> None:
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

    def _affordable_parts(self, floats: int, programs: int) -> int:
        """How many partial sums to keep, if each has this size and takes this many programs."""
        problem = self.problem
        trained = filter(None, map(problem.operands.get, ("q", "k", "v", "attn")))
        gradients = sum(prod(x.shape) * x.dtype.itemsize for x in trained)
        wanted = ceil_div(_PROGRAMS_PER_SM * (problem.gpu.sm_count if problem.gpu else 1), programs)
        return clamp(int(gradients * _SCRATCH_SHARE) // (4 * floats), 1, wanted)

    def _heads(self, outer: int, inner: int) -> Heads:
        shared = self.problem.heads // self.problem.key_heads
        return Heads(divisor(outer), divisor(inner), option_divisor(shared))


def _axes(windows: Sequence[Window], tile: Sequence[int]) -> tuple[tuple[Any, ...], int]:
    """The kernel's `axes`, and how many tiles cover one head of one image."""
    axes = tuple(map(arguments.axis, windows, tile))
    return axes, prod(map(arguments.places, windows, tile))


def _as_tokens(name: str, x: Operand) -> Operand:
    """Gives a tensor the axes of `[B, *grid, H, D]` that it lacks."""
    if name == "rpb":
        shape, strides = ((1, *sizes[1:], sizes[0], 1) for sizes in (x.shape, x.strides))
    else:
        missing = (1,) * {"lse": 1, "grad_lse": 1, "mask": 2}.get(name, 0)
        shape, strides = (*x.shape, *missing), (*x.strides, *missing)
    return replace(x, shape=shape, strides=strides)
