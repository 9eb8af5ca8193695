"""Which kernel "auto" takes: the fastest by a fitted model of each one's time.

A forward and its backward must take the same kernel, which then rounds their logits alike. So the
model is of the geometric mean of their times, and reads only the forward's inputs, `rounded`.
"""

import itertools
from collections.abc import Sequence
from math import prod, sqrt
from typing import NamedTuple

from rafters.attention.cuda import packing
from rafters.attention.cuda.sm90 import geometry
from rafters.attention.cuda.sm90 import limits as sm90_limits
from rafters.attention.cuda.sm90.tiling import padded_dim, tiling_of
from rafters.attention.cuda.strip.cost import least_cycles, overlapped
from rafters.attention.cuda.strip.orientation import oriented
from rafters.attention.cuda.strip.variants import has_wide_values, token_bytes
from rafters.attention.problem import Problem, rounded
from rafters.attention.triton import tiling as triton_tiling
from rafters.core.backend import gpu
from rafters.core.integers import round_up
from rafters.core.tuning import tuning


class Work(NamedTuple):
    """What a kernel would do on one SM."""

    tiles: float
    keys: float  # that a tile is multiplied with
    width: float  # of a token as it is padded, in units of 128 bytes


def prefers_strip(problem: Problem) -> bool:
    """It reads unpacked rows element by element. For wide values, nothing else is near."""
    if has_wide_values(problem) or not packing.are_packed(problem, "q", "k", "v"):
        return has_wide_values(problem)
    problem = rounded(problem)
    return _time(problem, "strip") < _time(problem, "wgmma" if _beats_triton(problem) else "triton")


def prefers_wgmma(problem: Problem) -> bool:
    return _beats_triton(rounded(problem))


def _beats_triton(problem: Problem) -> bool:
    """Whether `cuda.wgmma` does. Triton's backward can take many times what its model says with a
    bias, whose gradient few programs sum, and with rows of 8 bytes, which it cannot vectorize."""
    if sm90_limits.refusal(problem) or not _fills_the_sms(problem):
        return False
    if problem.operands["rpb"] or packing.access_bytes(problem) == 8:
        return True
    return _time(problem, "wgmma") < _time(problem, "triton")


def _fills_the_sms(problem: Problem) -> bool:
    """With the tiles of `cuda.wgmma`, a quarter of them at least. The fit had no smaller calls."""
    return 4 * geometry.work_tiles(problem, tiling_of(problem)) >= gpu(problem).sm_count


def _time(problem: Problem, kernel: str) -> float:
    """In microseconds."""
    model = tuning(problem.gpu, f"{kernel}_attention_time")
    work, itemsize = _WORK[kernel](problem), problem["q"].dtype.itemsize
    tile = model.per_tile[itemsize == 4] + model.per_key * work.keys
    tile *= work.width ** model.width_power[itemsize == 4]
    tile *= (problem.dim * itemsize / 128) ** model.row_power
    tile *= prod(itertools.compress(model.factors, _kinds_of(problem)))
    traffic = sum(prod(problem[name].shape) for name in "qv") * itemsize / gpu(problem).sm_count
    computing = (work.tiles + model.idle_tiles) * tile
    return float(model.start + overlapped(computing, model.per_byte * traffic))


def _kinds_of(problem: Problem) -> Sequence[bool]:
    """In the order of a model's `factors`."""
    return (
        problem["q"].dtype.itemsize == 4,
        problem.operands["rpb"] is not None,
        problem.operands["mask"] is not None,
        packing.access_bytes(problem) == 8,
        problem.extra_keys > 0,
        len(problem.windows) == 1,
        len(problem.windows) == 3,
    )


def _strip_work(problem: Problem) -> Work:
    """It has a model of its own, whose thousands of cycles stand for the tiles. That lacks only
    the additional keys, as a share of a box, and the share of channels that are not padding."""
    queries, keys = (oriented(problem, kernel) for kernel in ("forward", "key_gradient"))
    cycles = sqrt(prod(least_cycles(x.problem, x.variant) for x in (queries, keys)))
    extra = round_up(problem.extra_keys, 16) / (prod(queries.variant.box) + 64)
    used_bytes = (problem.dim + problem.value_dim) / 2 * problem["q"].dtype.itemsize
    return Work(cycles / 1000, extra, used_bytes / token_bytes(problem))


def _wgmma_work(problem: Problem) -> Work:
    """Its products take channels in steps of 16, and its stages in steps of 64."""
    tiling, dims = tiling_of(problem), (problem.dim, problem.value_dim)
    return Work(
        geometry.work_tiles(problem, tiling) / gpu(problem).sm_count,
        tiling.steps * tiling.width + round_up(problem.extra_keys, 64),
        (padded_dim(problem) + sum(round_up(dim, 16) for dim in dims) / 2) / 128,
    )


def _triton_work(problem: Problem) -> Work:
    """Its tiles vary in size, so their keys are counted for 64 queries."""
    programs, scores = triton_tiling.forward_work(problem)
    channels = sum(max(triton_tiling.padded(dim), 32) for dim in (problem.dim, problem.value_dim))
    width = channels / 2 * problem["q"].dtype.itemsize / 128
    return Work(programs / gpu(problem).sm_count, scores / 64, width)


_WORK = {"strip": _strip_work, "wgmma": _wgmma_work, "triton": _triton_work}
