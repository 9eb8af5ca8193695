"""Inputs that break other libraries."""

import numpy as np
import pytest
import torch

from hadamard_checks import (
    FP8,
    check_quantization,
    check_rotation,
    check_transform,
    exact_rotation,
    exact_transform,
    random_base,
    random_signs,
)
from harness import DEVICE, DTYPES, assert_same_bits, each, each_dtype, each_family, normal
from rafters.linalg import hadamard_matrix, hadamard_quantize, hadamard_rotate, hadamard_transform

F32, F16, BF16 = DTYPES


@each_family
@pytest.mark.parametrize("width", [12, 20, 96])
def test_the_rotated_identity_is_orthonormal(backend, width):
    identity = torch.eye(width, device=DEVICE)
    matrix = hadamard_rotate(identity, backend=backend)
    torch.testing.assert_close(matrix @ matrix.T, identity, rtol=0, atol=1e-6)


@each_family
@pytest.mark.parametrize(("width", "order"), [(80, None), (80, 20), (88, None)])
def test_the_gradient_of_an_output_is_its_row(backend, width, order):
    base = random_base(order) if order else None
    matrix = base if order else hadamard_matrix(20 if width == 80 else 44, device=DEVICE)
    matrix = torch.kron(matrix, hadamard_matrix(width // len(matrix), device=DEVICE))
    assert torch.equal(matrix[0], matrix[:, 0]) == (width == 80 and not order)
    x = normal(width).requires_grad_()
    hadamard_rotate(x, base=base, backend=backend)[0].backward()
    torch.testing.assert_close(x.grad, matrix[0] / width**0.5)


@each_family
@pytest.mark.parametrize("width", [128, 1536, 32_768])
def test_a_misaligned_slice_is_its_copy(backend, width):
    x = normal(3, width + 8, dtype=BF16)[:, 1 : width + 1]
    assert_same_bits(check_rotation(x, backend), hadamard_rotate(x.clone(), backend=backend))


@each_family
def test_broadcast_and_negated_views(backend):
    check_rotation(normal(3, 1, 1).expand(3, 4, 96), backend)
    check_transform(torch.randn(4, 64, dtype=torch.cfloat, device=DEVICE).conj().imag, backend)


@each_family
@pytest.mark.parametrize("shape", [(0, 96), (3, 0), (2, 0, 128)])
def test_empty(backend, shape):
    x = normal(*shape).requires_grad_()
    for y in (hadamard_transform(x, backend=backend), hadamard_rotate(x, backend=backend)):
        assert torch.autograd.grad(y.sum(), x)[0].shape == y.shape == shape
    codes, scales = hadamard_quantize(x, group_size=32, backend=backend)
    assert (codes.shape, scales.shape) == (shape, (*shape[:-1], shape[-1] // 32))
    assert (codes.dtype, scales.dtype) == (FP8, F32)


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("size", [2, 8, 128, 80, 3584, 4096])
def test_nan_and_infinity_stay_in_their_block(backend, dtype, size):
    x = normal(2, 3 * size, dtype=dtype)
    x[0, size] = torch.nan
    x[1, size - 1] = torch.inf
    x[1, [-1, -size]] = -torch.inf
    result = check_rotation(x, backend, block_size=size)
    assert result.view(6, size).isfinite().all(1).tolist() == [
        True,
        False,
        True,
        False,
        True,
        False,
    ]
    for code in (FP8, torch.int8):
        _, scales = check_quantization(x, backend, size, code, code == FP8, block_size=size)
        assert scales.isnan().tolist() == [[False, True, False], [True, False, True]]


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("width", [4, 256, 1536, 8192])
def test_sums_do_not_overflow_where_results_fit(backend, dtype, width):
    x = normal(3, width) / 8
    x[0] = 1 / width**0.5 / 2
    x[1] = exact_rotation(random_signs(width), inverse=True) * 0.9  # every result is near the limit
    x[1] /= x[1].abs().max().clamp(min=1)
    assert check_rotation((x * torch.finfo(dtype).max).to(dtype), backend).isfinite().all()


@each_family
def test_partial_sums_of_a_base_do_not_overflow(backend):
    """Inputs and results are all just within the limit, and some partial sums are not."""
    base = torch.kron(*[1 - 2 * torch.eye(4, device=DEVICE)] * 2)
    x = torch.stack([random_signs(16) for _ in range(2000)])
    x = x[exact_rotation(x, base=base).abs().amax(1) <= 1] * 0.99 * torch.finfo(F32).max
    assert len(x) > 5
    assert check_rotation(x, backend, base=base).isfinite().all()


@each_family
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_an_overflow_spares_the_other_results(backend, dtype):
    x = torch.full((256,), torch.finfo(dtype).max, dtype=dtype, device=DEVICE)
    assert hadamard_transform(x, backend=backend).tolist() == [torch.inf] + [0] * 255


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("width", [8, 1024, 32_768])
def test_subnormals_are_not_flushed(backend, dtype, width):
    if backend == "triton" and DEVICE == "cpu" and dtype == BF16:
        pytest.skip("the interpreter misreads subnormal bfloat16")
    x = torch.zeros(width, dtype=dtype, device=DEVICE)
    x[5] = torch.finfo(dtype).tiny * torch.finfo(dtype).eps * 3
    assert_same_bits(hadamard_transform(x, backend=backend), exact_transform(x).to(dtype))


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("scale", [0, 1, -3, 1e-20, 1e20])
def test_scales(backend, dtype, scale):
    check_transform(normal(3, 256, dtype=dtype), backend, scale)


@pytest.mark.parametrize(("size", "scale"), [(1e-30, 1e60), (1e30, -1e-60)])
def test_scales_beyond_float32(size, scale):
    x = normal(3, 64) * size
    assert check_transform(x, "auto", scale).abs().min() > 0
    with pytest.raises(ValueError, match="scale"):
        hadamard_transform(x, scale, backend="triton")


@pytest.mark.filterwarnings("error")
def test_numpys_numbers():
    x = torch.ones(4)
    assert hadamard_transform(x, np.float16(0.5)).tolist() == [2, 0, 0, 0]
    assert hadamard_rotate(x, block_size=np.int32(4)).tolist() == [2, 0, 0, 0]


def test_float64():
    x, signs = normal(3, 160).double(), random_signs(160)
    torch.testing.assert_close(
        hadamard_rotate(x, signs=signs), exact_rotation(x, signs=signs), rtol=0, atol=1e-14
    )
    check_quantization(x, "auto", 32)


@pytest.mark.gpu
@each_family
def test_the_tf32_switch_changes_nothing(backend, monkeypatch):
    x = normal(64, 3584)
    expected = check_rotation(x, backend)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_same_bits(hadamard_rotate(x, backend=backend), expected)


@pytest.mark.exhaustive
@pytest.mark.gpu
@pytest.mark.large
@each(["cuda", "triton"])
@pytest.mark.parametrize("width", [128, 7168, 32_768, 2**16, 2**20])
def test_more_than_2_to_the_32_elements(backend, width):
    x = torch.zeros(2**32 // width + 3, width, dtype=BF16, device=DEVICE)
    ends = [0, len(x) // 2, -1]
    x[ends] = normal(3, width, dtype=BF16)
    expected = check_rotation(x[ends], backend)
    if width <= 7168:
        codes, scales = hadamard_quantize(x, dtype=torch.int8, backend=backend)
        assert_same_bits(codes[ends], check_quantization(x[ends], backend, 128, torch.int8)[0])
        assert scales[ends].min() > 1e-3
        del codes
    hadamard_rotate(x, out=x, backend=backend)
    torch.testing.assert_close(x[ends], expected)
    assert not x[-2].any()
