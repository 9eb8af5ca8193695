"""What the CUDA launchers share: the host's side of gemm.cuh."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rafters.core.arguments import i64
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.linalg.matmul.problem import Matrices, Problem

STRIDED, K_MAJOR, MN_MAJOR = range(3)
_NO_BIAS, _BIAS_BY_COLUMN, _BIAS_BY_ROW = range(3)


def launch(
    problem: Problem,
    name: str,
    settings: Mapping[str, Setting],
    pointers: Mapping[str, TensorSpec | None],
    fields: dict[str, Any],
    **options: Any,
) -> CudaLaunch:
    """Of `name`.cu. Every field of its `Arguments` is an i64, and `options` are `CudaLaunch`'s."""
    source, kernel = Path(__file__).with_name(f"{name}.cu"), f"matmul_{name}"
    bias = problem.bias if "bias" in pointers else None
    axis = _NO_BIAS if bias is None else _BIAS_BY_ROW if bias.row_stride else _BIAS_BY_COLUMN
    settings = {
        "AXES": len(problem.out.batch_sizes),
        "SPLITS_K": problem.last_k is not None,
        "BIAS_AXIS": axis,
        "Bias": bias.dtype if bias else torch.float32,
        **settings,
    }
    return CudaLaunch(gpu(problem), source, kernel, settings, pointers, i64(**fields), **options)


def layout_of(x: Matrices) -> int:
    if x.dtype != torch.float32:
        return STRIDED
    if x.has_aligned_rows and x.columns > 1:
        return K_MAJOR
    return MN_MAJOR if x.transposed().has_aligned_rows else STRIDED


def is_mn_major(x: Matrices) -> bool:
    row, column = x.steps[-2:]
    return row == 1 or 0 < row < column


def is_packed(x: Matrices) -> bool:
    """Whether an operand can be copied 16 bytes at a time."""
    return (x.transposed() if is_mn_major(x) else x).is_packed


def strides(x: Matrices) -> dict[str, Any]:
    """The fields of a `Strides`."""
    return {"row": x.row_stride, "column": x.column_stride, "batch": x.batch_strides}


def gemm(problem: Problem) -> dict[str, Any]:
    """The fields of a `Gemm`."""
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "last_k": problem.last_k or 0}
    matrices = {name: strides(x) for name, x in problem.matrices.items()}
    bias_stride = sum(problem.bias.strides) if problem.bias else 0
    return {**sizes, "batch": problem.out.batch_sizes, **matrices, "bias_stride": bias_stride}
