"""The structs of geometry.cuh, the tensor maps, and the settings that all passes share."""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod
from typing import Any

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.sm90.tiling import TILE_M, Sides, Tiling, padded_dim, uses_tma
from rafters.attention.cuda.window import border_settings
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.arguments import Field, i32, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.integers import round_up
from rafters.core.symbolic import lift
from rafters.core.tensor_map import ALIGNMENT, MAX_SIZE, MAX_STRIDE_BYTES, SWIZZLE_BYTES, TensorMap
from rafters.core.tuning import tuning

THREADS = 384
_MOST_STAGES, _SMALL_BYTES = 8, 256
_AXIS_FIELDS = ("length", "size", "stride", "dilation", "own", "halo", "tiles")


def _three(values: Sequence[int], missing: int = 0) -> tuple[int, ...]:
    return (*values, *[missing] * (3 - len(values)))


def _windows(problem: Problem, name: str) -> Sequence[Window]:
    return [Window(problem.extra_keys, 1, 1, 1, False)] if "extra" in name else problem.windows


def _unit(problem: Problem, name: str) -> int:
    """In elements, of the offsets at which tiles are loaded. A map counts them in 31 bits."""
    if not uses_tma(problem):
        return packing.access_bytes(problem) // 2
    batch, *grid, head, _ = problem[name].steps
    groups = (
        step * (w.dilation > 1) for w, step in zip(_windows(problem, name), grid, strict=True)
    )
    unit: int = lift(max, lift(gcd, batch, head, *groups), ALIGNMENT // 2)
    return unit


def tensor_map(problem: Problem, name: str, tile: Sides, pointer: int) -> TensorMap:
    """A map has five axes at most. So its last runs over images, heads and dilation groups."""
    x, windows = problem[name], _windows(problem, name)
    batch, *grid, head, _ = x.steps
    axes = list(zip(windows, grid, strict=True))[::-1]
    groups = sum((window.dilation - 1) * step for window, step in axes)
    last = (problem.batches - 1) * batch + (x.shape[-2] - 1) * head + groups
    lengths = _three([window.group_length() for window, _ in axes], 1)
    box, unit = (prod(tile),) if "extra" in name else tile[::-1], _unit(problem, name)
    return TensorMap(
        pointer,
        x.dtype,
        sizes=(x.shape[-1], *lengths, last // unit + 1),
        strides=(*_three([window.dilation * step for window, step in axes]), unit),
        box=(min(round_up(int(x.shape[-1]), 16), SWIZZLE_BYTES // 2), *_three(box, 1), 1),
    )


def fits_a_map(problem: Problem, name: str) -> bool:
    x = tensor_map(problem, name, (), 0)
    return all(n <= MAX_SIZE for n in x.sizes) and all(
        n <= MAX_STRIDE_BYTES // 2 for n in x.strides
    )


def strides(problem: Problem, name: str, unit: int = 1) -> dict[str, Any]:
    """A `Strides`, which is all zeros for a tensor that is not there."""
    x, rank = problem.tensors.get(name), len(_windows(problem, name))
    batch, *grid, head = (*x.steps, 0)[: rank + 2] if x and all(x.shape) else (0, 0)
    return {"batch": batch // unit, "head": head // unit, "axes": _three([n // unit for n in grid])}


def tile_strides(problem: Problem, name: str) -> dict[str, Any]:
    return strides(problem, name, _unit(problem, name) if problem.operands[name] else 1)


def bias_table(problem: Problem) -> dict[str, Any]:
    if not (rpb := problem.operands["rpb"]):
        return {"head": 0, "axes": (0, 0, 0), "last": 0}
    head, *axes = steps = [step * rpb.dtype.itemsize for step in rpb.steps]
    last = sum((size - 1) * step for size, step in zip(rpb.shape, steps, strict=True))
    return {"head": head, "axes": _three(axes), "last": last}


def bias_fields(problem: Problem) -> list[Field]:
    table = bias_table(problem)
    return i32(rpb={x: table[x] for x in ("head", "axes")}) + u32(rpb={"last": table["last"]})


def maps_if_used(problem: Problem, maps: Iterable[TensorMap], result: int) -> tuple[TensorMap, ...]:
    """Else placeholders, as the driver may refuse these. They point to the `result`, which is
    aligned."""
    unused = TensorMap(result, torch.float16, (64,) * 5, (64,) * 4, (64, 1, 1, 1, 1))
    return tuple(x if uses_tma(problem) else unused for x in maps)


def token_bytes(problem: Problem) -> int:
    """In shared memory, of any tensor."""
    return 2 * padded_dim(problem)


def work_tiles(problem: Problem, tiling: Tiling, owns_keys: bool = False) -> int:
    groups = prod(window.dilation for window in problem.windows)
    tiles = prod(map(Window.tiles, problem.windows, tiling.own))
    return problem.batches * (problem.key_heads if owns_keys else problem.heads) * groups * tiles


def needs_tile_counter(problem: Problem, tiles: int, steps: float) -> bool:
    sms, least = gpu(problem).sm_count, tuning(problem.gpu, "sm90_attention").dynamic_steps
    return bool(tiles > sms and tiles * steps >= least * sms)


def stages(
    problem: Problem, settings: Mapping[str, Any], fixed_bytes: int, stage_bytes: int
) -> dict[str, int]:
    """The settings for as many stages as fit beside the other `fixed_bytes`. This adds what all
    passes keep: barriers, `MaskStorage` and the `Bias`."""
    fixed = fixed_bytes + _SMALL_BYTES + settings["BIASED"] * 4 * (TILE_M + settings["TILE_N"])
    stage = stage_bytes + settings["MASKED"] * 24 + settings["BIASED"] * 32
    count = min(_MOST_STAGES, (gpu(problem).shared_bytes_per_block - fixed) // stage)
    return {"STAGES": count, "SHARED_BYTES": fixed + count * stage}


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
    rpb = None if owns_extra else problem.operands["rpb"]
    return {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "DV": problem.value_dim,
        "ACCESS_BYTES": packing.access_bytes(problem),
        "MASKED": problem.operands["mask"] is not None and not owns_extra,
        "BIASED": rpb is not None,
        "BiasType": rpb.dtype if rpb else torch.float32,
        "BIAS_GRADIENT": "drpb" in problem.outputs and not owns_keys,
        "RANK": rank,
        **border_settings(problem.windows),
        "OWNS_KEYS": owns_keys,
        "OWNS_EXTRA": owns_extra,
        "HAS_EXTRA": has_extra,
        "TILE_N": width,
        "SUFFIX_MASKS": width + 2 * rank - 1 + (width + 1) * has_extra,
    }
