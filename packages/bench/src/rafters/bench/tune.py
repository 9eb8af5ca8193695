"""Refits a GPU's tuning record by coordinate descent on the times of whole workloads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

from rafters.bench import kernels, runner
from rafters.bench.job import job_of
from rafters.bench.workload import HOST, OURS, Series
from rafters.core.device import Gpu
from rafters.core.operator import forget_all_plans
from rafters.core.tuning import forget_searches, record_of

_GAIN = 0.97  # a ratio of times above this may be noise


class _Case:
    def __init__(self, series: Series, gpu: Gpu) -> None:
        job = job_of(series, series.workloads[0])
        self._series = series
        inputs = job.inputs if job.inputs[0].is_cuda else [x.to("meta") for x in job.inputs]
        self._calls = kernels.calls_of(partial(job.call(OURS), *inputs), gpu)

    def plans(self) -> object:
        forget_searches()
        return [call.launches() for call in self._calls]

    def seconds(self) -> float:
        forget_searches()
        forget_all_plans()
        (found,) = runner.measure_case(self._series, self._series.workloads[0]).measurements
        if found.seconds is None:
            raise RuntimeError(f"{found.status}: {found.detail}")
        return found.seconds


def refit(chosen: Sequence[Series], gpu: Gpu, containing: str) -> Iterator[str]:
    """Tries a step down and a step up for each number, on the workloads whose plans that changes.
    It keeps a step that makes them faster, and yields a line for each that it timed."""
    single = (
        replace(s, implementations=(OURS,), workloads=(w,))
        for s in chosen
        for w in s.workloads
        if s.name != HOST
    )
    cases = [_Case(series, gpu) for series in single]
    for section, values in record_of(gpu).items():
        for name, holder, key in _numbers(section, vars(values)):
            for factor in (0.5, 2) if isinstance(holder[key], int) else (0.8, 1.25):
                if containing in name and (line := _try(cases, holder, key, factor)):
                    yield f"{name}: {line}"


def _numbers(name: str, holder: Any, level: int = 0) -> Iterator[tuple[str, Any, Any]]:
    """Integers in a table's own columns are its keys, and stay."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, list | dict):
            yield from _numbers(f"{name}.{key}", value, level + 1)
        elif type(value) is float or (type(value) is int and level in (0, 3)):
            yield f"{name}.{key}", holder, key


def _try(cases: list[_Case], holder: Any, key: Any, factor: float) -> str | None:
    old, plans = holder[key], [case.plans() for case in cases]
    holder[key] = new = type(old)(old * factor)
    try:
        changed = [case for case, plan in zip(cases, plans, strict=True) if case.plans() != plan]
        trial = [case.seconds() for case in changed]
    except Exception as error:  # a value may give a kernel that does not fit, compile or agree
        return f"{old} -> {new} fails: {' '.join(str(error).split())[:100]}"
    finally:
        holder[key] = old
        forget_searches()
    if not changed:
        return None
    ratio = geometric_mean(time / case.seconds() for time, case in zip(trial, changed, strict=True))
    holder[key] = new if ratio < _GAIN else old
    verdict = "better" if ratio < _GAIN else "no better"
    share = f"{len(changed)}/{len(cases)}"
    return f"{old} -> {new} is {verdict}: {ratio:.2f} of the time on {share} workloads"
