"""The script that measures one side. Each line of input is a request, and gets one line of reply.

Here `rafters` is that side's kernels with the base's `rafters.bench`, which may be older than this
file. So this file uses only what every release of that package has.
"""

import contextlib
import importlib
import json
import os
import sys
from dataclasses import asdict, replace
from typing import Any

import torch

from rafters.bench import suites
from rafters.bench.workload import Series, is_ours

_DEVICE_SAMPLES = 7  # they differ far less than processes do
_PACEMAKER = "copy kernel"  # one plain torch call


def describe(device: str) -> dict[str, Any]:
    """Each suite's package, and our implementations of each workload."""
    has_gpu = torch.cuda.is_available() and torch.version.cuda
    return {
        "gpu": torch.cuda.get_device_name() if has_gpu else None,
        "torch": str(torch.__version__),
        "packages": {
            suite: importlib.import_module(f"rafters.bench.suites.{suite}").PACKAGE
            for suite in suites.SUITES
        },
        "workloads": {
            series.name_of(workload): list(filter(is_ours, series.implementations))
            for series in suites.select((), device)
            for workload in series.workloads
        },
    }


def ping() -> None:
    """Answered once the imports are done."""


def compile_kernels(cases: list[tuple[str, str]]) -> None:
    """Only fills the kernel caches. Whatever fails here fails again when it is measured."""
    for workload, implementation in cases:
        with contextlib.suppress(Exception):
            from rafters.bench.job import job_of

            series = _series_of(workload, implementation)
            job = job_of(series, series.workloads[0])
            job.call(implementation)(*job.inputs)
            del job
        torch.cuda.empty_cache()


def measure(workload: str, implementation: str) -> dict[str, Any]:
    try:
        from rafters.bench import runner

        series = _series_of(workload, implementation)
        (work,), samples = series.workloads, _DEVICE_SAMPLES
        if work.eager:
            series = replace(series, implementations=(implementation, _PACEMAKER))
            samples = runner.SAMPLES
        taken = runner.measure_case(series, work, samples).measurements
        reply = {**asdict(taken[0]), "pace": taken[-1].eager_samples}
    except Exception as error:
        reply = {"implementation": implementation, "status": "failed", "detail": _summary(error)}
    if torch.cuda.is_initialized():
        # After a bad access this raises and ends the process, which could run nothing more.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return reply


def _series_of(name: str, implementation: str) -> Series:
    """Cut down to one case."""
    return next(
        replace(series, workloads=(workload,), implementations=(implementation,))
        for series in suites.SUITES[name.partition("/")[0]]
        for workload in series.workloads
        if series.name_of(workload) == name
    )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:160]


def _serve() -> None:
    handlers: dict[str, Any] = {f.__name__: f for f in (describe, ping, compile_kernels, measure)}
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the measured code prints must not pass for a reply
    for line in sys.stdin:
        request, arguments = json.loads(line)
        try:
            print(json.dumps(handlers[request](*arguments)), file=replies, flush=True)
        except Exception as error:
            print(_summary(error), file=sys.stderr, flush=True)
            os._exit(1)  # a clean exit would add noise about the dead CUDA context


if __name__ == "__main__":
    _serve()
