"""A run's tables, for the terminal and for Markdown."""

from dataclasses import dataclass
from statistics import median, quantiles

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from rafters.bench.results import Case, Measurement, SeriesResult
from rafters.bench.workload import (
    ALL_CEILINGS,
    DENSE_CEILING,
    OURS,
    PRODUCTS_CEILING,
    READ_CEILINGS,
    is_baseline,
    is_ours,
    short_name,
)

WARM_NOTE = "* The data stays in cache from call to call."


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns are aligned left, the others right."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def to_rich(self) -> RichTable:
        table = RichTable(title=Text(self.title), box=box.SIMPLE_HEAD, collapse_padding=True)
        for i, name in enumerate(self.header):
            justify_left = i < self.text_columns
            table.add_column(
                Text(name), justify="left" if justify_left else "right", overflow="fold"
            )
        for row in self.rows:
            table.add_row(*map(Text, row))
        return table

    def to_markdown(self) -> str:
        rule = ["---" if i < self.text_columns else "--:" for i in range(len(self.header))]
        return "\n".join(f"| {' | '.join(row)} |" for row in [self.header, rule, *self.rows])


def detailed(series: SeriesResult) -> Table:
    """A row for each implementation of each workload."""
    rows = []
    for case in series.cases:
        shown = [m for m in case.measurements if m.implementation not in ALL_CEILINGS]
        shown = [m for m in shown if m.status != "missing"] + [m for m in [case.ceiling] if m]
        for i, m in enumerate(shown):
            is_rival = m.implementation not in ALL_CEILINGS
            rows.append(
                [
                    "" if i else _label(case),
                    _name(m),
                    _time(m),
                    _rate(series, m),
                    _number(case.share(m), ".0%"),
                    _number(case.speedup(m) if is_rival else None, ".2f", "x"),
                    _number(m.error, ".0e"),
                    _mebibytes(m),
                ]
            )
    figures = ["us", series.unit, "ceiling", "vs best", "error", "extra MiB"]
    return Table(series.title, ["workload", "implementation", *figures], rows, text_columns=2)


def overview(series: SeriesResult) -> Table:
    """A row for each workload: everyone's microseconds, then how "auto" compares."""
    baselines = [name for name in series.implementations if is_baseline(name)]
    is_dense = DENSE_CEILING in series.implementations
    rows = []
    for case in series.cases:
        if ours := case.of(OURS):
            rows.append(
                [
                    _label(case),
                    ours.detail if ours.samples else "",
                    *(_time(m) for m in [ours, *map(case.of, baselines)]),
                    *[_rate(series, m) for m in (ours, case.ceiling) if is_dense],
                    _number(case.share(ours), ".0%") if series.has_ceiling else _rate(series, ours),
                    *[_number(case.speedup(ours), ".2f", "x")] * bool(baselines),
                ]
            )
    measure = f"Of {_ceiling_name(series)} rate" if series.has_ceiling else series.unit
    header = ["Workload", "Kernel", OURS, *baselines, *[series.unit, "cuDNN's"] * is_dense, measure]
    header += ["Speedup"] * bool(baselines)
    return Table(series.title, header, rows, text_columns=2)


def headline(chosen: list[SeriesResult]) -> Table:
    """A row for each workload: "auto" against the best baseline."""
    rows = [
        [
            f"{_kind(series)} {_label(case)}",
            best.implementation,
            _time(best),
            _time(ours) + " (torch)" * ours.is_delegated,
            _number(case.speedup(ours), ".2f", "x"),
            f"{case.share(ours):.0%} of a {_ceiling_name(series)}"
            if series.has_ceiling and series.unit == "GB/s"
            else f"{_rate(series, ours)} {series.unit}",
        ]
        for series in chosen
        for case in series.cases
        if (ours := case.of(OURS)) and (best := case.best_baseline)
    ]
    header = ["Workload", "Best rival", "Its us", "Our us", "Speedup", "Our rate"]
    return Table("", header, rows, text_columns=2)


def drawn(chosen: list[SeriesResult]) -> Table:
    """A row for each series of drawn calls. Its figures count the calls that both sides timed."""
    rows = []
    for series in chosen:
        pairs = [(c.speedup(m), c.share(m)) for c in series.cases if (m := c.of(OURS))]
        timed = [(speedup, share) for speedup, share in pairs if speedup and share]
        figures = [""] * 4
        if timed:
            speedups, shares = zip(*timed, strict=True)
            tenth = quantiles(shares, n=10, method="inclusive")[0] if timed[1:] else shares[0]
            figures = [f"{x:.2f}x" for x in (min(speedups), median(speedups))]
            figures += [f"{x:.0%}" for x in (tenth, median(shares))]
        rows.append([series.suite, str(series.seed), f"{len(timed)} of {len(pairs)}", *figures])
    names = ["Worst speedup", "Median speedup", "Tenth-percentile share", "Median share"]
    return Table(
        "Drawn calls against torch and the floor", ["Suite", "Seed", "Timed", *names], rows
    )


def choices(chosen: list[SeriesResult]) -> Table:
    """A row for each series of drawn calls: "auto" beside the best of our kernels."""
    rows = []
    for series in chosen:
        pairs = [(c, m) for c in series.cases if (m := c.of(OURS)) and m.samples]
        ratios = [best.rate / m.rate for c, m in pairs if (best := c.best(is_ours))]
        shares = [share for c, m in pairs if (share := c.share(m))]
        figures = [
            str(sum(ratio <= 1.1 for ratio in ratios)),
            _number(max(ratios, default=None), ".2f", "x"),
        ]
        figures.append(_number(median(shares) if shares else None, ".0%"))
        rows.append(
            [series.suite, str(series.seed), f"{len(pairs)} of {len(series.cases)}", *figures]
        )
    names = ["Within 10% of the best", "Worst time", "Median share"]
    return Table("Drawn calls against our best kernel", ["Suite", "Seed", "Timed", *names], rows)


def errors(series: SeriesResult) -> Table:
    """A row for each workload: what "auto" takes, then everyone's microseconds and error."""
    names = [name for name in series.contenders if name != OURS]
    rows = [
        [
            _label(case),
            ours.detail if ours.samples else "",
            _number(case.speedup(ours), ".2f", "x"),
            *(_time_and_error(case.of(name)) for name in names),
        ]
        for case in series.cases
        if (ours := case.of(OURS))
    ]
    header = ["Workload", "Auto takes", "Its speedup", *map(short_name, names)]
    return Table(series.title, header, rows, text_columns=2)


def shares(series: SeriesResult) -> Table:
    """For a sweep: a row for each implementation, with its share of the ceiling."""
    rows = [
        [short_name(name), *(_number(case.share_of(name), ".0%") for case in series.cases)]
        for name in series.contenders
    ]
    return Table(series.title, [str(series.x_label), *(f"{c.x:,}" for c in series.cases)], rows)


def eager(series: SeriesResult) -> Table:
    """The workloads that were also timed in a Python loop."""
    cases = [case for case in series.cases if any(m.eager_samples for m in case.measurements)]
    names = [n for n in series.contenders if any((m := c.of(n)) and m.eager_samples for c in cases)]
    rows = [[case.label, *map(_eager_time, map(case.of, names))] for case in cases]
    return Table("Wall time per call in a Python loop, us", ["Workload", *names], rows)


def host(chosen: list[SeriesResult]) -> Table:
    """A row for each suite's small call, and a column for each loop: ours, then torch's."""

    def times(case: Case) -> str:
        return " / ".join(filter(None, (microseconds(m.eager_seconds) for m in case.measurements)))

    rows = [[f"`{s.cases[0].parameters['operator']}`", *map(times, s.cases)] for s in chosen]
    loops = [case.parameters["loop"].replace("-", " ").capitalize() for case in chosen[0].cases]
    rows = [row + [""] * (1 + len(loops) - len(row)) for row in rows]  # not all train
    return Table("", ["Ours / torch, us", *loops], rows)


def first_calls(series: SeriesResult) -> Table:
    def milliseconds(m: Measurement | None) -> str:
        return "" if m is None else _number(m.seconds and m.seconds * 1e3, ",.0f") or m.status

    names = series.implementations
    rows = [[case.label, *map(milliseconds, map(case.of, names))] for case in series.cases]
    return Table("", ["First call, ms", *map(short_name, names)], rows)


def memory(series: SeriesResult) -> Table:
    """Peak memory beyond the inputs and the results."""
    names = series.contenders
    rows = [[case.label, *map(_mebibytes, map(case.of, names))] for case in series.cases]
    return Table("Peak memory beyond inputs and results, MiB", ["Workload", *names], rows)


def remarks(series: SeriesResult) -> list[str]:
    """What the tables leave unsaid: warm data, and why an implementation has no time."""
    lines = [WARM_NOTE] * any(case.warm for case in series.cases)
    for case in series.cases:
        for m in case.measurements:
            if m.status == "missing":
                lines.append(f"{m.implementation} is missing: {m.detail}")
            elif m.is_fault or (m.status == "refused" and m.implementation == OURS):
                lines.append(f"{case.label}: {m.implementation} {m.status}: {m.detail}")
    return list(dict.fromkeys(lines))


def _kind(series: SeriesResult) -> str:
    """The suite, and what its workloads' labels leave to their series."""
    if series.suite == "sampling":
        return f"{series.suite} {series.name}"
    return series.suite + " backward" * series.name.endswith("backward")


def _ceiling_name(series: SeriesResult) -> str:
    if DENSE_CEILING in series.implementations:
        return "dense"
    if PRODUCTS_CEILING in series.implementations:
        return "products'"
    return "read" if READ_CEILINGS[0] in series.implementations else "copy"


def _label(case: Case) -> str:
    return case.label + "*" * case.warm


def _name(measurement: Measurement) -> str:
    name = measurement.implementation
    if measurement.samples and measurement.detail and (name == OURS or is_baseline(name)):
        return f"{name} ({measurement.detail})"
    return short_name(name)


def _rate(series: SeriesResult, measurement: Measurement | None) -> str:
    rate = series.in_unit(measurement.rate if measurement else 0)
    return _number(rate or None, ",.0f" if rate > 100 else ".1f")


def _time(measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    return microseconds(measurement.seconds) or measurement.status


def _eager_time(measurement: Measurement | None) -> str:
    if measurement is None or not measurement.eager_samples:
        return ""
    return microseconds(measurement.eager_seconds) + " (torch)" * measurement.is_delegated


def _time_and_error(measurement: Measurement | None) -> str:
    if measurement is None or not measurement.samples or measurement.error is None:
        return _time(measurement)
    return f"{_time(measurement)} ({measurement.error:.1e})".replace("e-0", "e-")


def _mebibytes(measurement: Measurement | None) -> str:
    extra = measurement.extra_bytes if measurement else None
    return "" if extra is None else f"{extra / 2**20:,.1f}"


def microseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return format(seconds * 1e6, ".2f" if seconds < 1e-5 else ".1f" if seconds < 1e-4 else ",.0f")


def _number(value: float | None, form: str, suffix: str = "") -> str:
    return "" if value is None else format(value, form) + suffix
