"""The distribution of drawn calls of the sampler."""

import random

from rafters.bench.drawing import Distribution, launch_and_copy, log_uniform, size
from rafters.bench.suites.sampling.series import workload
from rafters.bench.workload import ITEM_BYTES, OURS, Device, Series, Workload

_MOST = {"cuda": (512, 2**18), "cpu": (8, 2**11)}  # rows and tokens


def _draw(rng: random.Random, device: Device) -> Workload:
    rows, width = log_uniform(rng, 1, _MOST[device][0]), size(rng, 2**10, _MOST[device][1])
    offered = {
        "top_k": log_uniform(rng, 1, 1000),
        "top_p": round(rng.uniform(0.5, 0.99), 2),
        "min_p": round(rng.uniform(0.01, 0.2), 2),
    }
    filters = {x: y for x, y in offered.items() if rng.random() < (0.15 if x == "min_p" else 0.5)}
    name = "-".join(f"{x}={y}" for x, y in filters.items())
    spread, temperature = round(rng.uniform(1, 5), 1), round(rng.uniform(0.5, 1.2), 2)
    dtype = rng.choice(list(ITEM_BYTES))
    return workload(rows, name, dtype, width, spread=spread, temperature=temperature, **filters)


DISTRIBUTION = Distribution(
    Series("sampling", "drawn", "Drawn samplers", (OURS, "torch"), (), floor=launch_and_copy), _draw
)
