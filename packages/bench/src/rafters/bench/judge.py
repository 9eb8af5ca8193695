"""Decides which implementations of a job deserve a time."""

import functools
import math
from collections.abc import Callable

import torch

from rafters.bench.accuracy import relative_error, tolerance
from rafters.bench.baselines import CEILING_CALLS, why_missing
from rafters.bench.job import Bounded, Exact, Job, PartlyChecked, UnsupportedError
from rafters.bench.results import Measurement
from rafters.bench.timer import Call, Inputs, inputs_for, tensors_of
from rafters.bench.workload import (
    ALL_CEILINGS,
    DENSE_CEILING,
    DENSE_FLOPS,
    OURS,
    READ_CEILINGS,
    backend_of,
    is_baseline,
    is_ours,
)

_BASELINE_TOLERANCE = 1e-4  # they never promised ours, and rounding must not rule one out

Check = Callable[[Inputs, Inputs, bool], tuple[float | None, str | None]]
"""From results, their oracle and whether they are ours, to their error and their fault."""


class Judge:
    def __init__(self, job: Job, check: bool = True) -> None:
        """Without `check`, results are taken on trust, and no oracle is computed."""
        self._job, self._is_trusting = job, not check

    @functools.cached_property
    def _oracle(self) -> Inputs:
        """Only on demand: there may be none for a workload that everyone refuses."""
        return tensors_of(self._job.oracle())

    @functools.cached_property
    def _check(self) -> Check:
        job = self._job
        if isinstance(job, Exact):
            return lambda *compared: (None, job.fault(*compared))
        return _within_tolerance(job, self._oracle)

    def examine(self, name: str, work: int = 0) -> tuple[Measurement, Call | None]:
        """A measurement that lacks only its samples, and the call to time if there is one."""
        job, kernel = self._job, ""
        if name in CEILING_CALLS:
            moved = job.inputs[0].nbytes * (1 if name in READ_CEILINGS else 2)
            return Measurement(name, "ok", work=moved), CEILING_CALLS[name]
        if is_baseline(name) and (reason := why_missing(name)):
            return Measurement(name, "missing", reason), None
        if is_ours(name):
            try:
                kernel = job.kernel(backend_of(name))
            except ValueError as refusal:
                return Measurement(name, "refused", str(refusal)), None
        try:
            call = job.call(name)
        except UnsupportedError as refusal:
            return Measurement(name, "refused", str(refusal)), None

        if name in ALL_CEILINGS:  # it does other work, so there is no oracle
            return Measurement(
                name, "ok", work=DENSE_FLOPS if name == DENSE_CEILING else work
            ), call
        kernel = kernel or getattr(call, "detail", "")
        if self._is_trusting:
            return Measurement(name, "ok", kernel, work), call

        # First, so that their temporaries and the results do not need memory at once.
        check = self._check
        oracle = tensors_of(call.oracle()) if hasattr(call, "oracle") else self._oracle
        call(*inputs_for(call, job.inputs))  # compiles
        results, extra_bytes = _with_extra_memory(call, inputs_for(call, job.inputs))
        error, fault = check(results, oracle, is_ours(name))
        if fault:
            return Measurement(name, "wrong", fault, error=error), None
        return Measurement(name, "ok", kernel, work, error, extra_bytes), call


def _within_tolerance(job: Job, usual_oracle: Inputs) -> Check:
    def part(tensors: Inputs) -> Inputs:
        return job.part(tensors) if isinstance(job, PartlyChecked) else tensors

    def error_of(results: Inputs, oracle: Inputs) -> float:
        return max(relative_error(*pair) for pair in zip(results, oracle, strict=True))

    plain = tensors_of(job.call(f"{OURS}:torch")(*part(job.inputs)))
    plain_error = error_of(plain, usual_oracle)
    # A broken torch backend must not loosen the bound on everything else.
    plain_error = plain_error if plain_error < 0.1 else 0.0
    promised = tolerance(plain_error, plain[0].dtype, gradient=job.is_gradient)
    promised += job.slack if isinstance(job, PartlyChecked) else 0.0
    promised = job.bound(plain_error) if isinstance(job, Bounded) else promised

    def check(results: Inputs, oracle: Inputs, ours: bool) -> tuple[float | None, str | None]:
        error = error_of(part(results), oracle)
        bound = (
            promised if ours else max(promised, _BASELINE_TOLERANCE, tolerance(0, results[0].dtype))
        )
        fault = f"error {error:.2g}, allowed {bound:.2g}" if error > bound else None
        return error if error < math.inf else None, fault

    return check


def _with_extra_memory(call: Call, inputs: Inputs) -> tuple[Inputs, int | None]:
    if not inputs[0].is_cuda:
        return tensors_of(call(*inputs)), None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = tensors_of(call(*inputs))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return results, max(peak - before - sum(x.nbytes for x in results), 0)
