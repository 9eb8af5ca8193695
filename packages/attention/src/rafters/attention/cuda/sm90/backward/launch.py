"""The launcher of the large-window backward."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.add_parts import add_parts
from rafters.attention.cuda.sm90 import geometry
from rafters.attention.cuda.sm90.tiling import (
    TILE_M,
    WIDTHS,
    Tiling,
    covering_tile,
    padded_dim,
    tiling_of,
)
from rafters.attention.problem import Problem, dense
from rafters.attention.window import Window
from rafters.core.arguments import f32, i64
from rafters.core.backend import gpu
from rafters.core.integers import ceil_div, clamp, round_up
from rafters.core.launch import CudaLaunch, Launch
from rafters.core.layout import TensorSpec
from rafters.core.plan import Zeroed
from rafters.core.symbolic import lift, unpacked

_SOURCE = Path(__file__).with_name("backward.cu")
_QUERIES, _KEYS, _EXTRA = ("q", "grad"), ("k", "v"), ("extra_k", "extra_v")
_PER_QUERY = ("lse", "grad_lse", "statistics")
_TILE_COUNTERS = Zeroed.contiguous("tile_counters", torch.int32, (2,))
_TILE_REGISTERS = 192  # of a consumer thread, for its accumulators and own tokens
_MASK_BYTES, _QUERY_BYTES = 16, 12
_WAVES, _LEAST_STEPS = 4, 8  # limits on cutting the extra keys' sums into parts


class _Pass(NamedTuple):
    own: tuple[str, str]
    gradients: tuple[str, ...]
    tiling: Tiling
    work_tiles: int
    parts: Sequence[TensorSpec | None] = (None, None)


def readable(problem: Problem) -> tuple[Problem, list[packing.Copy]]:
    """With copies of the output and of its gradient, if TMA cannot read them in place."""
    names = (
        name
        for name in ("grad", "out")
        if not (packing.are_packed(problem, name) and geometry.fits_a_map(problem, name))
    )
    return packing.packed(problem, names)


def backward(problem: Problem) -> list[Launch]:
    problem, copies = readable(problem)
    # A `Statistics` has 8 bytes. Heads come first, so that a halo tile's share cache lines.
    statistics = dense("statistics", torch.int64, (*problem["lse"].shape, 1), heads_first=True)
    problem = problem.with_scratch(statistics)
    queries, keys = tiling_of(problem, "dq"), tiling_of(problem, "dkdv")
    passes = (
        _Pass(_QUERIES, ("dq",), queries, geometry.work_tiles(problem, queries)),
        _Pass(_KEYS, ("dk", "dv"), keys, geometry.work_tiles(problem, keys, owns_keys=True)),
    )
    if "drpb" in problem.outputs:
        per_head = lift(
            clamp, gpu(problem).sm_count // problem.heads, 1, passes[0].work_tiles // problem.heads
        )
        parts = TensorSpec.contiguous(
            "drpb_parts", torch.float32, (per_head, *problem["rpb"].shape)
        )
        problem = problem.with_scratch(parts)
    launches: list[Launch] = [*copies, *(_launch(problem, x) for x in passes)]
    if "drpb" in problem.outputs:
        launches.append(add_parts(problem, parts, "drpb"))
    if problem.extra_keys:
        # The copies and the partial sums together take no more memory than dQ in float32.
        copied = sum(prod(copy.tensors[1].shape) for copy in copies)
        launches += _extra_gradients(problem, prod(problem["q"].shape) - copied // 2)
    return launches


def _extra_gradients(problem: Problem, most_floats: int) -> list[CudaLaunch]:
    """Every query adds to them. Where that would leave SMs idle, the grid is cut into boxes, each
    with a partial sum in float32."""
    windows = tuple(Window(w.length, 1, 1, 1, False) for w in problem.windows)
    problem = replace(problem, windows=windows)
    width, gradients = WIDTHS["dkdv"][padded_dim(problem)][-1], ("dextra_k", "dextra_v")
    halo, lengths = covering_tile(problem, width), tuple(w.length for w in windows)
    tiles = problem.batches * problem.key_heads * ceil_div(problem.extra_keys, TILE_M)
    steps = problem.gqa_group * prod(map(ceil_div, lengths, halo))
    limits = _WAVES * gpu(problem).sm_count // tiles, steps // _LEAST_STEPS
    most = lift(min, *limits, most_floats // sum(prod(problem[x].shape) for x in _EXTRA))
    sides = unpacked(lift(_cut, lengths, halo, most))
    count = prod(map(ceil_div, lengths, sides))
    whole = _Pass(_EXTRA, gradients, Tiling(sides, halo, width, steps=0), tiles * count)
    if count == 1:
        return [_launch(problem, whole)]
    shapes = {name: (count, *problem.outputs[name].shape) for name in gradients}
    parts = [TensorSpec.contiguous(f"{x}_parts", torch.float32, shapes[x]) for x in gradients]
    return [
        _launch(problem, whole._replace(parts=parts)),
        *map(partial(add_parts, problem), parts, gradients),
    ]


def _cut(lengths: Sequence[int], tile: Sequence[int], most: int) -> tuple[int, ...]:
    """The sides of boxes of whole tiles, of which at most so many cover the grid."""
    sides = []
    for length, side in zip(lengths, tile, strict=True):
        tiles = ceil_div(length, side)
        sides.append(side * ceil_div(tiles, clamp(most, 1, tiles)))
        most //= ceil_div(length, sides[-1])
    return tuple(sides)


def _arrays(**arrays: Sequence[TensorSpec | None]) -> dict[str, TensorSpec | None]:
    return {f"{name}[{i}]": x for name, array in arrays.items() for i, x in enumerate(array)}


def _resources(problem: Problem, settings: Mapping[str, Any]) -> dict[str, int]:
    """The settings that share out registers, and that size `SharedStorage` in `storage.cuh`."""
    dim, width, owns_keys = padded_dim(problem), settings["TILE_N"], settings["OWNS_KEYS"]
    gradients, statistics = 1 + owns_keys, 24 * width
    spare = 0 if owns_keys else _TILE_REGISTERS - dim // 2 - width
    # With as many fragments of Q as of dS, the ptxas of CUDA 13.0 gives both the same registers.
    spare *= round_up(problem.dim, 16) != width
    fixed = TILE_M * (4 * dim + 16 * gradients) + settings["SUFFIX_MASKS"] * _MASK_BYTES
    fixed += 0 if owns_keys else TILE_M * _QUERY_BYTES + statistics
    fixed += TILE_M * (2 * (width + 8) * settings["BIAS_GRADIENT"] + 2 * settings["MASKED"])
    stage = 4 * width * dim + TILE_M * _MASK_BYTES + statistics * owns_keys
    return {"OWN_IN_REGISTERS": min(2, spare // (dim // 4))} | geometry.stages(
        problem, settings, fixed, stage
    )


def _launch(problem: Problem, which: _Pass) -> CudaLaunch:
    tiling, owns_keys, owns_extra = which.tiling, which.own != _QUERIES, which.own == _EXTRA
    settings = geometry.settings(problem, tiling.width, owns_keys, owns_extra)
    resources = _resources(problem, settings)
    own_tile, halo = (TILE_M,) if owns_extra else tiling.own, _QUERIES if owns_keys else _KEYS
    # Other tensors stand in for those that a pass lacks: extra keys, the output, a second gradient.
    read = {"own": which.own, "halo": halo, "extra": _EXTRA if settings["HAS_EXTRA"] else halo}
    out, gradients = which.own[0] if owns_keys else "out", (which.gradients * 2)[:2]
    tiles = own_tile, own_tile, *[tiling.halo] * 4, own_tile
    mapped = zip((*read["own"], *halo, *read["extra"], out), tiles, strict=True)
    strides = [geometry.strides(problem, name) for name in gradients]
    if owns_extra:  # the second axis is that of the parts
        sizes = (prod(problem[name].shape) for name in _EXTRA)
        strides = [x | {"axes": (x["axes"][0], n, 0)} for x, n in zip(strides, sizes, strict=True)]
    steps = tiling.steps * (problem.gqa_group if owns_keys else 1)
    is_dynamic = not owns_extra and geometry.needs_tile_counter(problem, which.work_tiles, steps)
    blocks, drpb_parts = min(which.work_tiles, gpu(problem).sm_count), None
    if settings["BIAS_GRADIENT"]:  # a block keeps to one head, and its sums to one order
        drpb_parts = problem["drpb_parts"]
        blocks, is_dynamic = prod(drpb_parts.shape[:2]), False
    pointers = (
        _arrays(**{role: [problem[x] for x in pair] for role, pair in read.items()})
        | {"out": problem[out], **{x: problem.operands[x] for x in ("mask", "rpb", *_PER_QUERY)}}
        | _arrays(gradients=[problem.outputs[name] for name in gradients], parts=which.parts)
        | {"drpb_parts": drpb_parts, "tile_counters": _TILE_COUNTERS if is_dynamic else None}
    )
    tile_strides = {role: [geometry.tile_strides(problem, x) for x in read[role]] for role in read}
    maps = (geometry.tensor_map(problem, *pair, i) for i, pair in enumerate(mapped))
    return CudaLaunch(
        gpu(problem),
        _SOURCE,
        "attention_large_backward",
        settings | resources,
        pointers,
        i64(gradients=strides, **{name: geometry.strides(problem, name) for name in _PER_QUERY})
        + i64(**tile_strides)
        + i64(out=geometry.tile_strides(problem, out), mask=geometry.strides(problem, "mask"))
        + geometry.bias_fields(problem)
        + geometry.fields(problem, tiling, prod(own_tile), which.work_tiles)
        + f32(scale=problem.float32_scale),
        blocks,
        geometry.THREADS,
        resources["SHARED_BYTES"],
        maps=geometry.maps_if_used(problem, maps, [*pointers].index("gradients[0]")),
    )
