"""Launches wgmma.cu, and merge.cu after a forward."""

from dataclasses import dataclass
from pathlib import Path

import torch

from rafters.core.arguments import i64, u32
from rafters.core.backend import BaseProblem, gpu, missing_feature
from rafters.core.compiler import Setting
from rafters.core.device import WARP, Feature
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift
from rafters.core.tensor_map import ALIGNMENT, SWIZZLE_BYTES, TensorMap
from rafters.core.tuning import tuning
from rafters.softmax.loss.cuda.launch import logit_fields
from rafters.softmax.loss.options import Options
from rafters.softmax.loss.problem import constants

POINTERS = ("x", "layer_weight", "out", "bias", "weight", "target", "statistics", "grad")
LARGEST_SIZE = 2**23  # so that the tiles can be numbered in 32 bits

_TILE_M, _TILE_N, _TILE_K, _CLUSTER, _STAGES, _WARP_ROWS = 128, 256, 64, 2, 4, 16
_SHARED_BYTES = (_STAGES * (_TILE_M + _TILE_N) + 2 * _TILE_M) * SWIZZLE_BYTES + 1024
_MERGE_THREADS, _QUAD = 256, 4


@dataclass(frozen=True)
class Problem(BaseProblem):
    options: Options
    tensors: dict[str, TensorSpec]  # those of POINTERS that it has. `weight` is the classes'.


def refusal(problem: BaseProblem, weight: TensorSpec) -> str | None:
    """Of a layer with this weight, in any layout."""
    if weight.dtype.itemsize != 2:
        return f"it takes float16 and bfloat16, not {weight.dtype}"
    if not all(0 < n <= LARGEST_SIZE for n in weight.shape):
        return f"it takes 1 to {LARGEST_SIZE} classes and features, not {weight.shape}"
    return missing_feature(problem, Feature.WGMMA)


def is_mappable(x: TensorSpec) -> bool:
    """Whether TMA takes the matrix where it lies."""
    pitch, step = x.strides
    is_aligned = x.misalignment == 0 and pitch * x.dtype.itemsize % ALIGNMENT == 0
    return is_aligned and step == 1 and pitch >= x.shape[1]


def layout_refusal(problem: Problem) -> str | None:
    if problem.tensors["x"].shape[0] > LARGEST_SIZE:
        return f"it takes up to {LARGEST_SIZE} rows"
    for name, x in problem.tensors.items():
        if not (is_mappable(x) if name in POINTERS[:3] else name == "weight" or x.is_contiguous):
            return f"it cannot take {name} with strides {x.strides} at that address"
    return None


def _map(problem: Problem, name: str, rows: int) -> TensorMap:
    """Stores move whole 16 bytes, so the pitch of `out` must leave room for them."""
    x = problem.tensors[name]
    sizes, pitch = (x.shape[1], x.shape[0], 1), x.strides[0]
    return TensorMap(POINTERS.index(name), x.dtype, sizes, (pitch, pitch), (_TILE_K, rows, 1))


def launches(problem: Problem) -> list[CudaLaunch]:
    tensors, options, tuned = problem.tensors, problem.options, tuning(problem.gpu, "loss")
    (rows, features), classes = tensors["x"].shape, tensors["layer_weight"].shape[0]
    is_forward, weight = "out" not in tensors, tensors.get("weight")
    row_tiles, column_tiles = ceil_div(rows, _TILE_M * _CLUSTER), ceil_div(classes, _TILE_N)
    clusters = gpu(problem).sm_count // _CLUSTER
    # Each run leaves a partial for each row. So runs are as long as still fill many waves.
    run_tiles = lift(max, row_tiles * column_tiles // (clusters * tuned.waves), 1)
    run_tiles = lift(min, run_tiles, column_tiles) if is_forward else 1
    runs = ceil_div(column_tiles, run_tiles)
    partials = TensorSpec.contiguous("partials", torch.float32, (runs, rows, 4))
    pointers = {x: tensors.get(x) for x in POINTERS} | {
        "partials": partials if is_forward else None
    }
    settings: dict[str, Setting] = {
        **constants("logit_statistics", options, is_forward, not is_forward),
        "T": tensors["x"].dtype,
        "Index": tensors["target"].dtype,
        "Weight": weight.dtype if weight else torch.float32,
        "WEIGHTED": weight is not None,
        "LANES": _QUAD,
        "CLUSTER": _CLUSTER,
    }
    # The epilogue takes a step of K for each box of a tile. Beyond K, TMA reads zeros.
    k_tiles = lift(max, ceil_div(features, _TILE_K), _TILE_N // _TILE_K)
    fields = (
        i64(first_class=options.first_class, ignore_index=options.ignore_index)
        + i64(weight_stride=weight.strides[0] if weight else 0)
        + logit_fields(options)
        + u32(rows=rows, classes=classes, k_tiles=k_tiles, row_tiles=row_tiles)
        + u32(runs=runs, run_tiles=run_tiles)
        + u32(group_m=lift(min, tuned.raster_rows // (_TILE_M * _CLUSTER), row_tiles))
    )
    tile = {"TILE_M": _TILE_M, "TILE_N": _TILE_N, "STAGES": _STAGES, "SHARED_BYTES": _SHARED_BYTES}
    x = _map(problem, "x", _TILE_M)
    layer_weight = _map(problem, "layer_weight", _TILE_N // _CLUSTER)
    product = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("wgmma.cu"),
        "loss_wgmma",
        settings | tile | {"HAS_BIAS": "bias" in tensors},
        pointers,
        fields,
        blocks=lift(min, row_tiles * runs, clusters) * _CLUSTER,
        threads=(_TILE_M // _WARP_ROWS + 4) * WARP,
        shared_bytes=_SHARED_BYTES,
        cluster=_CLUSTER,
        maps=(x, layer_weight, x if is_forward else _map(problem, "out", _WARP_ROWS)),
    )
    if not is_forward:
        return [product]
    merge = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("merge.cu"),
        "loss_merge",
        settings | {"LANES": WARP},
        pointers,
        fields,
        blocks=ceil_div(rows * WARP, _MERGE_THREADS),
        threads=_MERGE_THREADS,
    )
    return [product, merge]
