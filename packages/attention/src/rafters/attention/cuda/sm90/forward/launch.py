"""The launcher of the large-window forward."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import torch

from rafters.attention.cuda.sm90 import geometry
from rafters.attention.cuda.sm90.tiling import TILE_M, Tiling, tiling_of, uses_tma
from rafters.attention.problem import Problem
from rafters.core.arguments import f32, i32, i64, u32
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.plan import TILE_COUNTER
from rafters.core.tensor_map import TensorMap

_INPUTS = ("q", "k", "v", "extra_k", "extra_v")
_SOURCE = Path(__file__).with_name("forward.cu")
_OUTPUT_OFFSET_BYTES = 32
_HIDDEN_FLAGS = TensorSpec.contiguous("hidden_flags", torch.int32, (4 * WARP,))


def inputs_of(problem: Problem) -> tuple[str, ...]:
    return _INPUTS if problem.extra_keys else _INPUTS[:3]


def _shared_memory(problem: Problem, settings: Mapping[str, Any]) -> dict[str, int]:
    """The settings that size `SharedStorage` in `storage.cuh`."""
    width = settings["TILE_N"]
    q_in_registers = width <= 128  # wider scores leave no room for them
    mask_bytes, token_bytes = 16 if width <= 128 else 32, geometry.token_bytes(problem)
    queries = (1 if q_in_registers else 2) * TILE_M * (token_bytes + _OUTPUT_OFFSET_BYTES)
    fixed = queries + settings["SUFFIX_MASKS"] * mask_bytes
    stage = width * token_bytes + TILE_M * mask_bytes
    return {"Q_IN_REGISTERS": q_in_registers} | geometry.stages(problem, settings, fixed, stage)


def _maps(problem: Problem, tiling: Tiling) -> tuple[TensorMap, ...]:
    """The keys' and values' maps stand in for those of extra keys that are not there."""
    found = [
        geometry.tensor_map(problem, name, tiling.halo if i else tiling.own, i)
        for i, name in enumerate(inputs_of(problem))
    ]
    return (*found, *found[1:])[: len(_INPUTS)]


def _scan(problem: Problem) -> CudaLaunch:
    lengths = tuple(window.length for window in problem.windows)
    return CudaLaunch(
        gpu(problem),
        _SOURCE.with_name("hidden_values.cu"),
        "attention_hidden_values",
        {"T": problem["v"].dtype, "DV": problem.value_dim, "RANK": len(lengths)},
        {"v": problem["v"], "mask": problem["mask"], "flags": _HIDDEN_FLAGS},
        i64(**{name: geometry.strides(problem, name) for name in ("v", "mask")})
        + i32(lengths=(*lengths, 1, 1)[:3], heads=problem.key_heads)
        + u32(tokens=problem.batches * prod(lengths)),
        blocks=_HIDDEN_FLAGS.shape[0],
        threads=1024,
    )


def forward(problem: Problem) -> list[CudaLaunch]:
    tiling = tiling_of(problem)
    settings = geometry.settings(problem, tiling.width)
    # The scale may be folded into the exponent's FMA.
    settings["FOLD_SCALE"] = not settings["BIASED"] and 1e-20 < problem.scale < 1e20
    memory = _shared_memory(problem, settings)
    tiles = geometry.work_tiles(problem, tiling)
    is_dynamic = geometry.needs_tile_counter(problem, tiles, tiling.steps)
    pointers = {name: problem.tensors[name] for name in (*_INPUTS, "mask", "rpb", "out", "lse")}
    is_scanned = settings["MASKED"] and uses_tma(problem)
    launch = CudaLaunch(
        gpu(problem),
        _SOURCE,
        "attention_large_forward",
        settings | memory,
        pointers
        | {"hidden_flags": _HIDDEN_FLAGS if is_scanned else None}
        | {"tile_counter": TILE_COUNTER if is_dynamic else None},
        i64(**{name: geometry.tile_strides(problem, name) for name in _INPUTS})
        + i64(**{name: geometry.strides(problem, name) for name in ("mask", "out", "lse")})
        + geometry.bias_fields(problem)
        + geometry.fields(problem, tiling, prod(tiling.own), tiles)
        + f32(scale=problem.float32_scale),
        min(tiles, gpu(problem).sm_count),
        geometry.THREADS,
        memory["SHARED_BYTES"],
        maps=geometry.maps_if_used(problem, _maps(problem, tiling), [*pointers].index("out")),
    )
    return [_scan(problem), launch] if is_scanned else [launch]
