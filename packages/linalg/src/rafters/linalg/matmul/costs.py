"""Which of cuBLAS and our kernels is faster, by estimates in microseconds."""

from math import hypot, inf, prod, sqrt

import torch

from rafters.core.device import Feature
from rafters.core.symbolic import lift
from rafters.core.tuning import tuning
from rafters.linalg.matmul import cublas, summation
from rafters.linalg.matmul.cuda import double, schedules, split_tiling, tiling
from rafters.linalg.matmul.cuda.tma import readable, writable
from rafters.linalg.matmul.problem import Problem

_OUTLIER_GROUPS = 32
HOST_BOUND_FMAS = 2**30
"""Under autocast, a 16-bit product of up to so many takes the GPU less time than the host."""


def cublas_is_preferred(problem: Problem) -> bool:
    """Without `wgmma`, ours serve only where PyTorch's switches deny cuBLAS true float32."""
    if problem.gpu is None or problem.empty or problem.dtype == torch.float64:
        return True
    is_cast = problem.autocast and problem.dtype != torch.float32
    if is_cast and prod(problem.shape) * problem.k <= HOST_BOUND_FMAS:
        return True
    if problem.is_float32 and problem.torch_rounds:
        return False
    if not problem.gpu.has(Feature.WGMMA):
        return True
    ours = lift(min, _wgmma(problem), _fp16x3(problem), _bf16x6(problem), _double(problem))
    return bool(ours > tuning(problem.gpu, "matmul").margin * _cublas(problem))


def wgmma_is_preferred(problem: Problem) -> bool:
    return bool(_wgmma(problem) < lift(min, _fp16x3(problem), _bf16x6(problem), _double(problem)))


def fp16x3_is_preferred(problem: Problem) -> bool:
    return bool(_fp16x3(problem) < lift(min, _bf16x6(problem), _double(problem)))


def bf16x6_is_preferred(problem: Problem) -> bool:
    return _bf16x6(problem) < _double(problem)


def _cublas(problem: Problem) -> float:
    """It splits a long K, and has only older kernels for misaligned rows."""
    tuned, matrices = tuning(problem.gpu, "matmul"), problem.matrices.values()
    is_aligned = all(x.has_aligned_rows or x.transposed().has_aligned_rows for x in matrices)
    is_16bit = problem.dtype != torch.float32
    traffic = tuned.cublas_per_mb * problem.megabytes
    millions = prod(problem.shape) * problem.k / 1e6
    if cublas.uses_tensor_cores(problem):
        start, latency, *paces = tuned.cublas_16bit if is_16bit else tuned.cublas_tf32
        pace = paces[not is_aligned]
    else:
        start, latency, pace, thin_start, short_k_start = tuned.cublas_fp32
        is_short_k = is_aligned and problem.k < 64 and prod(problem.shape) > 2**16
        is_thin = min(problem.m, problem.n) <= 16
        start = thin_start if is_thin else short_k_start if is_short_k else start
        writing = tuned.cublas_fp32_writing[not problem.out.has_aligned_rows]
        writing *= lift(min, problem.k / tuned.cublas_fp32_full_k, 1)
        traffic += writing * problem.out.megabytes
        millions *= lift(_padding, lift(min, problem.m, problem.n))
    time: float = start + latency * lift(sqrt, problem.k) + lift(hypot, pace * millions, traffic)
    return time


def _padding(side: int) -> float:
    """cuBLAS's narrowest float32 tiles have 32 rows. For a few it has other kernels."""
    return 32 / side if 4 < side < 32 else 1


def _linear(start_and_slope: list[float], megabytes: float) -> float:
    return start_and_slope[0] + start_and_slope[1] * megabytes


def _wgmma(problem: Problem) -> float:
    if summation.cuda_refusal(problem):
        return inf
    tuned, a, b = tuning(problem.gpu, "matmul"), problem.a, problem.b
    if problem.is_float32:
        if _is_small(problem):
            return inf
        repair = _double(problem) if _is_all_outliers(problem) else 0
        return split_tiling.schedule_for(problem).microseconds + repair
    product = tiling.least_time(problem)
    ragged = 0 if writable(problem.out) else _linear(tuned.strided_store, problem.out.megabytes)
    copies = sum(_linear(tuned.repack, x.megabytes) for x in (a, b) if not readable(x))
    start, per_mb = tuned.wgmma
    time: float = start + copies + lift(hypot, product, per_mb * problem.megabytes) + ragged
    return time


def _fp16x3(problem: Problem) -> float:
    if not problem.is_float32 or _is_small(problem) or summation.cuda_refusal(problem):
        return inf
    time = schedules.of_fp16x3(problem).microseconds
    return 2 * time if _is_all_outliers(problem) else time


def _bf16x6(problem: Problem) -> float:
    if problem.dtype != torch.float32 or _is_small(problem):
        return inf
    time = schedules.of_bf16x6(problem).microseconds
    return 2 * time if _is_all_outliers(problem) else time


def _is_small(problem: Problem) -> bool:
    fmas, k = tuning(problem.gpu, "matmul").least_in_parts
    return bool(problem.k < k and prod(problem.shape) * problem.k <= fmas)


def _is_all_outliers(problem: Problem) -> bool:
    return bool(lift(max, problem.m, problem.n) + problem.out.count <= _OUTLIER_GROUPS)


def _double(problem: Problem) -> float:
    if problem.dtype != torch.float32:
        return inf
    start, *per_mb = tuning(problem.gpu, "matmul").fp64
    writing = per_mb[not problem.out.has_aligned_rows] * problem.out.megabytes
    time: float = start + double.microseconds(problem) + writing
    return time
