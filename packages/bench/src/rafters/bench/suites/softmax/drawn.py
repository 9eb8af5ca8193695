"""The distribution of drawn softmax calls."""

import random

from rafters.bench.drawing import Distribution, log_uniform, size
from rafters.bench.suites.softmax.series import stored, workload
from rafters.bench.workload import CEILINGS, ITEM_BYTES, OURS, Device, Series, Workload

_ELEMENTS = {"cuda": (2**22, 2**27), "cpu": (2**12, 2**16)}
_WIDEST = 2**20
_INNER_SHARE = 0.35
# The axes of [outer, width, inner] as they lie in memory, slowest first.
_ORDERS = {"": [0, 1, 2], "-inner-first": [0, 2, 1], "-width-first": [1, 0, 2]}
_ORDER_WEIGHTS = (3, 1, 1)


def _draw(rng: random.Random, device: Device) -> Workload | None:
    fewest, most = _ELEMENTS[device]
    elements = log_uniform(rng, fewest, most)
    width = size(rng, 2, min(_WIDEST, elements // 2))
    inner = size(rng, 2, elements // width) if rng.random() < _INNER_SHARE else 1
    outer = elements // (width * inner)
    if outer * width * inner < fewest:
        return None
    plain = workload((outer, width, inner), rng.choice(list(ITEM_BYTES)), dim=1)
    (layout,) = rng.choices(list(_ORDERS), _ORDER_WEIGHTS)
    return stored(plain, _ORDERS[layout], layout)


DISTRIBUTION = Distribution(
    Series("softmax", "drawn", "Drawn softmax calls", (OURS, "torch", *CEILINGS), ()), _draw
)
