"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from functools import partial
from typing import Any

import torch

from rafters.core.backend import Backend, imported_on_use, kernel_row, missing_feature
from rafters.core.device import MAX_BLOCKS, Feature
from rafters.linalg.matmul import costs, cublas, summation
from rafters.linalg.matmul.cuda import bf16x6, double, fp16x3, tiled, wgmma
from rafters.linalg.matmul.problem import Problem


def _too_many_tiles(problem: Problem) -> str | None:
    if (tiles := problem.tiles(double.TILE, double.TILE)) > MAX_BLOCKS:
        return f"it takes up to {MAX_BLOCKS} tiles of the result, not {tiles}"
    return None


def _only_float32(problem: Problem) -> str | None:
    return None if problem.dtype == torch.float32 else f"it takes float32, not {problem.dtype}"


def _kernel(name: str, launches: Any, *refusals: Any, **preferred: Any) -> Backend[Problem]:
    return kernel_row(name, launches, *refusals, _too_many_tiles, **preferred)


_triton = partial(imported_on_use, "rafters.linalg.matmul.triton.launch")

TABLE = (
    Backend("torch", cublas.plan, preferred=costs.cublas_is_preferred),
    _kernel(
        "cuda.wgmma",
        wgmma.launches,
        lambda p: missing_feature(p, Feature.WGMMA, Feature.TMA, Feature.CLUSTERS),
        summation.cuda_refusal,
        wgmma.refusal,
        preferred=costs.wgmma_is_preferred,
    ),
    _kernel(
        "cuda.fp16x3",
        fp16x3.launches,
        lambda p: missing_feature(p, Feature.WGMMA, Feature.TMA, Feature.CLUSTERS),
        _only_float32,
        summation.cuda_refusal,
        wgmma.refusal,
        preferred=costs.fp16x3_is_preferred,
    ),
    _kernel(
        "cuda.bf16x6",
        bf16x6.launches,
        lambda p: missing_feature(p, Feature.WGMMA, Feature.TMA),
        _only_float32,
        wgmma.refusal,
        preferred=costs.bf16x6_is_preferred,
    ),
    _kernel(
        "cuda.double",
        double.launches,
        lambda p: missing_feature(p, Feature.FP64_MMA),
        _only_float32,
    ),
    _kernel("triton.mma", _triton("on_tensor_cores"), summation.triton_refusal),
    _kernel("cuda.tiled", tiled.launches),
    _kernel("triton.double", _triton("in_double"), _only_float32),
)
