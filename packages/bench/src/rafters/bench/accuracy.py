"""The error measure and the tolerance that the benchmarks and the tests share."""

import math

import torch

_CHUNK = 1 << 26  # elements compared at once, to bound the float64 temporaries


def relative_error(result: torch.Tensor, oracle: torch.Tensor) -> float:
    """max abs(error) / max abs(oracle). Infinite if a NaN or an infinity is out of place.

    An oracle value beyond the range of the result's dtype counts as infinite.
    """
    if result.shape != oracle.shape:
        return math.inf
    if result.numel() == 0:
        return 0.0
    error = size = 0.0
    chunks = (x.detach().reshape(-1).split(_CHUNK) for x in (result, oracle))
    for got, exact in zip(*chunks, strict=True):
        rounded = exact.to(got.dtype)
        finite = rounded.isfinite()
        matches = torch.where(
            finite, got.isfinite(), (got == rounded) | got.isnan() & exact.isnan()
        )
        if not matches.all():
            return math.inf
        error = max(error, torch.where(finite, got.double() - exact, 0).abs().max().item())
        size = max(size, torch.where(finite, exact, 0).abs().max().item())
    # Below the smallest normal number, a dtype's error is absolute.
    return error / max(size, torch.finfo(result.dtype).tiny)


def tolerance(torch_error: float, dtype: torch.dtype, *, gradient: bool = False) -> float:
    """The promised bound, given the error of the "torch" backend on the same input."""
    return max((3 if gradient else 2) * torch_error, 4 * torch.finfo(dtype).eps)


def matmul_tolerance(torch_error: float, dtype: torch.dtype, precision: str) -> float:
    """The same for `matmul`. cuBLAS may serve TF32 in float32, so there its error is no guide."""
    if dtype != torch.float32:
        return tolerance(torch_error, dtype)
    return max(torch_error, 3e-7 if precision == "fp32" else 2**-10)
