"""Plots: lines for a sweep, bars for any other series, and dots for all speedups."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rafters.bench.results import Case, Run, SeriesResult
from rafters.bench.workload import OURS, short_name

_COLOURS = ("#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#17becf", "#ff7f0e", "#8c564b", "#e377c2")
_TIE = 0.03
_MARKERS = "os^Dv"
_FAMILY_STYLES = {"cuda.three_pass": ":", "triton": "--"}
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For text from a run's file. matplotlib would read what lies between two `$` as a formula."""

_Entries = list[tuple[Any, str]]
"""Of a legend: what was drawn, and its name."""


def save_plots(run: Run, folder: Path) -> list[Path]:
    """Writes SUITE-SERIES.svg for each series. The same run gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for series in run.series:
        height = min(max(4.8, len(series.cases) // 6), 100)
        figure = Figure(figsize=(9, height), layout="constrained")
        axes = figure.add_subplot()
        axes.set_title(_printable(f"{series.title}: {run.device}"), **_PLAIN)
        entries = (_lines if series.x_label else _bars)(axes, series)
        axes.set_axisbelow(True)
        axes.grid(alpha=0.3)
        if entries:
            _legend(figure, entries)
        paths.append(folder / (re.sub(r"[^\w .-]", "_", f"{series.suite}-{series.name}") + ".svg"))
        _save(figure, paths[-1])
    return paths


def save_speedups(runs: Mapping[str, Run], path: Path) -> None:
    """A row for each suite, and a dot for each of its workloads."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.add_subplot(title="Every workload against its best rival", xlabel="Speedup")
    labels = []
    for row, (suite, run) in enumerate(runs.items()):
        speedups = list(run.speedups().values())
        heights = [row + (i % 7 - 3) / 12 for i in range(len(speedups))]
        colours = [_COLOURS[x > 1] if abs(x - 1) > _TIE else "grey" for x in speedups]
        axes.scatter(speedups, heights, s=16, c=colours, alpha=0.7, linewidths=0)
        wins, losses = sum(x > 1 + _TIE for x in speedups), sum(x < 1 - _TIE for x in speedups)
        ties = len(speedups) - wins - losses
        labels.append(f"{suite}\n{wins} faster, {ties} within {_TIE:.0%}, {losses} slower")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.hashsalt": "rafters", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _printable(text: str) -> str:
    """An SVG file cannot hold a control character."""
    return "".join(c if c.isprintable() else " " for c in text)


def _legend(figure: Figure, entries: _Entries) -> None:
    """The names are set afterwards, or those that start with `_` would be left out."""
    handles, names = zip(*entries, strict=True)
    legend = figure.legend(
        handles, [""] * len(names), loc="outside right center", frameon=False, handlelength=3
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=_printable(name), **_PLAIN)


def _lines(axes: Axes, series: SeriesResult) -> _Entries:
    entries: _Entries = []
    xs = [case.x or 0 for case in series.cases]
    for i, name in enumerate(_timed(series)):
        label = short_name(name)
        (line,) = axes.plot(
            xs,
            [series.in_unit(_rate(case, name)) or float("nan") for case in series.cases],
            color=_COLOURS[i % len(_COLOURS)],
            marker=_MARKERS[i % len(_MARKERS)],
            markersize=4,
            linewidth=2.5 if name == OURS else 1.5,
            linestyle=next((s for f, s in _FAMILY_STYLES.items() if label.startswith(f)), "-"),
        )
        entries.append((line, label))
    ceilings = [series.in_unit(c.ceiling.rate) if c.ceiling else float("nan") for c in series.cases]
    (ceiling,) = axes.plot(xs, ceilings, color="black", linestyle="-.", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xlabel(_printable(series.x_label or ""), **_PLAIN)
    axes.set(ylabel=series.unit, ylim=(0, None))
    return [*entries, (ceiling, "ceiling")]


def _bars(axes: Axes, series: SeriesResult) -> _Entries:
    entries: _Entries = []
    names = _timed(series)
    height = 0.8 / max(len(names), 1)
    for i, name in enumerate(names):
        places = [row - 0.4 + (i + 0.5) * height for row in range(len(series.cases))]
        lengths = [
            100 * (case.share_of(name) or 0)
            if series.has_ceiling
            else series.in_unit(_rate(case, name))
            for case in series.cases
        ]
        bars = axes.barh(places, lengths, height, color=_COLOURS[i % len(_COLOURS)])
        entries.append((bars, short_name(name)))
        delegated = [bool((m := case.of(name)) and m.is_delegated) for case in series.cases]
        if any(delegated):
            axes.bar_label(bars, [" runs torch" * flag for flag in delegated], fontsize=6)
    if series.has_ceiling:
        axes.axvline(100, color="black", linestyle="-.", linewidth=1)
    labels = [_printable(case.label) for case in series.cases]
    axes.set_yticks(range(len(labels)), labels, **_PLAIN)
    axes.set_xlabel("% of the ceiling" if series.has_ceiling else series.unit)
    axes.invert_yaxis()
    return entries


def _timed(series: SeriesResult) -> list[str]:
    return [name for name in series.contenders if any(_rate(case, name) for case in series.cases)]


def _rate(case: Case, name: str) -> float:
    return measurement.rate if (measurement := case.of(name)) else 0.0
