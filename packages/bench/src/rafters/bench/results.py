"""A run's results, and the JSON file that holds them. docs/benchmarks.md describes the format."""

import dataclasses
import json
import math
import statistics
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rafters.bench import files
from rafters.bench.workload import ALL_CEILINGS, HOST, OURS, YARDSTICKS, Unit, is_baseline, is_ours

FORMAT = 1
_OPTIONAL_KEYS = ("floor", "seed", "suite_hashes")
"""A file has these only where they are set. A reader that predates them passes over them."""

Status = Literal["ok", "missing", "refused", "failed", "wrong"]


class ResultFileError(ValueError):
    """A file cannot be read as a run."""


@dataclass
class Measurement:
    implementation: str
    status: Status
    detail: str = ""
    """Which kernel ran, or why there is no time."""
    work: int = 0
    """Bytes or FLOPs per call, as the series' unit has it."""
    error: float | None = None
    extra_bytes: int | None = None
    """Peak memory beyond the inputs and the result."""
    samples: list[float] = field(default_factory=list)
    eager_samples: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not all(0 < sample < math.inf for sample in self.samples + self.eager_samples):
            raise ValueError(f"the samples of {self.implementation} must be positive seconds")

    @property
    def is_fault(self) -> bool:
        return self.status in ("failed", "wrong")

    @property
    def is_delegated(self) -> bool:
        """Whether "auto" took the "torch" backend, so that the time is not our kernel's."""
        return self.implementation == OURS and self.detail == "torch"

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def eager_seconds(self) -> float | None:
        return statistics.median(self.eager_samples) if self.eager_samples else None

    @property
    def rate(self) -> float:
        """Work per second; 0 without a time."""
        return self.work / self.seconds if self.seconds else 0.0


@dataclass
class Case:
    label: str
    parameters: dict[str, Any]
    bytes: int
    flops: int
    x: int | None
    warm: bool
    """Its data stayed in cache from call to call."""
    measurements: list[Measurement]
    floor: float | None = None
    """The least seconds that the hardware allows, where no ceiling is timed."""

    def of(self, implementation: str) -> Measurement | None:
        return next((m for m in self.measurements if m.implementation == implementation), None)

    def best(self, among: Callable[[str], bool]) -> Measurement | None:
        timed = [m for m in self.measurements if m.samples and among(m.implementation)]
        return max(timed, key=lambda m: m.rate, default=None)

    @property
    def ceiling(self) -> Measurement | None:
        return self.best(ALL_CEILINGS.__contains__)

    @property
    def best_baseline(self) -> Measurement | None:
        return self.best(is_baseline)

    def share(self, measurement: Measurement) -> float | None:
        """Of the ceiling."""
        if self.floor and measurement.seconds:
            return self.floor / measurement.seconds
        return _ratio(measurement, self.ceiling)

    def share_of(self, implementation: str) -> float | None:
        return self.share(measurement) if (measurement := self.of(implementation)) else None

    def speedup(self, measurement: Measurement) -> float | None:
        """Over the best baseline."""
        return _ratio(measurement, self.best_baseline)


def _ratio(measurement: Measurement, other: Measurement | None) -> float | None:
    return measurement.rate / other.rate if other and other.rate and measurement.rate else None


@dataclass
class SeriesResult:
    suite: str
    name: str
    title: str
    unit: Unit
    x_label: str | None
    cases: list[Case]
    seed: int | None = None
    """Set if the workloads were drawn at random."""

    @property
    def implementations(self) -> list[str]:
        return list(dict.fromkeys(m.implementation for c in self.cases for m in c.measurements))

    @property
    def contenders(self) -> list[str]:
        """Ours and the baselines, without the ceilings."""
        return [name for name in self.implementations if name not in ALL_CEILINGS]

    @property
    def has_ceiling(self) -> bool:
        is_timed = any(name in ALL_CEILINGS for name in self.implementations)
        return is_timed or any(case.floor for case in self.cases)

    def in_unit(self, rate: float) -> float:
        return rate / (1e9 if self.unit == "GB/s" else 1e12)


@dataclass
class Run:
    created: str
    device: str
    versions: dict[str, str]
    source_hash: str
    series: list[SeriesResult]
    suite_hashes: dict[str, str] = field(default_factory=dict)
    """For each suite, of its own package and `core`. `source_hash` covers all packages."""

    def named_cases(self) -> list[tuple[str, Case]]:
        """Each case, with the name that `Series.name_of` gives its workload."""
        return [(f"{s.suite}/{s.name}/{c.label}", c) for s in self.series for c in s.cases]

    def speedups(self) -> dict[str, float]:
        """By name, of "auto" over the best rival, for each workload that has one."""
        return {
            name: speedup
            for name, case in self.named_cases()
            if f"/{HOST}/" not in name and not any(map(case.of, YARDSTICKS))
            if (ours := case.of(OURS)) and (speedup := case.speedup(ours))
        }

    def faults(self) -> list[str]:
        """Where one of our own implementations failed or was wrong."""
        return [
            f"{name}: {m.implementation} {m.status}: {m.detail}"
            for name, case in self.named_cases()
            for m in case.measurements
            if is_ours(m.implementation) and m.is_fault
        ]


def save(run: Run, path: Path) -> None:
    """Replaces the file whole or not at all. Raises OSError."""

    def present(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in items if k not in _OPTIONAL_KEYS or v not in (None, {})}

    data = {"format": FORMAT, **dataclasses.asdict(run, dict_factory=present)}
    files.replace(path, json.dumps(data, allow_nan=False) + "\n")


def load(path: Path) -> Run:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ResultFileError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ResultFileError(f"{path} is not JSON: {error}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ResultFileError(f"{path} is not a result file: `rafters bench --json` writes one")
    if version > FORMAT:
        raise ResultFileError(
            f"{path} has format {version}, and this rafters reads up to {FORMAT}: upgrade it"
        )
    try:
        run: Run = _parse(Run, data, "run")
    except ValueError as error:
        raise ResultFileError(f"{path} is damaged: {error}") from None
    return run


def _parse(kind: Any, value: Any, place: str) -> Any:
    """A JSON value as the annotated type. Unknown keys are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _parse(arguments[0], value, place)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        if missing := hints.keys() - value.keys() - {*_OPTIONAL_KEYS}:
            raise ValueError(f"{place} lacks {', '.join(sorted(missing))}")
        return kind(**{k: _parse(hints[k], value[k], f"{place}.{k}") for k in hints if k in value})
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, f"{place}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {k: _parse(arguments[1], item, f"{place}.{k}") for k, item in value.items()}
    if kind in (Any, type(value)) or (kind, type(value)) == (float, int):
        return value
    if origin is Literal and value in arguments:
        return value
    raise ValueError(f"{place} cannot be {value!r:.60}")
