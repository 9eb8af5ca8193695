"""The distribution of drawn calls of `cross_entropy`."""

import random

from rafters.bench.drawing import Distribution, launch_and_copy, log_uniform, size
from rafters.bench.suites.loss.series import of_logits
from rafters.bench.workload import ITEM_BYTES, OURS, Device, Series, Workload

_ELEMENTS = {"cuda": (2**22, 2**28), "cpu": (2**12, 2**16)}


def _draw(rng: random.Random, device: Device) -> Workload:
    elements = log_uniform(rng, *_ELEMENTS[device])
    classes, dtype = size(rng, 10, min(2**18, elements)), rng.choice(list(ITEM_BYTES))
    shape, backward = (elements // classes, classes), rng.random() < 0.7
    # A float16 mean is scaled, or its gradient would underflow.
    upstream = float(shape[0]) if backward and dtype == "float16" else 1.0
    name = dtype + "-training" * backward
    return of_logits(shape, name, dtype=dtype, backward=backward, upstream=upstream)


DISTRIBUTION = Distribution(
    Series("loss", "drawn", "Drawn losses", (OURS, "torch"), (), floor=launch_and_copy), _draw
)
