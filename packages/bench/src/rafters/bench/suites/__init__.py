"""The suites. Each has `series.py` (what to measure, without torch) and `job.py` (how)."""

from collections.abc import Sequence
from dataclasses import replace

from rafters.bench.suites.attention import series as attention
from rafters.bench.suites.hadamard import series as hadamard
from rafters.bench.suites.matmul import series as matmul
from rafters.bench.suites.softmax import series as softmax
from rafters.bench.suites.topk import series as topk
from rafters.bench.workload import Series

SUITES: dict[str, tuple[Series, ...]] = {
    "softmax": softmax.SERIES,
    "attention": attention.SERIES,
    "topk": topk.SERIES,
    "hadamard": hadamard.SERIES,
    "matmul": matmul.SERIES,
}

_SLOW_TO_PREPARE = ("torch.compile", "liger cutedsl", "flex", "separate", "sglang separate")


def select(
    suites: Sequence[str], device: str, *, quick: bool = False, containing: str = ""
) -> list[Series]:
    """The series of `suites` (all, if empty) for a device, cut down to the chosen workloads."""
    for suite in suites:
        if suite not in SUITES:
            raise ValueError(f"suite {suite!r} is unknown; use one of {', '.join(SUITES)}")
    chosen = []
    for series in (s for suite in dict.fromkeys(suites or SUITES) for s in SUITES[suite]):
        workloads = tuple(
            w
            for w in series.workloads
            if containing in series.name_of(w) and (w.quick or not quick)
        )
        names = tuple(n for n in series.implementations if not (quick and n in _SLOW_TO_PREPARE))
        if workloads and series.device == device:
            chosen.append(replace(series, workloads=workloads, implementations=names))
    return chosen
