"""Values that a split into float16 cannot hold give what float32 arithmetic gives."""

from contextlib import nullcontext

import pytest
import torch

from harness import DEVICE, assert_same_bits, each, normal
from matmul_checks import (
    KERNELS,
    MODES,
    OUTLIER_GROUPS,
    assert_near,
    check,
    each_kernel_and_mode,
    operands,
    padded,
    torch_rounding,
)
from rafters.linalg import matmul

INF, NAN, LARGEST = torch.inf, torch.nan, torch.finfo(torch.float32).max
SIDE = 300 if DEVICE == "cuda" else 70
each_kernel = each(KERNELS)

CASES = {
    "infinity": ([INF], [1], INF),
    "negative infinity": ([1, 1], [-INF, 5], -INF),
    "infinity times zero": ([INF, 1], [0, 1], NAN),
    "opposite infinities": ([INF, INF], [1, -1], NAN),
    "infinity times a subnormal": ([INF, 0], [2.0**-149, 1], INF),
    "nan": ([NAN], [0], NAN),
    "the largest number": ([LARGEST], [0.5], LARGEST / 2),
    "the largest result": ([LARGEST], [1], LARGEST),
    "overflow": ([2.0**100], [-(2.0**100)], -INF),
    "a wide range": ([2.0**60, 1], [2.0**-60, 1], 2),
    "the widest range": ([2.0**127, 2.0**-149], [0, 2.0**127], 2.0**-22),
    "a subnormal operand": ([3 * 2.0**-149], [2.0**100], 3 * 2.0**-49),
    "a subnormal result": ([3 * 2.0**-75], [2.0**-74], 3 * 2.0**-149),
    "underflow": ([2.0**-100], [2.0**-100], 0),
    "zeros": ([0], [0], 0),
    "the last bit": ([1 + 2.0**-23, 1], [1, -1], 2.0**-23),
}


@each([*KERNELS, "auto"])
def test_known_products(backend):
    for name, (row, column, expected) in CASES.items():
        a, b = padded([row], [[value] for value in column])
        results = [matmul(a, b, backend=backend), matmul(b.T, a.T, backend=backend)]
        results.append(matmul(a.repeat(OUTLIER_GROUPS, 1), b, backend=backend)[-1])
        if backend == "auto":
            results.append(matmul(a[:, : len(row)], b[: len(row)]))
        assert [str(x.item()) for x in results] == [str(float(expected))] * len(results), name


@pytest.mark.sweep(most=None if DEVICE == "cuda" else 1)
@each_kernel_and_mode
def test_nan_and_infinity_stay_in_their_lines(backend, mode):
    a, b = operands(2 * SIDE, SIDE, 264, mode)
    a = a.view(2, SIDE, 264)
    b = torch.stack([b, -b])
    clean = check(a, b, backend, mode)
    a[0, 3, 0], a[1, -1, -1], b[0, 150, 65], b[1, 7, 0] = INF, NAN, -INF, INF
    result = check(a, b, backend, mode)
    finite = result.isfinite()
    assert finite.sum() == 2 * (SIDE - 1) ** 2
    assert_same_bits(result[finite], clean[finite])


@pytest.mark.parametrize("switches", [nullcontext, torch_rounding])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
class TestHalvesOnTheCpu:
    """Where the CPU has AMX, PyTorch's own bfloat16 product fails these."""

    @pytest.mark.parametrize("k", [33, 264])
    def test_a_nan_stays_in_its_row(self, k, dtype, switches):
        a, b, grad = (torch.randn(2, k, k).to(dtype) for _ in range(3))
        a[0, 3, 0], a[1, 9, 1], grad[0, 3, 0] = INF, NAN, NAN
        with switches():
            into = matmul(a, b, out=torch.empty_like(a))
            result = matmul(a.requires_grad_(), b)
            result.backward(grad)
        assert_near(result, a, b)
        assert_same_bits(into, result)
        assert_near(a.grad, grad, b.mT)

    def test_a_subnormal_is_not_zero(self, dtype, switches):
        small = torch.finfo(dtype).tiny / 4
        a, b = torch.full((64, 64), small, dtype=dtype), torch.ones(64, 64, dtype=dtype)
        b[0, 0] = INF
        with switches():
            assert matmul(a, b).tolist() == [[INF, *[64 * small] * 63]] * 64

    def test_an_expanded_operand_is_not_copied_for_each_batch(self, dtype, switches):
        a, b = (
            torch.randn(1, 256, 64).to(dtype).expand(64, -1, -1),
            torch.randn(64, 64, 1).to(dtype),
        )
        with switches(), torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            result = matmul(a, b)
        assert 0 < max(event.cpu_memory_usage for event in profile.events()) < a.numel() / 2
        assert_near(result, a, b)
        slopes = torch.func.grad(lambda x: matmul(x, b).sum())(a)
        assert_same_bits(slopes, b.mT.expand_as(a))


@each(["cuda.wgmma", "triton.mma"])
def test_tf32_keeps_every_nan(backend):
    """Rounding their bits would turn these into an infinity and a zero."""
    bits = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32, device=DEVICE)
    a = torch.nn.functional.pad(bits.view(torch.float32)[:, None], (0, 7))
    b = torch.ones(8, 8, device=DEVICE)
    assert matmul(a, b, precision="tf32", backend=backend).isnan().all()
    assert matmul(b, a.T.contiguous(), precision="tf32", backend=backend).isnan().all()


@pytest.mark.sweep(most=None if DEVICE == "cuda" else 1)
@each_kernel
@pytest.mark.parametrize("spread", [12, 30, 50])
def test_columns_of_a_scaled_against_the_rows_of_b(backend, spread):
    """Every term matters, however small its factors are within their lines."""
    a, b = operands(SIDE, SIDE, 256)
    scales = 2.0 ** torch.linspace(-spread, spread, 256, device=DEVICE).round()
    check(a * scales, b / scales[:, None], backend)


@each_kernel
def test_faint_values_that_all_round_the_same_way(backend):
    """The peak meets a zero. Their loss shows less from row to row, as one other term grows."""
    a, b = torch.zeros(40, 256, device=DEVICE), torch.full((256, 40), 32_767.0, device=DEVICE)
    a[:, 0], a[:, 2:], b[0] = 2.0**14, 2.49 * 2.0**-35, 0
    a[:, 1] = 2.0 ** torch.arange(-13, 7, 0.5, device=DEVICE)
    check(a, b, backend)
    check(b.T, a.T, backend)


@each_kernel
def test_an_outlier_that_meets_zeros(backend):
    a, b = operands(SIDE, SIDE, 256)
    a[::7, 5], b[5, ::3] = 1e30, 0
    check(a, b, backend)


@each_kernel
@pytest.mark.parametrize(
    ("of_a", "of_b"), [(-135, 100), (120, -120), (60, 58), (-50, -50), (-57, -57)]
)
def test_the_ends_of_the_range(backend, of_a, of_b):
    a, b = operands(SIDE, 40, 288)
    check((a.double() * 2.0**of_a).float(), b * 2.0**of_b, backend)


@each_kernel
def test_attention_weights(backend):
    """Most of them underflow, or nearly."""
    check((normal(SIDE, 400) * 30).softmax(-1), normal(400, 64).relu(), backend)


@each_kernel
def test_integers_are_exact(backend):
    a, b = ((x * 60).round() for x in operands(SIDE, SIDE, 300))
    assert torch.equal(matmul(a, b, backend=backend).double(), a.double() @ b.double())


@each_kernel_and_mode
def test_a_repair_writes_through_the_strides_of_out(backend, mode):
    a, b = operands(SIDE, 40, 288, mode)
    a[-1, 3] = INF
    out = a.new_zeros(40, SIDE).T
    matmul(a, b, precision=MODES[mode][1], out=out, backend=backend)
    assert torch.equal(out[-1], b[3] * INF)
    assert out[:-1].isfinite().all()
