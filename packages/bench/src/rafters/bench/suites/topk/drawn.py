"""The distribution of drawn top-k calls."""

import random

from rafters.bench.drawing import Distribution, log_uniform, size
from rafters.bench.suites.topk.series import plain_workload
from rafters.bench.workload import ITEM_BYTES, OURS, Device, Series, Workload

_ELEMENTS = {"cuda": (2**21, 2**27), "cpu": (2**11, 2**16)}
_LAUNCH_SECONDS = 2e-6


def _draw(rng: random.Random, device: Device) -> Workload | None:
    fewest, most = _ELEMENTS[device]
    elements = log_uniform(rng, fewest, most)
    width = size(rng, 4, elements)
    rows = elements // width
    if rows * width < fewest:
        return None
    k, dtype = size(rng, 1, width // 2), rng.choice(list(ITEM_BYTES))
    return plain_workload(
        rows, width, k, dtype, sort=rng.random() < 0.5, largest=rng.random() < 0.8
    )


def _floor(workload: Workload, copy_rate: float) -> float:
    return _LAUNCH_SECONDS + workload.bytes / copy_rate


DISTRIBUTION = Distribution(
    Series("topk", "drawn", "Drawn top-k calls", (OURS, "torch"), (), floor=_floor), _draw
)
