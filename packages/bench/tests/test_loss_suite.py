"""The loss suite checks what it times, and protects the inputs from a rival's writes."""

from dataclasses import replace

import pytest

from harness import DEVICE
from rafters.bench import runner, suites
from rafters.bench.job import job_of
from rafters.bench.suites.loss import job as loss
from rafters.bench.workload import PRODUCTS_CEILING, is_baseline
from suite_checks import assert_timed_and_checked

SERIES = [series for series in suites.select(["loss"], "cuda") if series.name != "host"]
KINDS = {
    f"{series.name}-{workload.label.partition('-')[2]}": (series, workload)
    for series in SERIES
    for workload in series.workloads
}


def small(series, workload):
    shape = [40, *[16] * (series.name == "linear"), 300]
    workload = replace(workload, parameters={**workload.parameters, "shape": shape})
    names = [x for x in series.implementations if x in ("rafters", "torch", PRODUCTS_CEILING)]
    series = replace(series, sustained_seconds=series.sustained_seconds / 100)
    return replace(series, workloads=(workload,), implementations=names, device=DEVICE), workload


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_timed_and_checked(kind, monkeypatch):
    monkeypatch.setattr(loss, "_ORACLE_LOGITS", 1500)
    assert_timed_and_checked(*small(*KINDS[kind]), monkeypatch)


def test_a_rival_that_overwrites_its_logits_gets_copies(monkeypatch):
    series, workload = small(*KINDS["training-"])
    job = job_of(series, workload)
    before, usual = job.inputs[0].clone(), job.call

    def spoiling(logits, target):
        return logits.copy_(usual("torch")(logits, target)[0])

    monkeypatch.setattr(
        job, "call", lambda x: loss._Liger(spoiling) if is_baseline(x) else usual(x)
    )
    monkeypatch.setattr(runner, "job_of", lambda *_: job)
    assert runner.measure_case(series, workload, 2).of("torch").status == "ok"
    assert job.inputs[0].equal(before)
