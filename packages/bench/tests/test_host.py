"""The loops that time the host, and `rafters first-call`."""

import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from harness import DEVICE, attempt
from rafters.bench import results, runner, suites, tables
from rafters.bench.cli import app
from rafters.bench.host import job
from rafters.bench.host.calls import SIZES, SMALL_CALLS
from rafters.bench.job import job_of
from rafters.core import explain
from rafters.core.plan_cache import MAX_PLANS


def host_series(suite):
    return replace(suites.SUITES[suite][-1], device=DEVICE)


@pytest.mark.parametrize("suite", suites.SUITES)
def test_each_loop_is_checked_and_timed(suite, monkeypatch):
    monkeypatch.setattr(job, "SIZES", 2)
    monkeypatch.setattr(job, "USUAL", 3)
    monkeypatch.setattr(job, "_LOOP_CALLS", 2)
    monkeypatch.setattr("rafters.bench.timer._SAMPLE_SECONDS", 1e-5)
    run = runner.measure([host_series(suite)], 1)
    found = {(m.status, len(m.eager_samples)) for c in run.series[0].cases for m in c.measurements}
    assert found == {("ok", 1), *[("refused", 0)] * (suite == "attention")}
    assert run.speedups() == {}
    loops = ["Known size", "New sizes", "Autocast", *["Training"] * (suite != "sampling")]
    assert tables.host(run.series).header[1:] == loops


@pytest.mark.parametrize("operator", SMALL_CALLS)
def test_no_cache_holds_the_new_sizes(operator):
    assert len({str(SMALL_CALLS[operator].shapes(n)) for n in range(SIZES)}) > MAX_PLANS


def test_the_loops_make_the_calls_that_they_name(monkeypatch):
    monkeypatch.setattr(job, "_LOOP_CALLS", 3)
    monkeypatch.setattr(job, "SIZES", 3)
    series, seen = host_series("matmul"), {}
    for workload in series.workloads:
        timer = job_of(series, workload).call("rafters").eager_timer()
        with explain() as calls:
            timer.sample()
        seen[workload.parameters["loop"]] = [call.inputs.split("] ")[0] for call in calls]
    assert seen["known-size"] == ["float32[256, 256"] * 3
    assert sorted(seen["new-sizes"]) == [f"float32[{rows}, 256" for rows in (1, 2, 3)]
    assert seen["autocast"] == ["bfloat16[256, 256"] * 3
    assert len(seen["training"]) == 9


def test_first_call_names_its_operators():
    done = CliRunner().invoke(app, ["first-call", "--filter", "nothing"])
    assert (done.exit_code, "softmax, cross_entropy, topk" in done.stderr) == (2, True)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_a_precompiled_first_call_is_the_faster(tmp_path):
    command = "first-call", "--filter", "softmax", "--json", tmp_path / "run.json"
    done = attempt(sys.executable, "-m", "rafters", *command)
    assert done.returncode == 0, done.stderr
    (case,) = results.load(tmp_path / "run.json").series[0].cases
    assert 2 * case.of("rafters:AOT").seconds < case.of("rafters:JIT").seconds
    assert "torch.compile" in done.stdout
