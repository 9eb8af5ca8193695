"""Measures workloads: check each implementation, then time those that are right, in turns."""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import torch

from rafters.bench import environment, timer
from rafters.bench.accuracy import relative_error, tolerance
from rafters.bench.baselines import CEILING_CALLS, summary, why_missing
from rafters.bench.job import Job, PartlyChecked, job_of
from rafters.bench.results import Case, Measurement, Run, SeriesResult
from rafters.bench.timer import Call, DeviceTimer, Inputs, Timer, WallTimer, tensors_of
from rafters.bench.workload import OURS, Series, Workload, backend_of, is_baseline, is_ours

SAMPLES = 15
_BASELINE_TOLERANCE = 1e-4  # they never promised ours, and rounding must not rule one out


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
    work = workload.bytes if series.unit == "GB/s" else workload.flops

    measurements: dict[str, Measurement] = {}
    timers: dict[str, Timer] = {}
    eager_timers: dict[str, Timer] = {}
    for name in series.implementations:
        try:
            measurements[name], call = judge.examine(name, work)
            if call is None:
                continue
            on_gpu = series.device == "cuda"
            timers[name] = DeviceTimer(call, rotation) if on_gpu else WallTimer(call, job.inputs)
            if workload.eager:
                eager_timers[name] = WallTimer(call, job.inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one implementation's failure must not cost the whole run
            measurements[name] = Measurement(name, "failed", summary(error))
            timers.pop(name, None)

    for name, taken in timer.interleave(timers, samples).items():
        measurements[name].samples = _rounded(taken)
    for name, taken in timer.interleave(eager_timers, samples).items():
        measurements[name].eager_samples = _rounded(taken)
    return list(measurements.values())


class Judge:
    """Decides which implementations of a job deserve a time."""

    def __init__(self, job: Job) -> None:
        self._job, self._oracle = job, tensors_of(job.oracle())
        self._part: Callable[[Inputs], Inputs] = lambda tensors: tensors
        slack = 0.0
        if isinstance(job, PartlyChecked):
            self._part, slack = job.part, job.slack
        plain = tensors_of(job.call(f"{OURS}:torch")(*self._part(job.inputs)))
        error = self._error(plain)
        # A broken torch backend must not loosen the bound on everything else.
        error = error if error < 0.1 else 0.0
        self._bound = tolerance(error, plain[0].dtype, gradient=job.is_gradient) + slack

    def _error(self, results: Inputs) -> float:
        return max(relative_error(*pair) for pair in zip(results, self._oracle, strict=True))

    def examine(self, name: str, work: int = 0) -> tuple[Measurement, Call | None]:
        """A measurement that lacks only its samples, and the call to time if there is one."""
        job, kernel = self._job, ""
        if name in CEILING_CALLS:
            return Measurement(name, "ok", work=2 * job.inputs[0].nbytes), CEILING_CALLS[name]
        if is_baseline(name) and (reason := why_missing(name)):
            return Measurement(name, "missing", reason), None
        if is_ours(name):
            try:
                kernel = job.kernel(backend_of(name))
            except ValueError as refusal:
                return Measurement(name, "refused", str(refusal)), None

        call = job.call(name)
        call(*job.inputs)  # compiles
        results, extra_bytes = _with_extra_memory(call, job.inputs)
        error = self._error(self._part(results))
        bound = self._bound if is_ours(name) else max(self._bound, _BASELINE_TOLERANCE)
        if error > bound:
            detail = f"error {error:.2g}, allowed {bound:.2g}"
            return Measurement(
                name, "wrong", detail, error=error if error < math.inf else None
            ), None
        kernel = kernel or getattr(call, "detail", "")
        return Measurement(name, "ok", kernel, work, error, extra_bytes), call


def _with_extra_memory(call: Call, inputs: Inputs) -> tuple[Inputs, int | None]:
    if not inputs[0].is_cuda:
        return tensors_of(call(*inputs)), None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = tensors_of(call(*inputs))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return results, peak - before - sum(x.nbytes for x in results)


def _rounded(samples: list[float]) -> list[float]:
    return [float(f"{sample:.5g}") for sample in samples]
