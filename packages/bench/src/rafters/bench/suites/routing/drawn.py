"""The distribution of drawn routers."""

import random

from rafters.bench.drawing import Distribution, launch_and_copy, log_uniform, size
from rafters.bench.suites.routing.series import workload
from rafters.bench.workload import OURS, Device, Series, Workload

_MOST_TOKENS = {"cuda": 2**16, "cpu": 64}


def _draw(rng: random.Random, device: Device) -> Workload | None:
    tokens, experts = log_uniform(rng, 1, _MOST_TOKENS[device]), size(rng, 8, 512)
    k, groups = log_uniform(rng, 1, 16), rng.choice([1, 1, 4, 8])
    if experts % groups or min(experts // groups, experts // k) < 2:
        return None
    options = {"groups": groups, "kept_groups": max(groups // 2, 1), "biased": rng.random() < 0.4}
    others = {"score": rng.choice(["softmax", "sigmoid"]), "normalize": rng.random() < 0.7}
    dtype = rng.choice(["float32", "bfloat16"])
    return workload(f"{k}-of-{experts}-{dtype}", tokens, experts, k, dtype, options | others)


DISTRIBUTION = Distribution(
    Series("routing", "drawn", "Drawn routers", (OURS, "torch"), (), floor=launch_and_copy), _draw
)
