"""Plots: lines for a sweep, bars for any other series, and dots for all speedups."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rafters.bench.results import Case, Run, SeriesResult
from rafters.bench.workload import OURS, short_name

_COLOURS = ("#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#17becf", "#ff7f0e", "#8c564b", "#e377c2")
_TIE = 0.03
_MARKERS = "os^Dv"
_FAMILY_STYLES = {"cuda.three_pass": ":", "triton": "--"}


def save_plots(run: Run, folder: Path) -> list[Path]:
    """Writes SUITE-SERIES.svg for each series. The same run gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for series in run.series:
        figure = Figure(figsize=(9, 4.8), layout="constrained")
        axes = figure.add_subplot(title=f"{series.title}: {run.device}")
        (_lines if series.x_label else _bars)(axes, series)
        axes.set_axisbelow(True)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right center", frameon=False, handlelength=3)
        paths.append(folder / Path(f"{series.suite}-{series.name}.svg").name)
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


def _lines(axes: Axes, series: SeriesResult) -> None:
    xs = [case.x or 0 for case in series.cases]
    for i, name in enumerate(_timed(series)):
        label = short_name(name)
        axes.plot(
            xs,
            [series.in_unit(_rate(case, name)) or float("nan") for case in series.cases],
            label=label,
            color=_COLOURS[i % len(_COLOURS)],
            marker=_MARKERS[i % len(_MARKERS)],
            markersize=4,
            linewidth=2.5 if name == OURS else 1.5,
            linestyle=next((s for f, s in _FAMILY_STYLES.items() if label.startswith(f)), "-"),
        )
    ceilings = [series.in_unit(c.ceiling.rate) if c.ceiling else float("nan") for c in series.cases]
    axes.plot(xs, ceilings, label="ceiling", color="black", linestyle="-.", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set(xlabel=series.x_label, ylabel=series.unit, ylim=(0, None))


def _bars(axes: Axes, series: SeriesResult) -> None:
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
        bars = axes.barh(
            places, lengths, height, label=short_name(name), color=_COLOURS[i % len(_COLOURS)]
        )
        delegated = [bool((m := case.of(name)) and m.is_delegated) for case in series.cases]
        if any(delegated):
            axes.bar_label(bars, [" runs torch" * flag for flag in delegated], fontsize=6)
    if series.has_ceiling:
        axes.axvline(100, color="black", linestyle="-.", linewidth=1)
    axes.set_yticks(range(len(series.cases)), [case.label for case in series.cases])
    axes.set_xlabel("% of the ceiling" if series.has_ceiling else series.unit)
    axes.invert_yaxis()


def _timed(series: SeriesResult) -> list[str]:
    return [name for name in series.contenders if any(_rate(case, name) for case in series.cases)]


def _rate(case: Case, name: str) -> float:
    return measurement.rate if (measurement := case.of(name)) else 0.0
