"""The "torch" backend: the definition, in plain differentiable PyTorch."""

import torch

from rafters.core.tracing import guard_or_false


def needs_fp64(scale: float) -> bool:
    """Whether multiplying by `scale` needs float64's range."""
    return scale != 0 and not 2.0**-60 <= abs(scale) <= 2.0**60


def forward(
    x: torch.Tensor, dim: int, scale: float, dtype: torch.dtype, *, log: bool
) -> torch.Tensor:
    logits = x.to(_working_dtype(scale, x.dtype, dtype))
    if scale == 0:
        logits = logits * 0
    elif scale != 1 and not guard_or_false(x.numel() == 0):
        # Subtract the maximum before scaling, and in halves, so that nothing overflows.
        half = logits * (0.5 if scale > 0 else -0.5)
        logits = (half - half.detach().amax(dim, keepdim=True)) * abs(scale) * 2
    y = torch.log_softmax(logits, dim) if log else torch.softmax(logits, dim)
    return y.to(dtype).contiguous()


def backward(
    grad: torch.Tensor, y: torch.Tensor, dim: int, scale: float, dtype: torch.dtype, *, log: bool
) -> torch.Tensor:
    """The gradient of `x`, whose dtype was `dtype`, from the forward's result and its gradient."""
    working = _working_dtype(scale, y.dtype, dtype)
    grad, y = grad.to(working), y.to(working)
    if log:
        result = grad - y.exp() * grad.sum(dim, keepdim=True)
    else:
        result = y * (grad - (grad * y).sum(dim, keepdim=True))
    return (result if scale == 1 else result * scale).to(dtype).contiguous()


def _working_dtype(scale: float, *dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes or needs_fp64(scale) else torch.float32
