"""The script that measures one side. Each line of input is a request, and gets one line of reply.

Here `rafters` is that side's kernels with one commit's `rafters.bench`, which may be older than
this file. So this file relies only on what every release of that package has.
"""

import importlib
import inspect
import json
import os
import sys
from dataclasses import asdict, replace
from typing import Any

import torch

from rafters.bench import suites
from rafters.bench.workload import Series

_SAMPLES, _RESTED_SAMPLES = 5, 3  # they differ far less than processes do
_PACEMAKER = "copy kernel"  # one plain torch call


def describe() -> dict[str, Any]:
    """The machine, each suite's package, and all that defines each workload."""
    has_gpu = torch.cuda.is_available() and torch.version.cuda
    return {
        "gpu": torch.cuda.get_device_name() if has_gpu else None,
        "memory": torch.cuda.mem_get_info()[0] if has_gpu else 0,
        "torch": str(torch.__version__),
        "packages": {
            suite: importlib.import_module(f"rafters.bench.suites.{suite}").PACKAGE
            for suite in suites.SUITES
        },
        "workloads": {
            series.name_of(workload): {
                **asdict(workload),
                "device": series.device,
                "implementations": series.implementations,
            }
            for suite in suites.SUITES.values()
            for series in suite
            for workload in series.workloads
        },
    }


def ping() -> None:
    """Answered once the imports are done."""


def verify(workload: str, implementation: str) -> bool:
    """Compiles a case, and says whether it is right. If not, `measure` will find out why."""
    try:
        from rafters.bench.job import job_of
        from rafters.bench.judge import Judge

        series = _series_of(workload, implementation)
        status = Judge(job_of(series, series.workloads[0])).examine(implementation)[0].status
    except Exception:
        status = "failed"
    _free_memory()
    return status == "ok"


def measure(workload: str, implementation: str, check: bool) -> dict[str, Any]:
    try:
        from rafters.bench import runner

        series = _series_of(workload, implementation)
        (work,), samples = series.workloads, _RESTED_SAMPLES if series.rest_seconds else _SAMPLES
        if work.eager:
            series = replace(series, implementations=(implementation, _PACEMAKER))
            samples = runner.SAMPLES
        can_skip = "check" in inspect.signature(runner.measure_case).parameters
        options = {"check": check} if can_skip else {}
        taken = runner.measure_case(series, work, samples, **options).measurements
        reply = {**asdict(taken[0]), "pace": taken[-1].eager_samples}
    except Exception as error:
        reply = {"implementation": implementation, "status": "failed", "detail": _summary(error)}
    _free_memory()
    return reply


def _free_memory() -> None:
    if torch.cuda.is_initialized():
        # After a bad access this raises and ends the process, which could run nothing more.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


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
    handlers: dict[str, Any] = {f.__name__: f for f in (describe, ping, verify, measure)}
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
