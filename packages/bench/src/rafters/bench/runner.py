"""Measures workloads: check each implementation, then time those that are right, in turns."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import torch

from rafters.bench import environment, timer
from rafters.bench.baselines import BASELINES, summary
from rafters.bench.job import job_of
from rafters.bench.judge import Judge
from rafters.bench.results import Case, Measurement, Run, SeriesResult
from rafters.bench.timer import DeviceTimer, Inputs, Rested, Timer, WallTimer
from rafters.bench.workload import Series, Workload

SAMPLES = 15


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
                series.suite, series.name, series.title, series.unit, series.x_label, cases
            )
        )
    return Run(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        device=environment.device_name(),
        versions=environment.versions(),
        source_hash=environment.source_hash(),
        series=results,
    )


def measure_case(series: Series, workload: Workload, samples: int = SAMPLES) -> Case:
    needed = timer.copies_to_outrun_cache(workload.bytes, torch.device(series.device))
    try:
        with timer.capturable_stream(series.device):
            measurements = _measure_all(series, workload, min(needed, timer.MAX_COPIES), samples)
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
    )


def _measure_all(
    series: Series, workload: Workload, copies: int, samples: int
) -> list[Measurement]:
    job = job_of(series, workload)
    judge = Judge(job)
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
            on_gpu = inputs[0].is_cuda
            timers[name] = DeviceTimer(call, rotation) if on_gpu else WallTimer(call, inputs)
            if workload.eager:
                eager_timers[name] = WallTimer(call, inputs, workload.eager_calls)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one implementation's failure must not cost the whole run
            measurements[name] = Measurement(name, "failed", summary(error))
            timers.pop(name, None)

    if series.rest_seconds:
        timers = {name: Rested(own, series.rest_seconds) for name, own in timers.items()}
    for name, taken in timer.interleave(timers, samples).items():
        measurements[name].samples = _rounded(taken)
    for name, taken in timer.interleave(eager_timers, samples).items():
        measurements[name].eager_samples = _rounded(taken)
    return measurements


def _rounded(samples: list[float]) -> list[float]:
    return [float(f"{sample:.5g}") for sample in samples]
