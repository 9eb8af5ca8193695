"""The gate from two revisions to its report. It writes only to a temporary folder."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rafters.bench import commits
from rafters.bench.fingerprint import is_measured
from rafters.bench.gate import rule, scope, self_check
from rafters.bench.gate.acceptance import accept
from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.gate.report import Report
from rafters.bench.gate.rounds import Side, Sides
from rafters.bench.gate.rule import Comparison, Key, Outcome
from rafters.bench.gate.verify import verified
from rafters.bench.workload import OURS, is_ours

_Workloads = Mapping[str, self_check.Definition]


class GateError(RuntimeError):
    """The commits could not be measured."""


@dataclass(frozen=True)
class Options:
    suites: Sequence[str] = ()
    """If empty, those that the change can affect."""
    containing: str = ""
    factor: float = rule.FACTOR
    device: str = "cuda"
    timeout: float = 120.0
    """Seconds for one case."""


def gate(base: str, head: str, options: Options, tell: Callable[[str], None]) -> Report:
    """`tell` hears of the progress. Raises `GateError` or `GitError`."""
    base, head = commits.resolve(base), commits.resolve(head)
    changed = commits.changed_files(base, head)
    remarks = _blind_spots(head, changed)
    kernel_files, bench_files = scope.measured_files(changed), scope.benchmark_files(changed)
    times_kernels = bool(base == head or kernel_files or options.suites)
    if not times_kernels and not bench_files:
        return Report(base, head, [], "", [], remarks)

    with tempfile.TemporaryDirectory(prefix="rafters-gate-") as folder:
        trees = _Trees(base, head, Path(folder), options, tell)
        suites = _suites(options.suites, kernel_files, trees.offer["packages"])
        if options.device == "cuda" and not trees.offer["gpu"]:
            raise GateError("no NVIDIA GPU found; --cpu gates the small CPU set instead")
        comparisons = trees.compare_kernels(suites) if times_kernels else []
        checked, edits = trees.compare_benchmarks(bench_files) if bench_files else ([], {})

    owners = [c.key.workload.partition("/")[0] for c in checked]
    suites = list(dict.fromkeys(suites * times_kernels + owners))
    comparisons, unused = accept(comparisons + checked, commits.messages(base, head))
    device = trees.offer["gpu"] if options.device == "cuda" else "the CPU"
    setup = f"on {device} with torch {trees.offer['torch']}, allowing {options.factor - 1:+.0%}"
    if options.containing:
        remarks.append(f"Only workloads whose name holds {options.containing!r} were measured.")
    return Report(base, head, suites, setup, comparisons, remarks + unused, edits)


class _Trees:
    """Three exported trees: the base, the head with the base's benchmarks, and the head."""

    def __init__(
        self, base: str, head: str, folder: Path, options: Options, tell: Callable[[str], None]
    ) -> None:
        self._options, self._tell = options, tell
        base_files, head_files = commits.sources(base), commits.sources(head)
        bench = {name: text for name, text in base_files.items() if not is_measured(name)}
        if not bench:
            raise GateError(f"the base, {base[:8]}, has no rafters benchmarks")
        kernels = {name: text for name, text in head_files.items() if is_measured(name)}
        self._base = Side("the base", _export(base_files, folder / "base"))
        self._head = Side("the head", _export(kernels | bench, folder / "head"))
        self._whole = Side("the head's benchmarks", _export(head_files, folder / "whole"))
        try:
            self.offer = self._describe(self._base)
        except WorkerError as error:
            raise GateError(f"the benchmarks of {base[:8]} do not load: {error}") from None

    def compare_kernels(self, suites: Sequence[str]) -> list[Comparison]:
        """Both get the base's workloads and timer, or a change could pass by shrinking a shape."""
        workloads = self.offer["workloads"]
        keys = self._keys(suites, workloads)
        if not keys:
            raise self._no_case(suites)
        for side in (self._head, self._base):
            self._verify(side, keys, workloads)
        sides = Sides(self._base, self._head, self._options.timeout, self._tell)
        return rule.judge(keys, sides.measure, self._options.factor)

    def compare_benchmarks(self, files: Sequence[str]) -> tuple[list[Comparison], dict[str, str]]:
        """Also returns the edits of the workloads."""
        try:
            offer = self._describe(self._whole)
        except WorkerError as error:
            reason = f"the head's benchmarks do not load: {error}"
            return [Comparison(Key("benchmarks", OURS), False, Outcome.FAILED, remark=reason)], {}
        old, new = self.offer["workloads"], offer["workloads"]
        suites = self._options.suites or scope.benchmarked(files, offer["packages"])
        keys, former = self._keys(suites, new), self._keys(suites, old)
        edits = self_check.edits(old, new)
        if not keys:
            if not self._keys(self.offer["packages"], old):
                raise self._no_case(list(self.offer["packages"]))
            return [], edits
        self._verify(self._whole, keys, new)
        yardstick = Side("the base's benchmarks", self._head.folder, trusted=set(keys))
        sides = Sides(yardstick, self._whole, self._options.timeout, self._tell)
        unedited = {key for key in former if key.workload not in edits}
        return self_check.judge(keys, unedited, sides.measure), edits

    def _describe(self, side: Side) -> Any:
        with Worker(side.folder, self._options.timeout) as worker:
            return worker.ask("describe")

    def _verify(self, side: Side, keys: Sequence[Key], workloads: _Workloads) -> None:
        if self._options.device == "cuda":
            self._tell(f"compiling and checking {len(keys)} cases on {side.name}")
            traffic = {key: workloads[key.workload]["bytes"] for key in keys}
            free_bytes, timeout = self.offer["memory"], self._options.timeout
            side.trusted.update(verified(side.folder, traffic, free_bytes, timeout))

    def _names(self, suites: Collection[str], workloads: _Workloads) -> list[str]:
        return [
            name
            for name, definition in workloads.items()
            if name.partition("/")[0] in suites and definition["device"] == self._options.device
        ]

    def _keys(self, suites: Collection[str], workloads: _Workloads) -> list[Key]:
        return [
            Key(name, implementation)
            for name in self._names(suites, workloads)
            if self._options.containing in name
            for implementation in filter(is_ours, workloads[name]["implementations"])
        ]

    def _no_case(self, suites: Sequence[str]) -> GateError:
        if names := "\n  ".join(self._names(suites, self.offer["workloads"])):
            text = self._options.containing
            return GateError(f"--filter {text!r} matches none of these workloads:\n  {names}")
        return GateError(f"{', '.join(suites)} has no workload for this device")


def _blind_spots(head: str, changed: Sequence[str]) -> list[str]:
    remarks = []
    if "requirements.lock" in changed:
        remarks.append("requirements.lock differs, but both sides use the installed libraries.")
    if any(map(commits.installed_path, commits.uncommitted_files(head))):
        remarks.append("The working tree's uncommitted changes were not measured.")
    return remarks


def _export(files: Mapping[str, bytes], folder: Path) -> Path:
    # As a namespace package it would take what the commit lacks from an installed copy.
    for name, content in {"__init__.py": b"", **files}.items():
        path = folder / "rafters" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder


def _suites(asked: Sequence[str], files: Sequence[str], packages: Mapping[str, str]) -> list[str]:
    for suite in asked:
        if suite not in packages:
            raise GateError(f"the base has no suite {suite!r}; use one of {', '.join(packages)}")
    return list(dict.fromkeys(asked)) or scope.affected(files, packages) or list(packages)
