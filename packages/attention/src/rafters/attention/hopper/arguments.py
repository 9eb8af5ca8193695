"""The bytes of `Arguments` in `arguments.cuh`, and the maps through which the inputs are read."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from math import prod

from rafters.attention.hopper.tiling import Sides, Tiling
from rafters.attention.problem import Operand, Problem
from rafters.attention.window import Window
from rafters.core.tensor_map import ROW_BYTES, TensorMap

INPUTS = ("q", "k", "v", "more_k", "more_v")
_ARGUMENTS = struct.Struct(f"10q {4 * len(INPUTS)}i 21i 5i I f")


def _three(values: Sequence[int], missing: int = 0) -> tuple[int, ...]:
    return (*values, *[missing] * (3 - len(values)))


def _windows(problem: Problem, name: str) -> Sequence[Window]:
    return [Window(problem.additional, 1, 1, 1, False)] if "more" in name else problem.windows


def inputs_of(problem: Problem) -> tuple[str, ...]:
    return INPUTS if problem.additional else INPUTS[:3]


def tensor_map(problem: Problem, name: str, tile: Sides) -> TensorMap:
    """A map has five axes at most. So its first runs over heads, dilation groups and channels."""
    x, windows = problem[name], _windows(problem, name)
    batch, *grid, head, _ = x.steps
    axes = list(zip(windows, grid, strict=True))[::-1]
    groups = sum((window.dilation - 1) * step for window, step in axes)
    lengths = _three([window.group_length() for window, _ in axes], 1)
    return TensorMap(
        INPUTS.index(name),
        x.dtype,
        sizes=((x.shape[-2] - 1) * head + groups + problem.dim, *lengths, problem.batches),
        strides=(*_three([window.dilation * step for window, step in axes]), batch),
        box=(ROW_BYTES // x.dtype.itemsize, *_three(tile[::-1], 1), 1),
    )


def maps(problem: Problem, tiling: Tiling) -> tuple[TensorMap, ...]:
    """Keys and values stand in for additional ones that are not there."""
    tiles = tiling.queries, tiling.keys, tiling.keys, *[(prod(tiling.keys),)] * 2
    found = [tensor_map(problem, *pair) for pair in zip(inputs_of(problem), tiles, strict=False)]
    return (*found, *found[1:])[: len(INPUTS)]


def jobs(problem: Problem, tiling: Tiling) -> int:
    groups = prod(window.dilation for window in problem.windows)
    tiles = prod(map(Window.tiles, problem.windows, tiling.queries))
    return problem.batches * problem.heads * groups * tiles


def pack(problem: Problem, tensors: Mapping[str, Operand | None], tiling: Tiling) -> bytes:
    rank = len(problem.windows)

    def strides(name: str) -> tuple[int, ...]:
        """Of the batch, the heads and the grid."""
        if not (x := tensors[name]) or 0 in x.shape:
            return (0,) * 5
        if "more" in name:
            return x.steps[0], x.steps[2], 0, 0, 0
        return x.steps[0], x.steps[rank + 1], *_three(x.steps[1 : rank + 1])

    def offsets(name: str) -> tuple[int, ...]:
        _, head, *grid = strides(name)
        pairs = zip(grid, problem.windows, strict=False)
        return head, *_three([step * (window.dilation > 1) for step, window in pairs])

    sides = zip(problem.windows, tiling.queries, tiling.keys, strict=True)
    axes = [(w.length, w.size, w.stride, w.dilation, q, k, w.tiles(q)) for w, q, k in sides]
    return _ARGUMENTS.pack(
        *(*strides("out"), *strides("lse")),
        *(offset for name in INPUTS for offset in offsets(name)),
        *(number for axis in axes + [(0,) * 7] * (3 - rank) for number in axis),
        *(prod(tiling.queries), prod(tiling.keys)),
        *(problem.key_heads, problem.heads // problem.key_heads, problem.additional),
        *(jobs(problem, tiling), ctypes.c_float(problem.scale).value),
    )
