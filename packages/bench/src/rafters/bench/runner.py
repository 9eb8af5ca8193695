"""Measures workloads: check each implementation, then time those that are right, in turns."""

import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from statistics import median

import torch

from rafters.bench import environment, timer
from rafters.bench.baselines import BASELINES, CEILING_CALLS, summary
from rafters.bench.job import job_of
from rafters.bench.judge import Judge
from rafters.bench.results import Case, Measurement, Run, SeriesResult
from rafters.bench.timer import Call, DeviceTimer, Inputs, Rested, Timer, WallTimer
from rafters.bench.workload import CEILINGS, Series, Workload

SAMPLES = 15

_COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 22}


def measure(
    chosen: Sequence[Series],
    samples: int = SAMPLES,
    on_start: Callable[[str], None] = lambda _: None,
) -> Run:
    """`on_start` is told the name of each workload."""
    results = []
    for series in chosen:
        cases = []
        for workload in series.workloads:
            on_start(series.name_of(workload))
            cases.append(measure_case(series, workload, samples))
            torch.cuda.empty_cache()
        results.append(
            SeriesResult(
                series.suite,
                series.name,
                series.title,
                series.unit,
                series.x_label,
                cases,
                series.seed,
            )
        )
    return run_of(results, dict.fromkeys(series.suite for series in chosen))


def run_of(results: list[SeriesResult], measured: Iterable[str]) -> Run:
    """With today's date, machine and sources. `measured` names suites."""
    return Run(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        device=environment.device_name(),
        versions=environment.versions(),
        source_hash=environment.source_hash(),
        series=results,
        suite_hashes={suite: environment.source_hash(suite=suite) for suite in measured},
    )


def measure_case(
    series: Series, workload: Workload, samples: int = SAMPLES, *, check: bool = True
) -> Case:
    """Turn `check` off only for results that have been checked elsewhere."""
    needed = timer.copies_to_outrun_cache(workload.bytes, torch.device(series.device))
    try:
        with timer.capturable_stream(series.device):
            copies = min(needed, timer.MAX_COPIES)
            measurements = _measure_all(series, workload, copies, samples, check)
    except torch.OutOfMemoryError:
        reason = "the workload does not fit in this GPU's memory"
        measurements = [Measurement(name, "refused", reason) for name in series.implementations]
    return Case(
        label=workload.label,
        parameters=dict(workload.parameters),
        bytes=workload.bytes,
        flops=workload.flops,
        x=workload.x,
        warm=needed > timer.MAX_COPIES or series.device == "cpu",
        measurements=measurements,
        floor=series.floor(workload, _copy_rate(series.device)) if series.floor else None,
    )


@functools.cache
def _copy_rate(device: str) -> float:
    """Bytes read plus written per second, by the faster of the two copies of a large tensor."""
    with timer.capturable_stream(device):
        x = torch.rand(_COPY_BYTES[device] // 4, device=device)
        timers = {name: _timer_of(CEILING_CALLS[name], [(x,)]) for name in CEILINGS}
        return 2 * x.nbytes / min(map(median, timer.interleave(timers, SAMPLES).values()))


def _timer_of(call: Call, rotation: Sequence[Inputs]) -> Timer:
    return DeviceTimer(call, rotation) if rotation[0][0].is_cuda else WallTimer(call, rotation[0])


def _measure_all(
    series: Series, workload: Workload, copies: int, samples: int, check: bool
) -> list[Measurement]:
    job = job_of(series, workload)
    judge = Judge(job, check)
    rotation = [job.inputs, *(tuple(x.clone() for x in job.inputs) for _ in range(copies - 1))]

    hungry = [n for n in series.implementations if n in BASELINES and BASELINES[n].lowers_clocks]
    measurements: dict[str, Measurement] = {}
    for names in ([n for n in series.implementations if n not in hungry], hungry):
        measurements |= _in_turns(names, judge, rotation, series, workload, samples)
    return [measurements[name] for name in series.implementations]


def _in_turns(
    names: Sequence[str],
    judge: Judge,
    rotation: Sequence[Inputs],
    series: Series,
    workload: Workload,
    samples: int,
) -> dict[str, Measurement]:
    inputs, work = rotation[0], workload.bytes if series.unit == "GB/s" else workload.flops
    measurements: dict[str, Measurement] = {}
    timers: dict[str, Timer] = {}
    eager_timers: dict[str, Timer] = {}
    for name in names:
        try:
            measurements[name], call = judge.examine(name, work)
            if call is None:
                continue
            timers[name] = _timer_of(call, [timer.inputs_for(call, x) for x in rotation])
            if hasattr(call, "eager_timer"):
                eager_timers[name] = call.eager_timer()
            elif workload.eager:
                eager_timers[name] = WallTimer(call, inputs, workload.eager_calls)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one implementation's failure must not cost the whole run
            measurements[name] = Measurement(name, "failed", summary(error))
            timers.pop(name, None)

    if series.rest_seconds:
        timers = {name: Rested(own, series.rest_seconds) for name, own in timers.items()}
    if seconds := series.sustained_seconds:
        timers = {name: timer.Sustained(own, seconds) for name, own in timers.items()}
    for name, taken in timer.interleave(timers, samples).items():
        measurements[name].samples = _rounded(taken)
    for name, taken in timer.interleave(eager_timers, samples).items():
        measurements[name].eager_samples = _rounded(taken)
    return measurements


def _rounded(samples: list[float]) -> list[float]:
    return [float(f"{sample:.5g}") for sample in samples]
