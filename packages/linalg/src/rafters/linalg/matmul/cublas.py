"""The "torch" backend: cuBLAS on a GPU.

PyTorch asks cuBLAS for TF32 only under its global switch, which belongs to the user. So for
`precision="tf32"` this calls the library itself, with PyTorch's handle, stream and workspace. So it
does for a float32 result of 16-bit operands.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rafters.core.driver import ensure_context
from rafters.core.launch import BoundLaunch
from rafters.core.layout import TensorSpec
from rafters.core.plan import Plan
from rafters.linalg.matmul.problem import LINEAR_INPUTS, Matrices, Problem

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_IN_FLOAT32, _IN_TF32, _DEFAULT_ALGORITHM = 68, 77, -1
_LARGEST_SIZE = 2**31 - 1
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


def plan(problem: Problem) -> Plan | Callable[..., Any] | None:
    is_16bit = problem.dtype != torch.float32
    if (is_16bit or not problem.torch_rounds) and _can_call_directly(problem):
        return Plan(problem.device, problem.inputs, problem.results, [_Gemm(problem)])
    needs_care = problem.autocast or (problem.is_float32 and problem.torch_rounds)
    if needs_care or not (problem.gpu and problem.results) or problem.out.dtype != problem.dtype:
        return None
    if problem.inputs != LINEAR_INPUTS:
        return torch.mm if problem.ranks == (2, 2) else None
    return _linear if problem.ranks[1] == 2 else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Unless `x` is a matrix, PyTorch returns a view, which a caller could not write to."""
    result = torch.nn.functional.linear(x, weight, bias).contiguous()
    return result if x.ndim == 2 else result.detach()


def uses_tensor_cores(problem: Problem) -> bool:
    if problem.dtype != torch.float32 and problem.out.dtype == problem.dtype:
        return True
    return not problem.is_float32 and (problem.torch_rounds or _can_call_directly(problem))


def _can_call_directly(problem: Problem) -> bool:
    """Whether it has a float32 result from the tensor cores, and cuBLAS can work in place."""
    if problem.gpu is None or problem.empty or problem.is_float32:
        return False
    return (
        problem.out.dtype == torch.float32
        and len(problem.out.batch_sizes) == 1
        and max(problem.m, problem.n, problem.k, problem.out.count) <= _LARGEST_SIZE
        and _leading(problem.out) is not None
        and all(_leading(x) or _leading(x.transposed()) for x in (problem.a, problem.b))
        and _gemm() is not None
    )


def _leading(x: Matrices) -> int | None:
    """cuBLAS's leading dimension, if the rows are contiguous and do not overlap."""
    stride = x.row_stride if x.rows > 1 else x.columns
    is_contiguous = x.column_stride == 1 or x.columns == 1
    return stride if is_contiguous and x.columns <= stride <= _LARGEST_SIZE else None


@dataclass(frozen=True)
class _Gemm:
    problem: Problem

    @property
    def tensors(self) -> list[TensorSpec | None]:
        return [*self.problem.pointers.values()]

    def bind(self) -> BoundLaunch:
        """cuBLAS is column-major, so it is asked for the transposed product."""
        problem, gemm, device = self.problem, _gemm(), self.problem.device.index
        transposes = (int(bool(_leading(problem.b))), int(not _leading(problem.a)))
        layouts = (
            (_TYPES[x.dtype], _leading(x) or _leading(x.transposed()), x.batch_strides[0])
            for x in (problem.a, problem.b, problem.out)
        )
        one, zero = ctypes.addressof(_ONE), ctypes.addressof(_ZERO)
        compute = _IN_TF32 if problem.dtype == torch.float32 else _IN_FLOAT32

        def run(sizes: Any, tensors: tuple[Any, ...]) -> None:
            (shape, of_a, of_b, of_out, count), (a, b, bias, out) = sizes, tensors
            if bias is not None:
                out.copy_(bias.detach() if out.ndim else bias.detach().view(()))
            beta = zero if bias is None else one
            ensure_context(device)
            operands = (one, b.data_ptr(), *of_b, a.data_ptr(), *of_a, beta, out.data_ptr())
            rest = (*of_out, count, compute, _DEFAULT_ALGORITHM)
            if status := gemm(torch.cuda.current_blas_handle(), *shape, *operands, *rest):
                raise RuntimeError(f"cuBLAS reported status {status}")

        shape = (*transposes, problem.n, problem.m, problem.k)
        return BoundLaunch(run, (shape, *layouts, problem.out.count))


@functools.cache
def _gemm() -> Any:
    """From the copy of cuBLAS that PyTorch loaded; None if it is linked in statically."""
    major = str(torch.version.cuda).partition(".")[0]
    try:
        gemm = ctypes.CDLL(f"libcublas.so.{major}", os.RTLD_NOLOAD).cublasGemmStridedBatchedEx
    except (OSError, AttributeError):
        return None
    address, number = ctypes.c_void_p, ctypes.c_int
    matrix: list[Any] = [address, number, number, ctypes.c_longlong]
    gemm.argtypes = [address, *[number] * 5, address, *matrix * 2, address, *matrix, *[number] * 3]
    return gemm
