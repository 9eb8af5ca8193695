"""Turns a series of workloads into asv benchmarks: one graph each, a line per implementation."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from rafters.bench import results
from rafters.bench.results import Case, Measurement
from rafters.bench.suites import SUITES, package_of
from rafters.bench.workload import ALL_CEILINGS, HOST, OURS, Series, Workload, is_baseline, is_ours

from . import REPLAYED

Cases = dict[str, Case]


class Tracked(ABC):
    """asv starts a process for each value, so `setup_cache` measures the whole series at once."""

    series: ClassVar[Series]
    timeout = 3600

    def __init_subclass__(cls, suite: str, series: str) -> None:
        cls.series = next(s for s in SUITES[suite] if s.name == series)
        for workload in cls.series.workloads:
            for name, tracker in trackers(cls.series, workload).items():
                setattr(cls, name, tracker)

    @abstractmethod
    def setup_cache(self) -> Cases:
        """Returns `self.measure()`. asv would run an inherited one once for all subclasses."""

    def measure(self) -> Cases:
        if file := os.environ.get(REPLAYED):
            run = results.load(Path(file))
        else:
            from rafters.bench import environment

            if self.series.device != environment.default_device() or _predates(self.series):
                return {}
            from rafters.bench import runner

            run = runner.measure([self.series])
        own = (s for s in run.series if (s.suite, s.name) == (self.series.suite, self.series.name))
        return {case.label: case for series in own for case in series.cases}


def trackers(series: Series, workload: Workload) -> dict[str, Callable[..., Any]]:
    """A workload's benchmarks. asv keeps their history by these names."""
    name = "track_" + re.sub(r"\W", "_", workload.label)
    lines = _in_drawing_order(series.implementations)

    def peak_bytes(m: Measurement) -> float:
        return math.nan if m.extra_bytes is None else workload.bytes + m.extra_bytes

    def tracker(
        value: Callable[[Measurement], Any], suffix: str, unit: str, lines: list[str]
    ) -> Callable[..., Any]:
        def track(self: Tracked, cases: Cases, implementation: str) -> Any:
            case = cases.get(workload.label)
            if case is None or (measurement := case.of(implementation)) is None:
                return math.nan
            if is_ours(implementation) and measurement.is_fault:
                raise RuntimeError(f"{implementation} {measurement.status}: {measurement.detail}")
            return value(measurement)

        vars(track).update(
            params=[lines],
            param_names=["implementation"],
            unit=unit,
            pretty_name=series.name_of(workload) + suffix,
            # By default any edit of this file would make old results incomparable.
            version=workload.version,
        )
        return track

    found = {name: tracker(lambda m: _timed(m.samples), "", "seconds", lines)}
    if workload.eager:
        found[f"{name}_eager"] = tracker(
            lambda m: _timed(m.eager_samples), " (Python loop)", "seconds", lines
        )
    if workload.memory:
        contenders = [line for line in lines if line not in ALL_CEILINGS]
        found[f"{name}_memory"] = tracker(peak_bytes, " (peak memory)", "bytes", contenders)
    return found


def _timed(samples: list[float]) -> Any:
    """In this form a tracked value gets the statistics of a timed one."""
    return {"samples": samples, "number": 1} if samples else math.nan


def _in_drawing_order(implementations: tuple[str, ...]) -> list[str]:
    """A graph opens with its first eight lines. Forced kernels are listed slowest first."""
    forced = [name for name in implementations if is_ours(name) and name != OURS]
    rivals = [name for name in implementations if name == OURS or is_baseline(name)]
    return rivals + forced[::-1] + [name for name in implementations if name in ALL_CEILINGS]


def _predates(series: Series) -> bool:
    """Whether the commit lacks what the series needs, which would come from the working tree."""
    if not (checkout := os.environ.get("ASV_BUILD_DIR")):
        return False
    needed = ["rafters/core", package_of(series.suite).replace(".", "/")]
    needed += ["rafters/core/inspection.py"] * (series.name == HOST)
    return not all(any(Path(checkout).glob(f"packages/*/src/{path}")) for path in needed)
