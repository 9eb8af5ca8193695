"""Writes a saved run's tables and plots into the docs. Run from the root of a checkout.

A page asks for a table with a pair of comments, and what stands between them is replaced:

    <!-- overview softmax/widths -->
    <!-- end -->

The kinds are the keys of `_TABLES`, `headline` (which lists workloads by their full names), `setup`
(which names files), and `drawn`, `choices` and `host` (which name suites).
`docs/results/SUITE.json` holds each suite's run, and `SUITE-TOPIC.json` any of its series that were
measured apart from that.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from rafters.bench import results, tables
from rafters.bench.baselines import BASELINES
from rafters.bench.plots import save_plots, save_speedups
from rafters.bench.results import Run, SeriesResult
from rafters.bench.suites import SUITES
from rafters.bench.workload import HOST

_BLOCK = re.compile(r"(<!-- (?!end)(\w+) ([^>]+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_TABLES = {
    "overview": tables.overview,
    "errors": tables.errors,
    "shares": tables.shares,
    "eager": tables.eager,
    "first_calls": tables.first_calls,
    "memory": tables.memory,
}


def load_runs(root: Path) -> dict[str, Run]:
    return {file.stem: results.load(file) for file in sorted(root.glob("docs/results/*.json"))}


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def filled(page: str, runs: dict[str, Run]) -> str:
    return _BLOCK.sub(lambda m: f"{m[1]}{_render(m[2], m[3].split(), runs)}\n{m[4]}", page)


def _render(kind: str, names: list[str], runs: dict[str, Run]) -> str:
    if kind == "setup":
        return _setup([runs[name] for name in names])
    if kind in ("drawn", "choices"):
        table = tables.drawn if kind == "drawn" else tables.choices
        return table([_series(f"{name}/drawn", runs) for name in names]).to_markdown()
    if kind == HOST:
        return tables.host([_series(f"{name}/{HOST}", runs) for name in names]).to_markdown()
    if kind == "headline":
        return tables.headline([_series(name, runs) for name in names]).to_markdown()
    return _TABLES[kind](_series(names[0], runs)).to_markdown()


def _setup(runs: list[Run]) -> str:
    def each(items: Iterable[str]) -> str:
        *others, last = sorted(set(items))
        return f"{', '.join(others)} and {last}" if others else last

    devices, days = each(run.device for run in runs), each(run.created[:10] for run in runs)
    used = [_versions_used(run) for run in runs]
    versions = ", ".join(
        f"{name} {each(own[name] for own in used if name in own)}"
        for name in dict.fromkeys(name for own in used for name in own)
    )
    return f"Measured on one {devices}, {days}, with {versions}."


def _versions_used(run: Run) -> dict[str, str]:
    """Without those of the rivals that were only installed."""
    cases = [case for series in run.series for case in series.cases]
    timed = {m.implementation for case in cases for m in case.measurements if m.samples}
    rivals = {baseline.distribution for baseline in BASELINES.values()} - {"torch", "triton"}
    idle = rivals - {BASELINES[name].distribution for name in timed & BASELINES.keys()}
    return {name: version for name, version in run.versions.items() if name not in idle}


def series_of(suite: str, runs: dict[str, Run]) -> list[SeriesResult]:
    return [series for run in runs.values() for series in run.series if series.suite == suite]


def _listed(suite: str, runs: dict[str, Run]) -> Run:
    """All of a suite's workloads, without its drawn calls and those that time the host."""
    listed = [s for s in series_of(suite, runs) if s.seed is None and s.name != HOST]
    return replace(runs[suite], series=listed)


def _series(name: str, runs: dict[str, Run]) -> SeriesResult:
    """SUITE/SERIES, or for one workload SUITE/SERIES/LABEL. SUITE/worst has the least speedup."""
    suite, series_name, *label = name.split("/")
    if series_name == "worst":
        speedups = _listed(suite, runs).speedups()
        return _series(min(speedups, key=speedups.__getitem__), runs)
    series = {series.name: series for series in series_of(suite, runs)}[series_name]
    cases = {case.label: case for case in series.cases}
    return replace(series, cases=[cases[label[0]]]) if label else series


def publish(root: Path) -> None:
    runs = load_runs(root)
    by_suite = {suite: _listed(suite, runs) for suite in sorted(SUITES)}
    for run in by_suite.values():
        save_plots(run, root / "docs/results")
    save_speedups(by_suite, root / "docs/results/speedups.svg")
    for page in pages(root):
        page.write_text(filled(page.read_text(encoding="utf-8"), runs), encoding="utf-8")


if __name__ == "__main__":
    publish(Path.cwd())
