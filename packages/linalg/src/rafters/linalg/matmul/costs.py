"""Which of cuBLAS and our kernels is faster on Hopper, by estimates in microseconds.

Their constants are fitted to an H100's times on some thousand random shapes. Four in five estimates
are within about a quarter of the time, so a close call goes to cuBLAS.
"""

from math import hypot, inf, prod, sqrt

import torch

from rafters.linalg.matmul import cublas, summation
from rafters.linalg.matmul.cuda import double, tuning
from rafters.linalg.matmul.cuda.boxes import readable, writable
from rafters.linalg.matmul.problem import Problem

_MARGIN = 0.85
_CROWD = 32


def cublas_is_fastest(problem: Problem) -> bool:
    """On other GPUs, ours serve only where PyTorch's switches deny it true float32."""
    if problem.gpu is None or problem.empty or problem.dtype == torch.float64:
        return True
    if problem.is_float32 and problem.torch_rounds:
        return False
    ours = min(_wgmma(problem), _double(problem)) if problem.gpu.is_hopper else inf
    return ours > _MARGIN * _cublas(problem)


def wgmma_beats_double(problem: Problem) -> bool:
    return _wgmma(problem) < _double(problem)


def _cublas(problem: Problem) -> float:
    """It cuts a long depth into parts, and has only older kernels for misaligned lines."""
    is_aligned = all(
        x.has_aligned_lines or x.transposed().has_aligned_lines
        for x in (problem.a, problem.b, problem.out)
    )
    if problem.dtype != torch.float32:
        start, latency, pace = 1.95, 0.04, 0.0021 if is_aligned else 0.01
    elif cublas.takes_tf32(problem):
        start, latency, pace = 3.3, 0.05, 0.0048 if is_aligned else 0.015
    else:
        is_thin = min(problem.rows, problem.columns) <= 16
        is_shallow = is_aligned and problem.depth < 64 and prod(problem.shape) > 2**16
        start, latency, pace = 1.7 if is_thin else 2.2 if is_shallow else 3, 0.13, 0.046
    millions = prod(problem.shape) * problem.depth / 1e6
    return start + latency * sqrt(problem.depth) + hypot(pace * millions, 0.37 * problem.megabytes)


def _wgmma(problem: Problem) -> float:
    if summation.refusal(problem):
        return inf
    product = tuning.microseconds(problem, tuning.tile_for(problem))
    ragged = 0 if writable(problem.out) else 1 + 0.7 * problem.out.megabytes
    if problem.is_float32:
        is_all_leaders = max(problem.rows, problem.columns) + problem.out.count <= _CROWD
        split = 4.3 + 0.82 * (problem.a.megabytes + problem.b.megabytes)
        return split + product + ragged + (_double(problem) if is_all_leaders else 0)
    copies = sum(1.35 + 0.7 * x.megabytes for x in (problem.a, problem.b) if not readable(x))
    return 1.45 + copies + hypot(product, 0.38 * problem.megabytes) + ragged


def _double(problem: Problem) -> float:
    if problem.dtype != torch.float32:
        return inf
    writing = (0.4 if problem.out.has_aligned_lines else 2.5) * problem.out.megabytes
    return 1.8 + double.microseconds(problem) + writing
