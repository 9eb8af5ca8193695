"""The fields of `Arguments` in arguments.cuh, and the inputs' tensor maps."""

from collections.abc import Sequence
from math import prod
from typing import Any

from rafters.attention.cuda.sm90.tiling import Sides, Tiling
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.arguments import Field, f32, i32, i64, u32
from rafters.core.tensor_map import SWIZZLE_BYTES, TensorMap

INPUTS = ("q", "k", "v", "extra_k", "extra_v")
_AXIS_FIELDS = ("length", "size", "stride", "dilation", "queries", "keys", "tiles")


def _three(values: Sequence[int], missing: int = 0) -> tuple[int, ...]:
    return (*values, *[missing] * (3 - len(values)))


def _windows(problem: Problem, name: str) -> Sequence[Window]:
    return [Window(problem.extra_keys, 1, 1, 1, False)] if "extra" in name else problem.windows


def inputs_of(problem: Problem) -> tuple[str, ...]:
    return INPUTS if problem.extra_keys else INPUTS[:3]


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
        box=(SWIZZLE_BYTES // x.dtype.itemsize, *_three(tile[::-1], 1), 1),
    )


def maps(problem: Problem, tiling: Tiling) -> tuple[TensorMap, ...]:
    """The keys' and values' maps stand in for those of extra keys that are not there."""
    tiles = tiling.queries, tiling.keys, tiling.keys, *[(prod(tiling.keys),)] * 2
    found = [tensor_map(problem, *pair) for pair in zip(inputs_of(problem), tiles, strict=False)]
    return (*found, *found[1:])[: len(INPUTS)]


def work_tiles(problem: Problem, tiling: Tiling) -> int:
    groups = prod(window.dilation for window in problem.windows)
    tiles = prod(map(Window.tiles, problem.windows, tiling.queries))
    return problem.batches * problem.heads * groups * tiles


def fields(problem: Problem, tiling: Tiling) -> list[Field]:
    rank = len(problem.windows)

    def strides(name: str) -> dict[str, Any]:
        x = problem.tensors[name]
        batch, *grid, head = (
            x.steps[: 3 if "extra" in name else rank + 2] if x and all(x.shape) else (0, 0)
        )
        return {"batch": batch, "head": head, "axes": _three([] if "extra" in name else grid)}

    def offsets(name: str) -> dict[str, Any]:
        _, head, grid = strides(name).values()
        pairs = zip(grid, problem.windows, strict=False)
        return {"head": head, "group": _three([step * (w.dilation > 1) for step, w in pairs])}

    sides = zip(problem.windows, tiling.queries, tiling.keys, strict=True)
    axes = [(w.length, w.size, w.stride, w.dilation, q, k, w.tiles(q)) for w, q, k in sides]
    axes += [(0,) * 7] * (3 - rank)
    return (
        i64(out=strides("out"), lse=strides("lse"))
        + i32(**{name: offsets(name) for name in INPUTS})
        + i32(axes=[dict(zip(_AXIS_FIELDS, x, strict=True)) for x in axes])
        + i32(queries=prod(tiling.queries), keys=prod(tiling.keys), key_heads=problem.key_heads)
        + i32(gqa_group=problem.gqa_group, extra_keys=problem.extra_keys)
        + u32(work_tiles=work_tiles(problem, tiling))
        + f32(scale=problem.float32_scale)
    )
