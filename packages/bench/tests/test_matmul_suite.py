"""The matmul suite's checks, timing and tables."""

from dataclasses import replace

import pytest
import torch

from rafters.bench import runner, suites, tables, timer
from rafters.bench.suites.matmul import job


def small(name, implementations=("rafters", "torch")):
    """A series on the CPU, with its first workload cut down."""
    series = next(series for series in suites.SUITES["matmul"] if series.name == name)
    first = series.workloads[0]
    workloads = (replace(first, parameters={**first.parameters, "shape": [9, 8, 16]}),)
    return replace(series, workloads=workloads, device="cpu", implementations=implementations)


def measured(series):
    return runner.measure([series], 1).series[0]


@pytest.mark.parametrize(
    ("name", "factor", "status"),
    [
        ("float32", 1, "ok"),
        ("float32", 1 + 2**-21, "wrong"),
        ("tf32", 1 + 2**-11, "ok"),
        ("tf32", 1 + 2**-9, "wrong"),
    ],
)
def test_each_precision_has_its_bound(monkeypatch, name, factor, status):
    def product(a, b, precision, backend):
        return (a.double() @ b.double() * (1 if backend == "torch" else factor)).float()

    monkeypatch.setattr(job, "matmul", product)
    assert measured(small(name)).cases[0].of("rafters").status == status


def test_the_tf32_baseline_sets_the_switch_only_for_its_call(monkeypatch):
    switches, seen = torch.backends.cuda.matmul, []
    before = switches.fp32_precision
    monkeypatch.setattr(torch, "mm", lambda a, b: seen.append(switches.fp32_precision) or a @ b)
    measured(small("tf32", ("torch",)))
    assert (seen[-1], switches.fp32_precision) == ("tf32", before)


def test_a_loop_has_1000_calls_and_a_sample_rests(monkeypatch):
    events = []
    monkeypatch.setattr(timer.time, "sleep", events.append)
    for module in (torch.cpu, torch.cuda):
        monkeypatch.setattr(module, "synchronize", lambda _=None: events.append("drain"))
    monkeypatch.setattr(torch, "mm", lambda a, b: events.append("call") or a @ b)
    measured(small("loop", ("torch",)))
    assert events[-1002:] == ["drain", *["call"] * 1000, "drain"]
    assert events.count(0.03) == 1


def test_no_table_presents_the_time_of_torch_as_ours():
    series = measured(small("loop"))
    assert tables.headline([series]).rows[0][3].endswith(" (torch)")
    assert tables.eager(series).rows[0][1].endswith(" (torch)")
    assert tables.detailed(series).rows[0][1] == "rafters (torch)"
    table = tables.errors(series)
    assert (table.header[3:], table.rows[0][1]) == (["torch"], "torch")
    assert table.rows[0][3].endswith(
        f"({series.cases[0].of('torch').error:.1e})".replace("-0", "-")
    )
