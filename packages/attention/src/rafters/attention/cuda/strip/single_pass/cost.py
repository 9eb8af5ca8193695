"""Chooses between the single pass's tilings and two passes, by models of their times in cycles."""

import itertools
from collections.abc import Sequence
from math import ceil, inf, prod

from rafters.attention.cuda.strip.cost import overlapped
from rafters.attention.cuda.strip.single_pass.tiling import Choice, Shape, choices, tiling_of
from rafters.attention.cuda.strip.splits import SCHEDULERS
from rafters.attention.cuda.strip.variants import TILE_TOKENS, box_grain
from rafters.core.device import Gpu
from rafters.core.integers import bucket, ceil_div, round_up
from rafters.core.symbolic import lift, specialized
from rafters.core.tuning import cached_search, tuning

_UNIT_BYTES = 64  # of a token, in the models


def best_choice(shape: Shape, bucket_bits: int, gpu: Gpu) -> Choice | None:
    """None if two passes are faster. The search runs on rounded sizes."""
    windows = tuple(window.bucketed(bucket_bits) for window in shape.windows)
    typical = shape._replace(windows=windows, batches=bucket(shape.batches, bucket_bits))
    choice = _fastest(specialized(typical), gpu)
    return choice if choice and lift(_beats_two_passes, shape, choice, gpu) else None


@cached_search
def _fastest(shape: Shape, gpu: Gpu) -> Choice | None:
    best = min(choices(shape), key=lambda choice: _cycles(shape, choice, gpu), default=None)
    return best if best and _beats_two_passes(shape, best, gpu) else None


def _beats_two_passes(shape: Shape, choice: Choice, gpu: Gpu) -> bool:
    return _cycles(shape, choice, gpu) < _two_pass_cycles(shape, gpu)


def _factor(shape: Shape, factors: Sequence[float]) -> float:
    """By how much the shape's kind slows the arithmetic."""
    kind = (
        shape.token_bytes == 128,
        shape.token_bytes > 128,
        shape.biased,
        shape.rank == 1,
        shape.rank == 3,
    )
    return prod(itertools.compress(factors, kind))


def _traffic(shape: Shape, gpu: Gpu) -> float:
    """Of one tensor, in units for each SM."""
    tokens = shape.batches * shape.heads * prod(window.length for window in shape.windows)
    return tokens * shape.token_bytes / _UNIT_BYTES / gpu.sm_count


def _cycles(shape: Shape, choice: Choice, gpu: Gpu) -> float:
    tiling, tuned = tiling_of(shape, choice, gpu), tuning(gpu, "single_pass_attention")
    keys = prod(window.size for window in shape.windows)
    if not tiling.resident or (choice.walks and keys < tuned.min_keys_to_walk):
        return inf
    pairs = tiling.row_band * prod(map(min, tiling.band, tiling.tiles))
    walks = choice.walks
    warp = (tuned.per_tile[walks] + pairs * tuned.per_pair[walks]) * _factor(shape, tuned.factors)
    blocks = min(tiling.resident, ceil_div(shape.heads * tiling.blocks_per_head, gpu.sm_count))
    waves = ceil_div(shape.heads * tiling.blocks_per_head, blocks * gpu.sm_count)
    queue = blocks * prod(tiling.tiles) / SCHEDULERS
    step = warp * ((queue + ceil(queue)) / 2 + tuned.unhidden_warps[walks])
    computing = waves * (tiling.steps + tuned.extra_steps[walks]) * step
    return float(tuned.start + overlapped(computing, tuned.per_unit * _traffic(shape, gpu)))


def _two_pass_cycles(shape: Shape, gpu: Gpu) -> float:
    tuned = tuning(gpu, "two_pass_attention")
    tiles, halo = shape.batches * shape.heads / gpu.sm_count, 1
    for axis, window, grain in zip(shape.axes, shape.windows, box_grain(shape.rank), strict=True):
        tiles *= axis.tiles * window.dilation
        halo *= round_up(min(axis.side + window.size - window.stride, window.group_length()), grain)
    tile = (tuned.per_tile + tuned.per_pair * halo / TILE_TOKENS) * _factor(shape, tuned.factors)
    cycles = tuned.start + overlapped(tiles * tile, tuned.per_unit * _traffic(shape, gpu))
    return float(cycles * (tuned.saved_factor if shape.could_save_scores else 1))
