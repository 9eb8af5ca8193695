"""The distribution of drawn attention layers."""

import random
from dataclasses import replace
from math import prod
from typing import TypeVar

from rafters.bench.drawing import Distribution, log_uniform, size
from rafters.bench.suites.attention.series import Layer
from rafters.bench.workload import CEILINGS, OURS, Device, Series, Workload

_ELEMENTS = {"cuda": (2**22, 2**26), "cpu": (2**11, 2**15)}  # of the queries
_MOST_PRODUCTS = {"cuda": 2**35, "cpu": 2**21}  # those elements times a window's keys
_RANK_WEIGHTS = {1: 3, 2: 11, 3: 6}
_DTYPE_WEIGHTS = {"bfloat16": 12, "float16": 5, "float32": 3}
_DIM_WEIGHTS = {12: 1, 16: 1, 20: 1, 24: 1, 32: 5, 36: 1, 48: 2, 64: 5, 72: 1, 96: 1, 128: 3}
_WIDE_DIMS = (192, 256, 384)
_LONGEST_WINDOW = {1: 2048, 2: 49, 3: 13}
_SIDES = {1: (256, 65_536), 2: (7, 512), 3: (4, 128)}
_TRIES = 200
_KERNELS = tuple(f"{OURS}:{name}" for name in ("cuda.strip", "cuda.wgmma", "triton.halo"))

_T = TypeVar("_T")


def _one_of(rng: random.Random, weights: dict[_T, int]) -> _T:
    return rng.choices(list(weights), list(weights.values()))[0]


def _draw(rng: random.Random, device: Device) -> Workload | None:
    """Only the sizes are drawn again to meet the limits, so the options keep their shares."""
    rank, dtype, dim = (
        _one_of(rng, _RANK_WEIGHTS),
        _one_of(rng, _DTYPE_WEIGHTS),
        _one_of(rng, _DIM_WEIGHTS),
    )
    value_dim = rng.choice([*_DIM_WEIGHTS, *_WIDE_DIMS]) if rng.random() < 0.1 else dim
    is_dilated, is_strided, is_causal = (rng.random() < share for share in (0.2, 0.1, 0.15))
    has_bias, has_mask, has_extra = (rng.random() < share for share in (0.2, 0.15, 0.1))
    fewest, most = _ELEMENTS[device]
    for _ in range(_TRIES):
        first, rest = (log_uniform(rng, 3, _LONGEST_WINDOW[rank]) | 1 for _ in range(2))
        window = (first if rank == 3 else rest, *[rest] * (rank - 1))
        dilation = log_uniform(rng, 2, 8) if is_dilated else 1
        grid = [size(rng, *_SIDES[rank]) for _ in window]
        heads = log_uniform(rng, 1, 32)
        image = prod(grid) * heads * max(dim, value_dim)
        batch = log_uniform(rng, fewest, most) // image
        fits = all(k * dilation <= n for k, n in zip(window, grid, strict=True))
        if (
            fits
            and batch * image >= fewest
            and batch * image * prod(window) <= _MOST_PRODUCTS[device]
        ):
            break
    else:
        return None
    layer = Layer(
        "-".join(["x".join(map(str, window)), f"d{dim}", dtype]),
        (batch, *grid, heads, dim),
        window,
        stride=tuple(rng.randint(1, k) for k in window) if is_strided else 1,
        dilation=dilation,
        dtype=dtype,
        bias=has_bias,
        value_dim=value_dim if value_dim != dim else None,
        causal=(True, *[False] * (rank - 1)) if is_causal else None,
        key_mask=has_mask,
        additional_keys=log_uniform(rng, 1, 256) if has_extra else 0,
    )
    is_backward = rng.random() < 0.5
    return replace(layer, name=layer.name + "-backward" * is_backward).workload(is_backward)


DISTRIBUTION = Distribution(
    Series("attention", "drawn", "Drawn attention layers", (OURS, *_KERNELS, *CEILINGS), ()), _draw
)
