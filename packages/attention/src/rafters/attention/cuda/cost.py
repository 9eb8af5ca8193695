"""Chooses a split by a model of its time, in cycles.

The constants were fitted on an H100, to some 11,000 timed splits of 40 layers of all ranks and
dtypes. On those, the model's choice took 1.4% longer than the best on average, and 12% at worst.
"""

from math import ceil, prod

from rafters.attention.cuda import splits
from rafters.attention.cuda.layout import largest_box
from rafters.attention.cuda.splits import SCHEDULERS, Split
from rafters.attention.cuda.variants import KERNELS, OCTET, TILE_TOKENS, Variant, token_bytes
from rafters.attention.problem import Problem
from rafters.core.backend import gpu
from rafters.core.integers import ceil_div

_PER_TILE, _PER_OCTET = 210, 50
_PER_PRODUCT_BYTE = {2: 0.17, 4: 0.66}  # by the size of an element
_UNHIDDEN_WARPS = 0.75  # a scheduler waits as if it had so many more
_BARRIER_SHARE = 0.007  # for each warp that has no other block to hide behind
_DEVICE_BYTES, _L2_BYTES = 20, 23  # for one SM in one cycle
_CROWDING_SHARE = 0.028  # of device memory's time, for each resident warp
_LATE_ROWS, _START = 1200, 3200
_LEAST_TAPERED_STEPS = 32


def best_split(problem: Problem, variant: Variant) -> Split:
    model = _Model(problem, variant)
    split = min(splits.candidates(problem, variant), key=model.cycles)
    # An SM that holds one block is as slow as its strip, and those at a border are slower.
    long_parts = gpu(problem).sm_count // split.strips
    is_uneven = split.resident == 1 and model.tail(split) > 0
    if is_uneven and 0 < long_parts <= split.steps // _LEAST_TAPERED_STEPS:
        return split.tapered(long_parts)
    return split


def blocks_at_once(problem: Problem, split: Split) -> int:
    """On one SM."""
    return min(split.resident, ceil_div(split.strips * split.parts, gpu(problem).sm_count))


class _Model:
    def __init__(self, problem: Problem, variant: Variant) -> None:
        self.problem, self.variant, self.token_bytes = problem, variant, token_bytes(problem)
        self.tiles = prod(splits.tiles_in_group(problem, variant))
        products = (2 + KERNELS.index(variant.kernel)) * self.token_bytes / variant.slices
        octet = _PER_OCTET + products * _PER_PRODUCT_BYTE[problem["q"].dtype.itemsize]
        self.tile_cycles = _PER_TILE + octet * prod(variant.inner_box) / OCTET
        widest, usual = (
            prod(box[1:]) for box in (largest_box(problem, variant), variant.inner_box)
        )
        self.border_excess = max(widest / usual - 1, 0)

    def tail(self, split: Split) -> float:
        """In blocks' times. The last to end are those at a border, unless all are."""
        return self.border_excess * max(1 - 2 / prod(split.blocks[1:]), 0) / 2

    def cycles(self, split: Split) -> float:
        resident = blocks_at_once(self.problem, split)
        load = split.strips * split.parts / (gpu(self.problem).sm_count * resident)
        waves = max(0.4 * load + 0.6 * ceil(load), 1) + self.tail(split)
        visits = ceil_div(split.steps, split.parts)
        return waves * (_START + visits * self._visit(split, resident, min(load, 1)))

    def _visit(self, split: Split, resident: int, busy_sms: float) -> float:
        """One of each resident block."""
        variant, tiles, steps = self.variant, prod(split.tiles), split.blocks[0]
        warps, filled = tiles * variant.slices, self.tiles / (tiles * prod(split.blocks))
        queue = resident * warps / SCHEDULERS
        computing = self.tile_cycles * (0.2 * queue * filled + 0.8 * ceil(queue) + _UNHIDDEN_WARPS)
        computing *= 1 + _BARRIER_SHARE * warps / resident

        rows, spare = split.needed_rows, split.staged[0] - split.needed_rows
        ahead = min(split.tiles[0] * variant.tile[0], rows)
        staged = 2 * prod(split.staged[1:]) * (rows + (steps - 1) * ahead) / steps
        own, tensors = tiles * filled * TILE_TOKENS, 2 if variant.kernel == "forward" else 4
        size = resident * self.token_bytes
        from_l2 = size * (staged + own * tensors) / _L2_BYTES
        from_device = size * own * (tensors + 2) * busy_sms / _DEVICE_BYTES
        from_device *= 1 + _CROWDING_SHARE * resident * warps

        late = ((spare < rows) + (steps - 1) * (spare < ahead)) / steps
        overlapped: float = (computing**3 + from_l2**3 + from_device**3) ** (1 / 3)
        return overlapped + _LATE_ROWS * late / resident
