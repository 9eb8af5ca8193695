"""Puts a run that `rafters bench --json` saved on another machine into asv's history."""

import importlib
import os
import re
from pathlib import Path
from typing import Any

from asv.console import log

from rafters.bench import commits, results
from rafters.bench.fingerprint import fingerprint
from rafters.bench.results import ResultFileError, Run
from rafters.bench.suites import SUITES

from . import REPLAYED, history
from .tracking import Tracked, trackers

_SEARCHED_COMMITS = 200


def replay(conf: Any, file: Path, revision: str | None) -> int:
    """Returns asv's exit code. A file is refused before anything is stored."""
    run = results.load(file)
    benchmarks = _benchmarks(file, run)
    commit = _commit_of(file, run, revision, conf.branches[0])
    # asv draws a line for each Python version, so it must be the measuring machine's.
    python = re.match(r"\d+\.\d+", run.versions.get("python", ""))
    machine = history.machine_of(run.device)
    if not python or not machine:
        raise ResultFileError(f"{file} is damaged: it lacks its device or its Python version")
    lacking = (
        m for _, case in run.named_cases() for m in case.measurements if m.status == "missing"
    )
    for name in dict.fromkeys(m.implementation for m in lacking):
        log.warning(f"the baseline {name} was missing where {file} was measured")
    os.environ[REPLAYED] = str(file.resolve())
    try:
        return history.run(
            conf, machine, [commit], bench=benchmarks, env_spec=[f"sources:{python[0]}"]
        )
    finally:
        del os.environ[REPLAYED]


def _commit_of(file: Path, run: Run, revision: str | None, branch: str) -> str:
    if revision is None:
        candidates = commits.first_parents(branch, _SEARCHED_COMMITS)
        place = f"any of the last {len(candidates)} commits of {branch}"
    else:
        candidates = [commits.resolve(revision)]
        place = f"{revision} ({candidates[0][:8]})"
    for commit in candidates:
        if _has_measured(run, commits.sources(commit)):
            return commit
    raise ResultFileError(
        f"{file} is from another commit: the sources that it measured are not those of {place}"
    )


def _has_measured(run: Run, sources: dict[str, bytes]) -> bool:
    if not run.suite_hashes:  # an older file, which has only the hash of all packages
        return fingerprint(sources) == run.source_hash
    suites = {series.suite for series in run.series} & set(SUITES)
    return all(fingerprint(sources, suite) == run.suite_hashes.get(suite) for suite in suites)


def _benchmarks(file: Path, run: Run) -> list[str]:
    """Patterns for just what the run holds, so that a partial run erases no stored value."""
    for suite in SUITES:
        importlib.import_module(f"{__package__}.{suite}")
    cases = dict(run.named_cases())
    patterns = []
    for tracked in Tracked.__subclasses__():
        owner = f"{tracked.__module__.removeprefix(f'{__package__}.')}.{tracked.__name__}"
        for workload in tracked.series.workloads:
            name = tracked.series.name_of(workload)
            if (case := cases.get(name)) is None:
                continue
            if case.parameters != workload.parameters:
                raise ResultFileError(f"{file} measured {name} with other parameters than today's")
            present = [m.implementation for m in case.measurements if m.status != "missing"]
            lines = "|".join(re.escape(repr(line)) for line in present)
            methods = "|".join(trackers(tracked.series, workload))
            patterns.append(rf"^{re.escape(owner)}\.({methods})\(({lines})\)$")
    if not patterns:
        raise ResultFileError(f"{file} holds none of the workloads that are tracked")
    return patterns
