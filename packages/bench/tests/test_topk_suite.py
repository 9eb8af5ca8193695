"""The top-k suite's check and baselines."""

from dataclasses import replace

import pytest
import torch

from rafters.bench import runner, suites, tables
from rafters.bench.job import job_of
from rafters.bench.judge import Judge
from rafters.bench.suites.topk.check import right_rows
from rafters.bench.suites.topk.scores import DISTRIBUTIONS


def small(device="cpu", implementations=("rafters",), **changes):
    """The first series, with one small workload."""
    series = suites.SUITES["topk"][0]
    first = series.workloads[0]
    parameters = {**first.parameters, "shape": [24, 40, 1], "k": 20, **changes}
    workloads = (replace(first, parameters=parameters),)
    return replace(series, workloads=workloads, device=device, implementations=implementations)


def statuses(series):
    case = runner.measure_case(series, series.workloads[0], 1)
    return [(m.status, len(m.samples)) for m in case.measurements]


@pytest.mark.parametrize(
    ("end", "indices", "as_baseline", "as_ours"),
    [
        (5, [3, 0, 1], True, True),
        (5, [3, 0, 2], True, False),  # the tie went to the right
        (5, [3, 0, 4], False, False),  # a loser
        (5, [3, 1, 1], False, False),  # the right values, from one column
        (5, [3, 0, 5], False, False),  # the right values, from beyond the window
        (5, [3, 0, -1], False, False),
        (2, [1, 0, -1], True, True),
        (2, [1, 0, -2], False, False),
        (2, [1, 0, 2], False, False),
    ],
)
def test_the_check_of_a_row(end, indices, as_baseline, as_ours):
    scores = torch.tensor([2.0, 1, 1, 3, 0, 1])
    best = torch.tensor([3.0, 2, 1] if end == 5 else [2, 1, -torch.inf])
    row = scores, torch.tensor(end), torch.tensor(indices), best
    assert [right_rows(*row, ties).item() for ties in (False, True)] == [as_baseline, as_ours]


@pytest.mark.parametrize(
    "changes",
    [
        *({"distribution": name} for name in DISTRIBUTIONS),
        {"causal": True, "shape": [24, 40, 4]},  # some windows are shorter than k
        {"function": "indices", "dtype": "bfloat16"},
        {"function": "sorted indices"},
        {"function": "topk"},
    ],
    ids=str,
)
def test_right_results_are_timed(changes):
    assert statuses(small(implementations=("rafters", "torch"), **changes)) == [("ok", 1)] * 2


@pytest.mark.parametrize("implementation", ["rafters", "torch"])
def test_one_wrong_row_is_shown(monkeypatch, implementation):
    series = small()
    job = job_of(series, series.workloads[0])
    spoilt = job.call("rafters")(*job.inputs)
    spoilt[0, -1, 0, 0] = job.inputs[0][-1].argmin()
    monkeypatch.setattr(job, "call", lambda _: lambda *_: spoilt)
    measurement, call = Judge(job).examine(implementation)
    assert (measurement.status, measurement.detail, call) == (
        "wrong",
        "1 of 24 rows are wrong",
        None,
    )


def test_the_ceiling_is_one_read():
    run = runner.measure([small(implementations=("rafters", "read"))], samples=1)
    assert run.series[0].cases[0].ceiling.work == 24 * 40 * 4
    assert tables.overview(run.series[0]).header[-1] == "Of read rate"


@pytest.mark.gpu
@pytest.mark.parametrize("count", [5, 2**28 + 5])
def test_the_read_kernel_reads_everything(count):
    from rafters.bench.read_kernel import read

    x = torch.zeros(count, dtype=torch.float16, device="cuda")
    for place in (0, count // 3, count - 1):
        x.zero_()[place] = -3
        assert read(x).sum() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["sgl_kernel", "sglang paged", "sglang ragged"])
def test_a_baseline_is_right_and_is_timed(baseline):
    series = small("cuda", (baseline,), shape=[8, 16_384, 1], k=2048, causal=True)
    (found,) = statuses(series)
    if found[0] == "missing":
        pytest.skip(f"needs {baseline}")
    assert found == ("ok", 1)
    assert statuses(small("cuda", (baseline,), dtype="bfloat16")) == [("refused", 0)]
