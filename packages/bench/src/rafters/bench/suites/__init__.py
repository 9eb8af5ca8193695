"""The suites. Each has `series.py` (what to measure, without torch) and `job.py` (how)."""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rafters.bench.host.series import host_series
from rafters.bench.suites.attention import drawn as drawn_attention
from rafters.bench.suites.attention import series as attention
from rafters.bench.suites.hadamard import series as hadamard
from rafters.bench.suites.loss import drawn as drawn_loss
from rafters.bench.suites.loss import series as loss
from rafters.bench.suites.matmul import drawn as drawn_matmul
from rafters.bench.suites.matmul import series as matmul
from rafters.bench.suites.routing import drawn as drawn_routing
from rafters.bench.suites.routing import series as routing
from rafters.bench.suites.sampling import drawn as drawn_sampling
from rafters.bench.suites.sampling import series as sampling
from rafters.bench.suites.softmax import drawn as drawn_softmax
from rafters.bench.suites.softmax import series as softmax
from rafters.bench.suites.topk import drawn as drawn_topk
from rafters.bench.suites.topk import series as topk
from rafters.bench.workload import Device, Series

SUITES: dict[str, tuple[Series, ...]] = {
    "softmax": (*softmax.SERIES, host_series("softmax", "softmax")),
    "attention": (*attention.SERIES, host_series("attention", "na2d")),
    "topk": (*topk.SERIES, host_series("topk", "topk")),
    "hadamard": (*hadamard.SERIES, host_series("hadamard", "hadamard_transform")),
    "matmul": (*matmul.SERIES, host_series("matmul", "matmul")),
    "loss": (*loss.SERIES, host_series("loss", "cross_entropy")),
    "sampling": (*sampling.SERIES, host_series("sampling", "sampling_probs", trains=False)),
    "routing": (*routing.SERIES, host_series("routing", "route")),
}
DISTRIBUTIONS = {
    "softmax": drawn_softmax.DISTRIBUTION,
    "attention": drawn_attention.DISTRIBUTION,
    "topk": drawn_topk.DISTRIBUTION,
    "matmul": drawn_matmul.DISTRIBUTION,
    "loss": drawn_loss.DISTRIBUTION,
    "sampling": drawn_sampling.DISTRIBUTION,
    "routing": drawn_routing.DISTRIBUTION,
}

_SLOW_TO_PREPARE = (
    "torch.compile",
    "liger cutedsl",
    "flex",
    "separate",
    "sglang separate",
    "sglang router",
    "flashinfer",
    "flashinfer probs",
    "flashinfer cake",
)


def package_of(suite: str) -> str:
    """The package that a suite measures, such as `rafters.softmax`."""
    package: str = importlib.import_module(f"{__name__}.{suite}").PACKAGE
    return package


def select(
    suites: Sequence[str], device: str, *, quick: bool = False, containing: str = ""
) -> list[Series]:
    """The series of `suites` (all, if empty) for a device, cut down to the chosen workloads."""
    listed = (s for suite in _known(suites) or SUITES for s in SUITES[suite] if s.device == device)
    return _cut_down(listed, quick, containing)


def draw(
    suites: Sequence[str], device: Device, count: int, seed: int, *, containing: str = ""
) -> list[Series]:
    """A series of random calls for each of `suites`; if empty, for all that have a distribution."""
    for suite in _known(suites):
        if suite not in DISTRIBUTIONS:
            raise ValueError(
                f"suite {suite!r} cannot be drawn; use one of {', '.join(DISTRIBUTIONS)}"
            )
    drawn = (DISTRIBUTIONS[s].series(device, count, seed) for s in _known(suites) or DISTRIBUTIONS)
    return _cut_down(drawn, False, containing)


def _known(suites: Sequence[str]) -> list[str]:
    for suite in suites:
        if suite not in SUITES:
            raise ValueError(f"suite {suite!r} is unknown; use one of {', '.join(SUITES)}")
    return list(dict.fromkeys(suites))


def _cut_down(offered: Iterable[Series], quick: bool, containing: str) -> list[Series]:
    chosen = []
    for series in offered:
        workloads = tuple(
            w
            for w in series.workloads
            if containing in series.name_of(w) and (w.quick or not quick)
        )
        names = tuple(n for n in series.implementations if not (quick and n in _SLOW_TO_PREPARE))
        if workloads:
            chosen.append(replace(series, workloads=workloads, implementations=names))
    return chosen
