"""The softmax oracle, and checks of one forward or backward kernel against it."""

import torch

from harness import assert_accurate, on_backend, poison_next
from rafters.core import backends
from rafters.softmax import log_softmax, softmax
from rafters.softmax.ops import LOG_SOFTMAX_BACKWARD, SOFTMAX_BACKWARD

FORWARD = [on_backend(name) for name in backends("softmax")]
BACKWARD = [on_backend(name) for name in backends("softmax_backward")]

# Widths that a kernel serves in every dtype, layout and direction. The others have no limit.
_WIDEST = {
    "cuda.tile": 128,
    "cuda.warp": 256,
    "cuda.block": 8192,
    "cuda.cluster": 131_072,
    "cuda.grid": 1 << 19,
    "triton.fused": 16_384,
}


def served(backend, widths):
    return [width for width in widths if width <= _WIDEST.get(backend, width)]


def oracle(x, dim=-1, scale=1.0, log=False):
    return (torch.log_softmax if log else torch.softmax)(x.double() * scale, dim)


def check_forward(backend, x, dim=-1, *, log=False, scale=1.0, dtype=None):
    function = log_softmax if log else softmax
    before = x.clone()
    poison_next(x, dtype)
    result = function(x, dim, scale=scale, dtype=dtype, backend=backend)
    plain = function(x, dim, scale=scale, dtype=dtype, backend="torch")
    assert_accurate(result, oracle(x, dim, scale, log), plain)
    assert result.dtype == (dtype or x.dtype)
    assert result.is_contiguous()
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    return result


def check_backward(backend, grad, dim=-1, *, log=False, scale=1.0, dtype=None):
    """`backend=` never names a backward kernel, so this calls the backward's operator."""
    y = oracle(torch.randn(grad.shape, device=grad.device), dim, log=log).to(grad.dtype)
    g, exact_y = grad.double(), y.double()
    if log:
        exact = (g - exact_y.exp() * g.sum(dim, keepdim=True)) * scale
    else:
        exact = exact_y * (g - (g * exact_y).sum(dim, keepdim=True)) * scale
    operator = LOG_SOFTMAX_BACKWARD if log else SOFTMAX_BACKWARD
    options = (dim, scale, dtype or grad.dtype)
    poison_next(grad, dtype)
    result = operator.call((grad, y), options, backend)
    assert_accurate(result, exact, operator.call((grad, y), options, "torch"), gradient=True)
    return result
