"""Turns a series of workloads into asv benchmarks: one graph each, a line per implementation."""

import importlib
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from rafters.bench.results import Case
from rafters.bench.suites import SUITES
from rafters.bench.workload import Series, Workload, is_ours

Cases = dict[str, Case]


class Tracked(ABC):
    """asv starts a process for each value, so `setup_cache` measures the whole series at once."""

    series: ClassVar[Series]
    timeout = 3600

    def __init_subclass__(cls, suite: str, series: str) -> None:
        cls.series = next(s for s in SUITES[suite] if s.name == series)
        for workload in cls.series.workloads:
            name = "track_" + re.sub(r"\W", "_", workload.label)
            setattr(cls, name, _tracker(cls.series, workload, eager=False))
            if workload.eager:
                setattr(cls, f"{name}_eager", _tracker(cls.series, workload, eager=True))

    @abstractmethod
    def setup_cache(self) -> Cases:
        """Returns `self.measure()`. asv would run an inherited one once for all subclasses."""

    def measure(self) -> Cases:
        from rafters.bench import environment, runner

        if self.series.device != environment.default_device():
            return {}
        _require_sources_of_commit(self.series.suite)
        return {case.label: case for case in runner.measure([self.series]).series[0].cases}


def _tracker(series: Series, workload: Workload, *, eager: bool) -> Callable[..., Any]:
    def track(self: Tracked, cases: Cases, implementation: str) -> Any:
        case = cases.get(workload.label)
        if case is None or (measurement := case.of(implementation)) is None:
            return math.nan
        if is_ours(implementation) and measurement.is_fault:
            raise RuntimeError(f"{implementation} {measurement.status}: {measurement.detail}")
        samples = measurement.eager_samples if eager else measurement.samples
        # In this form a tracked value gets the statistics of a timed one.
        return {"samples": samples, "number": 1} if samples else math.nan

    vars(track).update(
        params=[list(series.implementations)],
        param_names=["implementation"],
        unit="seconds",
        pretty_name=series.name_of(workload) + " (Python loop)" * eager,
        # By default any edit of this file would make old results incomparable.
        version=workload.version,
    )
    return track


def _require_sources_of_commit(suite: str) -> None:
    """A package that an old commit lacks would silently come from the working tree."""
    if checkout := os.environ.get("ASV_BUILD_DIR"):
        for name in (
            "rafters.core",
            importlib.import_module(f"rafters.bench.suites.{suite}").PACKAGE,
        ):
            file = Path(str(importlib.import_module(name).__file__)).resolve()
            if not file.is_relative_to(Path(checkout).resolve()):
                raise RuntimeError(f"this commit has no {name}")
