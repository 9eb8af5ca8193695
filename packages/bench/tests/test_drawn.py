"""Drawn calls follow their distributions, are checked, and give the four figures."""

import math
from dataclasses import replace
from statistics import mean

import pytest
import torch

from harness import DEVICE
from rafters.bench import results, runner, suites, tables
from rafters.bench.job import job_of
from rafters.bench.results import Case, Measurement, SeriesResult

each_suite = pytest.mark.parametrize("suite", suites.DISTRIBUTIONS)


def drawn(suite, count=1000, seed=0, device="cuda"):
    (series,) = suites.draw([suite], device, count, seed)
    return series


def parameters(suite):
    return [workload.parameters for workload in drawn(suite).workloads]


def share(flags):
    return pytest.approx(mean(flags), abs=0.05)


@each_suite
def test_a_seed_repeats_its_draws(suite):
    assert drawn(suite, 5).workloads == drawn(suite, 9).workloads[:5]
    assert drawn(suite, 5).workloads != drawn(suite, 5, seed=1).workloads
    assert len({workload.label for workload in drawn(suite).workloads}) == 1000


def test_the_distribution_of_softmax():
    calls = parameters("softmax")
    assert all(2**22 <= math.prod(p["shape"]) <= 2**27 and p["dim"] == 1 for p in calls)
    widths = [p["shape"][1] for p in calls]
    assert 2 == min(widths) < 2**19 < max(widths) <= 2**20
    assert share(width > 2**10.5 for width in widths) == 0.5
    assert share(width % 8 == 0 for width in widths if width >= 8) == 0.5 + 0.5 / 8
    assert share(p["shape"][2] > 1 for p in calls) == 0.35
    assert [share(p["order"] == o for p in calls) for o in ([0, 2, 1], [1, 0, 2])] == [0.2, 0.2]
    assert share(p["dtype"] == "float16" for p in calls) == 1 / 3


def test_the_distribution_of_attention():
    calls = parameters("attention")
    for p in calls:
        elements = math.prod(p["shape"][:-1]) * max(p["shape"][-1], p.get("value_dim", 0))
        assert 2**22 <= elements <= min(2**26, 2**35 // math.prod(p["window"]))
    assert [share(len(p["window"]) == n for p in calls) for n in (1, 2, 3)] == [0.15, 0.55, 0.3]
    names = ("backward", "bias", "key_mask", "additional_keys")
    assert [share(bool(p.get(name)) for p in calls) for name in names] == [0.5, 0.2, 0.15, 0.1]
    assert share(p["shape"][-1] in (32, 64, 128) for p in calls) == 13 / 22


def test_the_distribution_of_topk():
    calls = parameters("topk")
    assert all(2**21 <= math.prod(p["shape"]) <= 2**27 for p in calls)
    assert all(p["shape"][1] >= 4 and 1 <= p["k"] <= p["shape"][1] // 2 for p in calls)
    assert min(p["shape"][0] for p in calls) == 1
    assert [share(p[name] for p in calls) for name in ("sort", "largest")] == [0.5, 0.8]


def test_the_distribution_of_matmul():
    calls = parameters("matmul")
    for m, n, k in (p["shape"] for p in calls):
        assert 8 <= min(m, n, k) <= max(m, n, k) <= 2**17
        assert 2**29 <= m * n * k <= 2**36
        assert 4 * (m * n + n * k + m * k) < 2**31
    assert share(p["column_major"] == [True, False] for p in calls) == 0.25


@pytest.mark.parametrize(
    ("suite", "changes", "strides"),
    [
        ("softmax", {"shape": [2, 3, 5], "order": [0, 2, 1]}, [(15, 1, 3)]),
        ("softmax", {"shape": [2, 3, 5], "order": [1, 0, 2]}, [(5, 10, 1)]),
        ("matmul", {"shape": [2, 3, 5], "column_major": [True, False]}, [(1, 2), (3, 1)]),
    ],
)
def test_inputs_have_the_drawn_layout(suite, changes, strides):
    series = drawn(suite, 1, device="cpu")
    (workload,) = series.workloads
    job = job_of(series, replace(workload, parameters=workload.parameters | changes))
    assert [x.stride() for x in job.inputs] == strides


def test_floors():
    (workload,) = drawn("topk", 1).workloads
    assert drawn("topk", 1).floor(replace(workload, bytes=6e6), 3e12) == pytest.approx(4e-6)
    floor = drawn("matmul", 1).floor
    assert floor(replace(workload, bytes=6e6, flops=8e8), 3e12) == pytest.approx(3e-6)
    assert floor(replace(workload, bytes=12e6, flops=8e8), 3e12) == pytest.approx(4e-6)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda v, i: (v, i), None),
        (lambda v, i: (v.flip(1), i.flip(1)), "not sorted"),
        (lambda v, i: (v, i.flip(1)), "not those at its indices"),
        (lambda v, i: (v, torch.zeros_like(i)), "3 of 3 rows are wrong"),
    ],
)
def test_the_check_of_a_drawn_topk(spoil, fault):
    series = drawn("topk", 1, device="cpu")
    (workload,) = series.workloads
    options = {"shape": [3, 40], "k": 5, "sort": True, "largest": False}
    job = job_of(series, replace(workload, parameters=workload.parameters | options))
    found = job.fault(spoil(*job.call("rafters")(*job.inputs)), (job.oracle(),), True)
    assert found is None if fault is None else fault in found


@each_suite
def test_drawn_calls_are_timed_and_saved(suite, tmp_path):
    run = runner.measure([replace(drawn(suite, 2, device=DEVICE), rest_seconds=0)], samples=1)
    results.save(run, tmp_path / "run.json")
    assert results.load(tmp_path / "run.json") == run
    table = tables.choices if suite == "attention" else tables.drawn
    assert table(run.series).rows[0][:3] == [suite, "0", "2 of 2"]


def test_auto_is_held_against_our_best_kernel():
    def case(auto):
        times = {
            "rafters": auto,
            "rafters:cuda.strip": 1.0,
            "rafters:triton.halo": 3.0,
            "copy": 0.5,
        }
        timed = [Measurement(name, "ok", work=1, samples=[x]) for name, x in times.items()]
        return Case("", {}, 1, 1, None, False, timed)

    series = SeriesResult("attention", "drawn", "", "GB/s", None, [*map(case, (0.9, 1.05, 3))], 7)
    assert tables.choices([series]).rows == [["attention", "7", "3 of 3", "2", "3.00x", "48%"]]


def test_the_four_figures():
    def case(ours, status="ok"):
        timed = Measurement("rafters", status, work=1, samples=[ours] * (status == "ok"))
        rival = Measurement("torch", "ok", work=1, samples=[2.0])
        return Case("", {}, 1, 1, None, False, [timed, rival], floor=0.1)

    cases = [*(case(1 / n) for n in range(11, 0, -1)), case(9, "wrong")]
    table = tables.drawn([SeriesResult("topk", "drawn", "", "GB/s", None, cases, seed=7)])
    assert table.rows == [["topk", "7", "11 of 12", "2.00x", "12.00x", "20%", "60%"]]
