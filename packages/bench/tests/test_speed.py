"""The workloads under pytest-benchmark.

A plain test run calls the quick ones once. `pytest --benchmark-enable` times them all. Its times
are those of one call and a synchronisation, on the wall clock.
"""

import pytest
import torch

from harness import DEVICE
from rafters.bench import suites
from rafters.bench.job import job_of
from rafters.bench.judge import Judge
from rafters.bench.runner import SAMPLES
from rafters.bench.workload import is_baseline


def pytest_generate_tests(metafunc):
    timed = metafunc.config.getoption("benchmark_enable")
    metafunc.parametrize(
        ("series", "workload", "implementation"),
        [
            pytest.param(series, workload, name, id=f"{series.name_of(workload)}-{name}")
            for series in suites.select((), DEVICE, quick=not timed)
            for workload in series.workloads
            for name in series.implementations
            if timed or not is_baseline(name)
        ],
    )


def test_speed(benchmark, series, workload, implementation):
    job = job_of(series, workload)
    measurement, call = Judge(job).examine(implementation)
    if measurement.status in ("missing", "refused"):
        pytest.skip(measurement.detail)
    assert measurement.status == "ok", measurement.detail

    def call_and_wait():
        call(*job.inputs)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    benchmark.group = series.name_of(workload)
    benchmark.extra_info.update(bytes=workload.bytes, flops=workload.flops)
    benchmark.pedantic(call_and_wait, rounds=SAMPLES, warmup_rounds=1)
