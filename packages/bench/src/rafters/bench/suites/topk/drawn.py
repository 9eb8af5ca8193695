"""The distribution of drawn top-k calls."""

import random

from rafters.bench.drawing import Distribution, launch_and_copy, log_uniform, size
from rafters.bench.suites.topk.series import plain_workload
from rafters.bench.workload import ITEM_BYTES, OURS, Device, Series, Workload

_ELEMENTS = {"cuda": (2**21, 2**27), "cpu": (2**11, 2**16)}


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


DISTRIBUTION = Distribution(
    Series("topk", "drawn", "Drawn top-k calls", (OURS, "torch"), (), floor=launch_and_copy), _draw
)
