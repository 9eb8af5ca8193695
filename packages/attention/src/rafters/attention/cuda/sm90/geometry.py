"""The structs of geometry.cuh, the tensor maps, and the settings that all passes share."""

from collections.abc import Sequence
from math import prod
from typing import Any

from rafters.attention.cuda.sm90.tiling import Sides, Tiling
from rafters.attention.cuda.window import border_settings
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.arguments import Field, i32, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.tensor_map import MAX_SIZE, MAX_STRIDE_BYTES, SWIZZLE_BYTES, TensorMap
from rafters.core.tuning import tuning

THREADS = 384
_MOST_STAGES, _BARRIER_BYTES = 8, 256
_AXIS_FIELDS = ("length", "size", "stride", "dilation", "own", "halo", "tiles")


def _three(values: Sequence[int], missing: int = 0) -> tuple[int, ...]:
    return (*values, *[missing] * (3 - len(values)))


def _windows(problem: Problem, name: str) -> Sequence[Window]:
    return [Window(problem.extra_keys, 1, 1, 1, False)] if "extra" in name else problem.windows


def tensor_map(problem: Problem, name: str, tile: Sides, pointer: int) -> TensorMap:
    """A map has five axes at most. So its first runs over heads, dilation groups and channels."""
    x, windows = problem[name], _windows(problem, name)
    batch, *grid, head, _ = x.steps
    axes = list(zip(windows, grid, strict=True))[::-1]
    groups = sum((window.dilation - 1) * step for window, step in axes)
    lengths = _three([window.group_length() for window, _ in axes], 1)
    box = (prod(tile),) if "extra" in name else tile[::-1]
    return TensorMap(
        pointer,
        x.dtype,
        sizes=((x.shape[-2] - 1) * head + groups + problem.dim, *lengths, problem.batches),
        strides=(*_three([window.dilation * step for window, step in axes]), batch),
        box=(SWIZZLE_BYTES // x.dtype.itemsize, *_three(box, 1), 1),
    )


def fits_a_map(problem: Problem, name: str) -> bool:
    x = tensor_map(problem, name, (), 0)
    return all(n <= MAX_SIZE for n in x.sizes) and all(
        n <= MAX_STRIDE_BYTES // 2 for n in x.strides
    )


def strides(problem: Problem, name: str) -> dict[str, Any]:
    """A `Strides`, which is all zeros for a tensor that is not there."""
    x, rank = problem.tensors.get(name), len(_windows(problem, name))
    batch, *grid, head = x.steps[: rank + 2] if x and all(x.shape) else (0, 0)
    return {"batch": batch, "head": head, "axes": _three(grid)}


def offsets(problem: Problem, name: str) -> dict[str, Any]:
    _, head, grid = strides(problem, name).values()
    pairs = zip(grid, _windows(problem, name), strict=False)
    return {"head": head, "group": _three([step * (w.dilation > 1) for step, w in pairs])}


def work_tiles(problem: Problem, tiling: Tiling, owns_keys: bool = False) -> int:
    groups = prod(window.dilation for window in problem.windows)
    tiles = prod(map(Window.tiles, problem.windows, tiling.own))
    return problem.batches * (problem.key_heads if owns_keys else problem.heads) * groups * tiles


def needs_tile_counter(problem: Problem, tiles: int, steps: float) -> bool:
    sms, least = gpu(problem).sm_count, tuning(problem.gpu, "sm90_attention").dynamic_steps
    return bool(tiles > sms and tiles * steps >= least * sms)


def stages(problem: Problem, fixed_bytes: int, stage_bytes: int) -> dict[str, int]:
    """The settings for as many stages as fit beside the barriers and the other `fixed_bytes`."""
    fixed = fixed_bytes + _BARRIER_BYTES
    count = min(_MOST_STAGES, (gpu(problem).shared_bytes_per_block - fixed) // stage_bytes)
    return {"STAGES": count, "SHARED_BYTES": fixed + count * stage_bytes}


def fields(problem: Problem, tiling: Tiling, own_tokens: int, tiles: int) -> list[Field]:
    """Those of the member `geometry`."""
    sides = zip(problem.windows, tiling.own, tiling.halo, strict=True)
    axes = [(w.length, w.size, w.stride, w.dilation, a, b, w.tiles(a)) for w, a, b in sides]
    axes += [(0,) * 7] * (3 - len(axes))
    geometry = {
        "axes": [dict(zip(_AXIS_FIELDS, x, strict=True)) for x in axes],
        "own": own_tokens,
        "halo": prod(tiling.halo),
        "key_heads": problem.key_heads,
        "gqa_group": problem.gqa_group,
        "extra_keys": problem.extra_keys,
    }
    return i32(geometry=geometry) + u32(geometry={"work_tiles": tiles})


def settings(
    problem: Problem, width: int, owns_keys: bool = False, owns_extra: bool = False
) -> dict[str, Setting]:
    rank, has_extra = len(problem.windows), not owns_keys and problem.extra_keys > 0
    return {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "RANK": rank,
        **border_settings(problem.windows),
        "OWNS_KEYS": owns_keys,
        "OWNS_EXTRA": owns_extra,
        "HAS_EXTRA": has_extra,
        "TILE_N": width,
        "SUFFIX_MASKS": width + 2 * rank - 1 + (width + 1) * has_extra,
    }
