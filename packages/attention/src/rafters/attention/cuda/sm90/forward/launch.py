"""The launcher of the large-window forward."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from rafters.attention.cuda.sm90 import geometry
from rafters.attention.cuda.sm90.tiling import TILE_M, Tiling, tiling_of
from rafters.attention.problem import Problem
from rafters.core.arguments import f32, i32, i64
from rafters.core.backend import gpu
from rafters.core.launch import CudaLaunch
from rafters.core.plan import TILE_COUNTER
from rafters.core.tensor_map import TensorMap

_INPUTS = ("q", "k", "v", "extra_k", "extra_v")
_SOURCE = Path(__file__).with_name("forward.cu")
_OUTPUT_OFFSET_BYTES = 32


def inputs_of(problem: Problem) -> tuple[str, ...]:
    return _INPUTS if problem.extra_keys else _INPUTS[:3]


def _shared_memory(problem: Problem, settings: Mapping[str, Any]) -> dict[str, int]:
    """The settings that size `SharedStorage` in `storage.cuh`."""
    width = settings["TILE_N"]
    q_in_registers = width <= 128  # wider scores leave no room for them
    mask_bytes, token_bytes = 16 if width <= 128 else 32, 2 * int(problem.dim)
    queries = (1 if q_in_registers else 2) * TILE_M * (token_bytes + _OUTPUT_OFFSET_BYTES)
    fixed = queries + settings["SUFFIX_MASKS"] * mask_bytes
    stage = width * token_bytes + TILE_M * mask_bytes
    return {"Q_IN_REGISTERS": q_in_registers} | geometry.stages(problem, fixed, stage)


def _maps(problem: Problem, tiling: Tiling) -> tuple[TensorMap, ...]:
    """The keys' and values' maps stand in for those of extra keys that are not there."""
    found = [
        geometry.tensor_map(problem, name, tiling.halo if i else tiling.own, i)
        for i, name in enumerate(inputs_of(problem))
    ]
    return (*found, *found[1:])[: len(_INPUTS)]


def forward(problem: Problem) -> list[CudaLaunch]:
    tiling = tiling_of(problem)
    settings = geometry.settings(problem, tiling.width)
    settings["FOLD_SCALE"] = 1e-20 < problem.scale < 1e20  # into the exponent's FMA
    memory = _shared_memory(problem, settings)
    tiles = geometry.work_tiles(problem, tiling)
    is_dynamic = geometry.needs_tile_counter(problem, tiles, tiling.steps)
    pointers = {name: problem.tensors[name] for name in (*_INPUTS, "out", "lse")}
    launch = CudaLaunch(
        gpu(problem),
        _SOURCE,
        "attention_large_forward",
        settings | memory,
        pointers | {"tile_counter": TILE_COUNTER if is_dynamic else None},
        i64(**{name: geometry.strides(problem, name) for name in ("out", "lse")})
        + i32(**{name: geometry.offsets(problem, name) for name in _INPUTS})
        + geometry.fields(problem, tiling, prod(tiling.own), tiles)
        + f32(scale=problem.float32_scale),
        min(tiles, gpu(problem).sm_count),
        geometry.THREADS,
        memory["SHARED_BYTES"],
        maps=_maps(problem, tiling),
    )
    return [launch]
