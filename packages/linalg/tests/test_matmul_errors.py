"""A bad argument raises before anything is written, with its name and what would work."""

import pytest
import torch

from harness import DEVICE, each, each_family, normal
from rafters.linalg import matmul

BAD_VALUES = [
    (lambda a, b: matmul(a, a), r"a has shape \(4, 6\) and b has \(4, 6\): axis -2 of b .* 6"),
    (lambda a, b: matmul(a, b[0]), "axis -1 of b must have the 6"),
    (lambda a, b: matmul(a[0, 0], b), r"a has shape \(\), and needs an axis"),
    (lambda a, b: matmul(a, b[0, 0]), r"b has shape \(\)"),
    (lambda a, b: matmul(a.expand(2, 4, 6), b.expand(3, 6, 5)), "along axis -3 they must agree"),
    (lambda a, b: matmul(a, b.to("meta")), "b is on meta"),
    (lambda a, b: matmul(a, b, precision="high"), "precision='high' is unknown; use 'fp32' or"),
    (lambda a, b: matmul(a, b, out=a.clone()), r"out must have shape \(4, 5\)"),
    (lambda a, b: matmul(a, b, out=normal(5).expand(4, 5)), "may share memory"),
    (lambda a, b: matmul(a, b, out=a[:, :5]), "out overlaps a"),
    (lambda a, b: matmul(a, b, out=b[:4]), "out overlaps b"),
    (lambda a, b: matmul(a, b.requires_grad_(), out=normal(4, 5)), "b requires a gradient"),
    (lambda a, b: matmul(a, b, out=normal(4, 5).requires_grad_()), "out requires a gradient"),
    (lambda a, b: matmul(a, b, backend="cublas"), "is unknown"),
    (lambda a, b: matmul(a.double(), b.double(), backend="triton"), "not torch.float64"),
    (lambda a, b: matmul(a.half(), b.half(), backend="triton.double"), "not torch.float16"),
    (lambda a, b: matmul(a, b, backend="triton.mma"), "from K = 256, not 6"),
]
BAD_TYPES = [
    (lambda a, b: matmul([[1.0]], b), "a must be a torch.Tensor"),
    (lambda a, b: matmul(a, None), "b must be a torch.Tensor"),
    (lambda a, b: matmul(a.int(), b.int()), "torch.int32"),
    (lambda a, b: matmul(a, b.half()), "b .*torch.float16"),
    (lambda a, b: matmul(a, b, out=normal(4, 5).half()), "out .*torch.float16"),
    (lambda a, b: matmul(a, b, out=[]), "out must be a torch.Tensor"),
    (lambda a, b: matmul(a, b, precision=32), "precision must be 'fp32' or 'tf32', got 32"),
    (lambda a, b: matmul(a, b, precision=["fp32"]), "precision must be"),
]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        *((call, ValueError, message) for call, message in BAD_VALUES),
        *((call, TypeError, message) for call, message in BAD_TYPES),
    ],
)
def test_bad_arguments(call, kind, message):
    a, b = normal(4, 6), normal(6, 5)
    before = a.clone(), b.clone()
    matmul(a, b)  # a known plan must not hide the error
    with pytest.raises(kind, match=message):
        call(a, b)
    assert all(map(torch.equal, (a, b), before))


@each_family
def test_overlap_is_checked_on_every_call(backend):
    a, b = normal(8, 8), normal(8, 8)
    matmul(a, b, out=normal(8, 8), backend=backend)
    with pytest.raises(ValueError, match="out overlaps a"):
        matmul(a, b, out=a, backend=backend)


@each(["cuda.wgmma"])
def test_a_size_beyond_the_copy_engine_is_refused(backend):
    a = torch.ones(1, device=DEVICE, dtype=torch.bfloat16).expand(2**30)
    with pytest.raises(ValueError, match="M, N, K and a count of tiles of up to 1073740800"):
        matmul(a, a, backend=backend)
