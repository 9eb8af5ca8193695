"""Bad arguments are named, with their value and what would work."""

import math

import pytest
import torch

from harness import DEVICE, on_backend
from rafters.softmax import log_softmax, softmax

X = torch.ones(2, 3)


@pytest.mark.parametrize("function", [softmax, log_softmax])
@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        ([1.0], {}, TypeError, "x must be a torch.Tensor, got list"),
        (X.long(), {}, TypeError, "x must be float32, .* got torch.int64"),
        (X.cfloat(), {}, TypeError, "x must be float32, .* got torch.complex64"),
        (X.to_sparse(), {}, TypeError, "x must be a dense tensor"),
        (X, {"dim": 2}, ValueError, "dim=2 is out of range .* use -2 to 1"),
        (X, {"dim": -3}, ValueError, "dim=-3 is out of range"),
        (X, {"dim": 1.0}, TypeError, "dim must be an int, got 1.0"),
        (X, {"dim": None}, TypeError, "dim must be an int, got None"),
        (X, {"dim": [1]}, TypeError, r"dim must be an int, got \[1\]"),
        (X, {"scale": math.inf}, ValueError, "scale must be finite, got inf"),
        (X, {"scale": math.nan}, ValueError, "scale must be finite, got nan"),
        (X, {"scale": 10**400}, ValueError, "scale must be finite"),
        (X, {"scale": torch.tensor(2.0)}, TypeError, "scale must be a Python number"),
        (X, {"dtype": torch.int32}, TypeError, "dtype must be .* got torch.int32"),
        (X, {"dtype": "float32"}, TypeError, "dtype must be .* got 'float32'"),
        (X, {"backend": "cudnn"}, ValueError, "backend='cudnn' is unknown; use one of auto, cuda"),
        (X, {"backend": None}, TypeError, "backend must be a string"),
        (X, {"backend": "cuda"}, ValueError, "needs tensors on an NVIDIA GPU, not on cpu"),
        (X.double(), {"backend": "triton"}, ValueError, "not torch.float64"),
    ],
)
def test_bad_arguments(function, x, arguments, error, message):
    function(X, 1)  # a cached plan must not let an equal but bad argument through
    with pytest.raises(error, match=message):
        function(x, **arguments)


@pytest.mark.parametrize(
    "backend",
    [
        on_backend(b)
        for b in ("cuda.warp", "cuda.block", "cuda.cluster", "cuda.grid", "triton.fused")
    ],
)
def test_a_named_kernel_refuses_rather_than_falls_back(backend):
    with pytest.raises(ValueError, match=f"'{backend}' cannot serve this input: .*{2**24}"):
        softmax(torch.empty(2**24, device=DEVICE), backend=backend)
