"""Every schedule of `cuda.fp16x3` and its online scales, and how it and `cuda.wgmma` sum."""

import pytest
import torch

from harness import DEVICE, assert_same_bits, each, normal, run_launches
from matmul_checks import DATA, assert_near, check, check_against_cublas, operands
from rafters.linalg import matmul
from rafters.linalg.matmul.cuda import fp16x3, schedules
from rafters.linalg.matmul.cuda.schedules import WIDTHS, Schedule
from rafters.linalg.matmul.problem import describe

on_hopper, each_in_float16 = each(["cuda.fp16x3"]), each(["cuda.fp16x3", "cuda.wgmma"])


@pytest.fixture
def scheduled(monkeypatch):
    def product(a, b, *schedule):
        monkeypatch.setattr(schedules, "of_fp16x3", lambda _: Schedule(*schedule))
        problem = describe(a, b, None, "fp32")
        found = run_launches(problem, fp16x3.launches(problem), a, b)
        assert_near(found, a, b)
        return found

    return product


def share_rounded_once(found, a, b):
    return (found == (a.double() @ b.double()).float()).float().mean()


@on_hopper
@pytest.mark.parametrize("width", WIDTHS)
def test_every_tile(backend, width, scheduled):
    """Ragged, aligned and not, in both majors, and with more tiles than blocks."""
    for shape, swaps, splits in [
        ((4500, 520, 104), False, 1),
        ((4500, 239, 301), False, 1),
        ((260, 332, 3300), True, 11),
        ((259, 333, 3301), True, 5),
    ]:
        a, b = operands(*shape)
        if width % 32:
            a, b = a.T.contiguous().T, b.T.contiguous().T
        assert share_rounded_once(scheduled(a, b, swaps, width, splits), a, b) < 0.9


@on_hopper
@pytest.mark.parametrize("k", [700, 9000])
def test_rows_that_grow_are_rescaled_and_not_repaired(backend, k, scheduled):
    """Each row jumps at another stage, and every third one starts with zeros."""
    a, b = operands(300, 100, k)
    is_late = torch.arange(k, device=DEVICE) >= torch.randint(k, (300, 1), device=DEVICE)
    a = torch.where(is_late, a, a / 1000)
    a[::3] *= is_late[::3]
    assert share_rounded_once(scheduled(a, b, False, 112, 1), a, b) < 0.9


@on_hopper
@pytest.mark.parametrize("steps", [2, 40])
def test_early_terms_outlast_any_growth_of_their_row(backend, steps, scheduled):
    """The later values meet zeros."""
    a, b = operands(64, 48, 64 * steps)
    exponents = torch.linspace(-100, 100, steps, device=DEVICE).round().repeat_interleave(64)
    b[64:] = 0
    scheduled(a * 2**exponents, b, False, 48, 1)


@each_in_float16
@pytest.mark.parametrize("data", DATA)
def test_short_sums_on_any_data(backend, data):
    for k in (96, 131, 256, 500):
        for shape in ((3001, 3001), (20_000, 64), (200, 200))[: 2 + (k >= 256)]:
            check_against_cublas(*operands(*shape, k, data=data), backend)


@each_in_float16
@pytest.mark.parametrize("k", [96, 768, 1100, 4096])
def test_truncation_does_not_shrink_the_result(backend, k):
    """Left alone it would, by 4e-8 to 9e-8."""
    a, b = operands(2900, 2900, k)
    exact = a.double() @ b.double()
    assert abs((matmul(a, b, backend=backend) * exact).sum() / (exact**2).sum() - 1) < 1e-8


@each_in_float16
def test_a_long_sum_bears_a_term_that_dwarfs_the_others(backend):
    """Without repair, but for a result that dwarfs the others too."""
    a, b = operands(1024, 1024, 7200, data="uniform")
    a[:, 32], b[32] = 300 * (1 + a[:, 32]), 300 * (1 + b[32])
    a[9, 77], b[77, 11] = 1500, 1500
    found = check(a, b, backend)
    assert share_rounded_once(found, a, b) < 0.6
    assert float(found[9, 11]) == pytest.approx(float(a[9].double() @ b[:, 11].double()), rel=1e-7)


@each_in_float16
@pytest.mark.parametrize("data", ["log-normal", "wide log-normal", "scaled"])
def test_long_sums_on_heavy_tailed_data(backend, data):
    for side in (40, 64, 128, 256, 512) * 4:
        check_against_cublas(*operands(side, side, 7200, data=data), backend)


@each_in_float16
def test_a_sum_that_can_be_exact_is(backend):
    """One operand needs its low parts, and the other has none."""
    a, b = (normal(300, 400) * 9000).round(), normal(400, 200).round()
    exact = (a.double() @ b.double()).float()
    assert torch.equal(matmul(a, b, backend=backend), exact)
    assert torch.equal(matmul(b.T, a.T, backend=backend), exact.T)


@on_hopper
@pytest.mark.parametrize("sampled", [True, False])
def test_heavy_tailed_data_is_taken_over(backend, sampled):
    a, b = operands(4000, 250, 1024, data="wide log-normal")
    if not sampled:
        a[:32] = normal(32, 1024)
    found = check(a, b, backend)
    assert share_rounded_once(found, a, b) < 0.6
    assert_same_bits(found, matmul(a, b, backend=backend))
