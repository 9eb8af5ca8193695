"""float32 is as accurate as cuBLAS's, whatever PyTorch's switches say.

The exception is a sum of mixed signs in which one term dwarfs all others. On an H100, the kernels
with float16 parts leave up to 3 such elements in 10,000 over their bound, by up to 2 times, and the
largest error is up to 1.2 times its bound.
"""

import pytest
import torch

from harness import DEVICE, assert_same_bits, each
from matmul_checks import (
    DATA,
    KERNELS,
    OUTLIER_GROUPS,
    check,
    check_against_cublas,
    operands,
    torch_rounding,
)
from rafters.bench.accuracy import relative_error
from rafters.linalg import matmul

each_data = pytest.mark.parametrize("data", DATA)


@pytest.mark.sweep
@each(KERNELS)
@each_data
@pytest.mark.parametrize("k", [256, 1024])
def test_each_element_is_within_its_bound(backend, data, k):
    check(*operands(OUTLIER_GROUPS, OUTLIER_GROUPS, k, data=data), backend)


@each(["auto", *KERNELS])
@pytest.mark.gpu
@each_data
def test_no_less_accurate_than_cublas(backend, data):
    for side in (16, 256, 1024):
        for k in (256, 500, 1024, 4096, 65_536 if side < 1024 else 8200):
            check_against_cublas(*operands(side, side, k, data=data), backend)


@each(KERNELS)
@pytest.mark.gpu
def test_cublas_is_never_luckier_on_the_few_elements_that_count(backend):
    for _ in range(300):
        check_against_cublas(*operands(128, 128, 512, data="scaled"), backend)


@pytest.mark.sweep(most=1)
@each(["cuda.wgmma"])
@each_data
@pytest.mark.gpu
@pytest.mark.large
def test_large_results_are_too(backend, data):
    """At each depth from which they are summed with less care, and at the greatest."""
    for shape in ((2900, 2900), (256, 32_768)):
        for k in (512, 1024, 1536, 2048, 4096, 16_384):
            check_against_cublas(*operands(*shape, k, data=data), backend)
    check_against_cublas(*operands(1024, 1024, 65_536, data=data), backend)


@each(["cuda.wgmma", "cuda.fp16x3"])
@pytest.mark.parametrize("k", [96, 512, 1024, 1600])
def test_the_exception_for_mixed_signs(backend, k):
    """Sharp attention weights, and a matrix near the identity."""
    a, b = operands(2048, 2048, k)
    identity = torch.eye(k, device=DEVICE)[torch.arange(2048) % k]
    for left in ((8 * a).softmax(-1), identity + a / 10_000):
        error = (matmul(left, b, backend=backend) - left.double() @ b.double()).abs()
        shares = error / (left.abs() @ b.abs()) * 2**24 / max(8, k**0.5 / 4)
        assert shares.max() < 2
        assert (shares > 1).float().mean() < 3e-4


@each(KERNELS)
@pytest.mark.parametrize("side", [16, OUTLIER_GROUPS])
def test_a_sum_of_positive_terms_does_not_sag(backend, side):
    a, b = operands(side, side, 4096, data="uniform")
    exact = a.double() @ b.double()
    assert ((matmul(a, b, backend=backend) - exact).abs() / exact).max() < 1e-6


@pytest.mark.sweep(most=1)
@each(["auto", "cuda", "triton", "torch"])
@pytest.mark.parametrize("shape", [(40, 48, 20), (2, 72, 300), (64, 64, 2048)], ids=str)
def test_the_global_switch_does_not_round_float32(backend, shape):
    a, b = operands(*shape)
    check(a, b, backend)  # leaves a plan that must not be used again
    with torch_rounding():
        results = matmul(a, b, backend=backend), matmul(a, b, out=a @ b, backend=backend)
    for result in results:
        assert relative_error(result, a.double() @ b.double()) < 1e-6


@each(["cuda.wgmma", "triton", "torch"])
def test_tf32_needs_no_global_switch(backend):
    a, b = operands(*[512 if DEVICE == "cuda" else 24] * 2, 1024)
    b, exact = b.mT.contiguous().mT, a.double() @ b.double()
    before = torch.backends.cuda.matmul.fp32_precision
    results = [check(a, b, backend, "tf32")]
    assert torch.backends.cuda.matmul.fp32_precision == before
    with torch_rounding():
        results.append(check(a, b, backend, "tf32"))
    if DEVICE == "cuda" or backend == "triton":
        assert all(relative_error(result, exact) > 1e-5 for result in results)


@each(["cuda.wgmma", "triton.mma"])
def test_tf32_rounds_to_nearest(backend):
    """Tensor cores would cut, and shrink every product."""
    a = torch.full((8, 8), 1 + 0.75 * 2**-10, device=DEVICE)
    result = matmul(a, torch.eye(8, device=DEVICE), precision="tf32", backend=backend)
    assert_same_bits(result, torch.full_like(a, 1 + 2**-10))
