"""Every schedule of `cuda.bf16x6`, the repair of its splits, and its taking over a product."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import H100, assert_same_bits, each, few_or_all, normal, run_launches
from matmul_checks import assert_near, check, operands
from rafters.bench.accuracy import relative_error
from rafters.linalg import matmul
from rafters.linalg.matmul.cuda import bf16x6, schedules
from rafters.linalg.matmul.cuda.schedules import WIDTHS, Schedule
from rafters.linalg.matmul.problem import describe

on_hopper = each(["cuda.bf16x6"])


@pytest.fixture
def scheduled(monkeypatch):
    def product(a, b, *schedule):
        monkeypatch.setattr(schedules, "of_bf16x6", lambda _: Schedule(*schedule))
        problem = describe(a, b, None, "fp32")
        return run_launches(problem, bf16x6.launches(problem), a, b)

    return product


@on_hopper
@pytest.mark.parametrize("width", WIDTHS)
def test_every_tile(backend, width, scheduled):
    """Ragged, aligned and not, in both majors, and with more tiles than blocks."""
    for shape, swaps, splits in [((4500, 520, 72), False, 1), ((259, 333, 3301), True, 17)]:
        a, b = operands(*shape)
        if width % 32:
            a, b = a.T.contiguous().T, b.T.contiguous().T
        assert_near(scheduled(a, b, swaps, width, splits), a, b)


@on_hopper
@pytest.mark.parametrize("k", [1, 15, 16, 17, 32, 33, 48, 100])
def test_short_sums_and_every_alignment_of_the_result(backend, k):
    for columns in (129, 130, 131, 132):
        check(*operands(300, columns, k), backend)


@on_hopper
@pytest.mark.parametrize("splits", [2, 5, 40])
def test_splits_are_repaired_in_float64(backend, splits, scheduled):
    a, b = normal(2, 130, 4000), normal(2, 4000, 70)
    a[1, 3], b[1, :, 5] = a[1, 3] * 100, b[1, :, 5] * 100  # an outlier
    exact = a.double() @ b.double()
    assert scheduled(a, b, False, 80, splits)[1, 3, 5] == exact[1, 3, 5].float()
    a[1, 1, 0], a[1, 1, -1] = 2.0**127, -(2.0**127)  # partial sums that overflow
    b[1, 0], b[1, -1], a[1, 2, 7] = 4, 4, torch.inf
    found = scheduled(a, b, False, 80, splits)
    assert found[1, 1].isfinite().all()
    assert_near(found, a, b)


@on_hopper
def test_a_result_that_dwarfs_the_others_is_rounded_once(backend):
    """The rows of its large factors weigh no more than their neighbours."""
    a, b = operands(256, 256, 1024, data="uniform")
    lines = torch.arange(256)
    a[lines, lines], b[256 + lines, lines] = 700, 700
    b[9, 11], b[256 + 11, 11] = 700, 0
    assert check(a, b, backend)[9, 11] == (a[9].double() @ b[:, 11].double()).float()


@on_hopper
@pytest.mark.parametrize("k", [32, 1024, 3200])
def test_the_stated_exception(backend, k):
    """One term is 2^17 times the others, which have its sign."""
    a, b = operands(2048, 2048, k, data="uniform")
    a[:, 3], b[3] = 300 * (1 + a[:, 3]), 300 * (1 + b[3])
    exact = a.double() @ b.double()
    shares = (matmul(a, b, backend=backend) / exact - 1).abs() * 2**24 / max(8, k**0.5 / 4)
    assert shares.max() < 1.1
    assert (shares > 1).float().mean() < 1e-5


@on_hopper
def test_zeros_beside_tiny_values_need_no_repair(backend):
    a, b = (30 * normal(300, 400)).softmax(-1), normal(400, 64)
    a[::2], b[:, ::2] = 0, 0
    same = check(a, b, backend) == (a.double() @ b.double()).float()
    assert same[1::2, 1::2].float().mean() < 0.9


@each(["cuda.wgmma"])
@pytest.mark.parametrize("sampled", [True, False])
def test_it_takes_over_heavy_tailed_data(backend, sampled):
    """At once if the sampled rows show it, or else after the split product."""
    a, b = operands(1024, 1000, 1024, data="wide log-normal")
    if not sampled:
        a[::32] = normal(32, 1024)
    found, exact = check(a, b, backend), a.double() @ b.double()
    assert relative_error(found, exact) < 3e-7
    assert (found == exact.float()).float().mean() < 0.6
    assert_same_bits(found, matmul(a, b, backend=backend))


SIZES = st.integers(0, 18).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))


@settings(max_examples=few_or_all(100, 1000))
@given(SIZES, SIZES, SIZES, st.sampled_from([1, 1, 5]))
def test_splits_take_no_more_scratch_than_the_operands_or_32_mib(m, n, k, count):
    a, b = torch.empty(count, m, k, device="meta"), torch.empty(count, k, n, device="meta")
    problem = replace(describe(a, b, None, "fp32"), gpu=H100)
    splits = schedules.of_bf16x6(problem).splits
    padded = 4 * count * (m + n + 32) * (k + 16)
    assert splits == 1 or 12 * splits * count * m * n <= max(1.07 * padded, 32 << 20)
