"""The distribution of drawn float32 products."""

import random
from dataclasses import replace

from rafters.bench.drawing import Distribution, size
from rafters.bench.suites.matmul.series import REST_SECONDS, workload
from rafters.bench.workload import OURS, Device, Series, Workload

_LONGEST = {"cuda": 2**17, "cpu": 2**10}
_VOLUMES = {"cuda": (2**29, 2**36), "cpu": (2**15, 2**21)}  # M * N * K
_MOST_BYTES = 2 << 30
# A float32 product takes three 16-bit ones, at the burst rate of Hopper's tensor cores.
_PRODUCTS, _TENSOR_FLOPS = 3, 800e12


def _draw(rng: random.Random, device: Device) -> Workload | None:
    m, n, k = (size(rng, 8, _LONGEST[device]) for _ in range(3))
    column_major = [rng.random() < 0.5 for _ in range(2)]
    layout = "".join("t" if flag else "n" for flag in column_major)
    plain, (least, most) = workload((m, n, k), "float32", f"-{layout}"), _VOLUMES[device]
    if not least <= m * n * k <= most or plain.bytes >= _MOST_BYTES:
        return None
    return replace(plain, parameters={**plain.parameters, "column_major": column_major})


def _floor(workload: Workload, copy_rate: float) -> float:
    return max(workload.bytes / copy_rate, _PRODUCTS * workload.flops / _TENSOR_FLOPS)


DISTRIBUTION = Distribution(
    Series(
        "matmul",
        "drawn",
        "Drawn float32 products",
        (OURS, "torch"),
        (),
        "TFLOP/s",
        rest_seconds=REST_SECONDS,
        floor=_floor,
    ),
    _draw,
)
