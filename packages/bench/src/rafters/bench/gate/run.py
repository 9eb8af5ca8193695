"""The gate from two revisions to its report. It writes only to a temporary folder."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rafters.bench import commits
from rafters.bench.fingerprint import is_measured
from rafters.bench.gate import rule, scope
from rafters.bench.gate.acceptance import accept
from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.gate.report import Report
from rafters.bench.gate.rounds import Sides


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
    files = scope.measured_files(changed)
    if base != head and not files and not options.suites:
        return Report(base, head, [], "", [], remarks)

    with tempfile.TemporaryDirectory(prefix="rafters-gate-") as folder:
        sides = Sides(Path(folder, "base"), Path(folder, "head"), options.timeout, tell)
        _export(base, head, sides)
        try:
            with Worker(sides.base, options.timeout) as worker:
                offer = worker.ask("describe", options.device)
        except WorkerError as error:
            raise GateError(f"the benchmarks of {base[:8]} do not load: {error}") from None
        suites = _suites(options.suites, files, offer["packages"])
        if options.device == "cuda" and not offer["gpu"]:
            raise GateError("no NVIDIA GPU found; --cpu gates the small CPU set instead")
        keys = _keys(suites, options.containing, offer["workloads"])
        if options.device == "cuda":
            sides.compile_kernels(keys)
        comparisons = rule.judge(keys, sides.measure, options.factor)

    comparisons, unused = accept(comparisons, commits.messages(base, head))
    device = offer["gpu"] if options.device == "cuda" else "the CPU"
    setup = f"on {device} with torch {offer['torch']}, allowing {options.factor - 1:+.0%}"
    if options.containing:
        remarks.append(f"Only workloads whose name holds {options.containing!r} were measured.")
    return Report(base, head, suites, setup, comparisons, remarks + unused)


def _blind_spots(head: str, changed: Sequence[str]) -> list[str]:
    remarks = []
    if "requirements.lock" in changed:
        remarks.append("requirements.lock differs, but both sides use the installed libraries.")
    if scope.measured_files(commits.uncommitted_files(head)):
        remarks.append("The working tree's uncommitted changes were not measured.")
    return remarks


def _export(base: str, head: str, sides: Sides) -> None:
    """Both get the base's workloads and timer, or a change could pass by shrinking a shape."""
    base_files = commits.sources(base)
    bench = {name: text for name, text in base_files.items() if not is_measured(name)}
    if not bench:
        raise GateError(f"the base, {base[:8]}, has no rafters benchmarks")
    kernels = {name: text for name, text in commits.sources(head).items() if is_measured(name)}
    for folder, files in ((sides.base, base_files), (sides.head, kernels | bench)):
        # As a namespace package it would take what the commit lacks from an installed copy.
        for name, content in {"__init__.py": b"", **files}.items():
            path = folder / "rafters" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _suites(asked: Sequence[str], files: Sequence[str], packages: Mapping[str, str]) -> list[str]:
    for suite in asked:
        if suite not in packages:
            raise GateError(f"the base has no suite {suite!r}; use one of {', '.join(packages)}")
    return list(dict.fromkeys(asked)) or scope.affected(files, packages) or list(packages)


def _keys(
    suites: Sequence[str], containing: str, workloads: Mapping[str, list[str]]
) -> list[rule.Key]:
    offered = [name for name in workloads if name.partition("/")[0] in suites]
    keys = [
        rule.Key(name, one) for name in offered if containing in name for one in workloads[name]
    ]
    if not offered:
        raise GateError(f"{', '.join(suites)} has no workload for this device")
    if not keys:
        names = "\n  ".join(offered)
        raise GateError(f"--filter {containing!r} matches none of these workloads:\n  {names}")
    return keys
