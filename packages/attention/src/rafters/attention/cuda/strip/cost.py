"""Chooses a split by a model of its time, in cycles."""

from math import ceil, inf, prod

from rafters.attention.cuda.strip import splits
from rafters.attention.cuda.strip.layout import largest_box
from rafters.attention.cuda.strip.splits import SCHEDULERS, Split
from rafters.attention.cuda.strip.variants import (
    KERNELS,
    N_TILE,
    TILE_TOKENS,
    Triple,
    Variant,
    token_bytes,
)
from rafters.attention.problem import Problem, rounded
from rafters.core.backend import gpu
from rafters.core.integers import ceil_div
from rafters.core.tuning import tuning


def best_split(problem: Problem, variant: Variant) -> Split:
    """The search runs on rounded sizes, and its winner is then fitted to the call's own."""
    model = _Model(rounded(problem), variant)
    ranked = model.ranked()
    ranked.append((inf, (1, 1, 1), (0, 1)))  # it fits the true sizes, or they would be refused
    fitted = ((splits.splitter(problem, variant, shape), choice) for _, shape, choice in ranked)
    split = next(split_by(*choice) for split_by, choice in fitted if split_by)
    # An SM that holds one block is as slow as its strip, and those at a border are slower. A pass
    # that saves float32 scores of a split head dim measured 3% faster with tapered parts too.
    long_parts = split.resident * gpu(problem).sm_count // split.strips
    if variant.saves_scores:
        is_uneven = variant.d_splits > 1
    else:
        is_uneven = split.resident == 1 and model.tail(split) > 0
    if is_uneven and 0 < long_parts <= split.steps // model.tuned.tapered_min_steps:
        return split.tapered(long_parts)
    return split


def least_cycles(problem: Problem, variant: Variant) -> float:
    return min((cycles for cycles, *_ in _Model(rounded(problem), variant).ranked()), default=inf)


def blocks_at_once(problem: Problem, split: Split) -> int:
    """On one SM."""
    return min(split.resident, ceil_div(split.strips * split.parts, gpu(problem).sm_count))


def overlapped(*cycles: float) -> float:
    """Of units that work at once: somewhat more than the slowest takes."""
    return float(sum(x**3 for x in cycles) ** (1 / 3))


class _Model:
    def __init__(self, problem: Problem, variant: Variant) -> None:
        self.problem, self.variant, self.token_bytes = problem, variant, token_bytes(problem)
        self.tiles = prod(splits.tiles_in_group(problem, variant))
        products = (2 + KERNELS.index(variant.kernel)) * self.token_bytes / variant.d_splits
        self.tuned = tuned = tuning(problem.gpu, "strip_attention")
        per_byte = tuned.per_product_byte[problem["q"].dtype.itemsize == 4]
        n_tile = tuned.per_n_tile + products * per_byte
        self.tile_cycles = tuned.per_tile + n_tile * prod(variant.inner_box) / N_TILE
        if variant.saves_scores:
            self.tile_cycles *= 1 + tuned.saving_share
        widest, usual = prod(largest_box(problem, variant)[1:]), prod(variant.inner_box[1:])
        self.border_excess = max(widest / usual - 1, 0)

    def ranked(self) -> list[tuple[float, Triple, tuple[int, int]]]:
        """Each split's cycles, block shape and choice of `PREFETCH_AND_WAVES`, fastest first."""
        found = []
        for shape in splits.block_shapes(self.problem, self.variant):
            if split_by := splits.splitter(self.problem, self.variant, shape):
                distinct = {split_by(*choice): choice for choice in splits.PREFETCH_AND_WAVES}
                found += [(self.cycles(x), shape, choice) for x, choice in distinct.items()]
        return sorted(found, key=lambda row: row[0])

    def tail(self, split: Split) -> float:
        """In blocks' times. The last to end are those at a border, unless all are."""
        if not self.border_excess:  # which spares a guard on the blocks
            return 0
        return self.border_excess * max(1 - 2 / prod(split.blocks[1:]), 0) / 2

    def cycles(self, split: Split) -> float:
        resident = blocks_at_once(self.problem, split)
        load = split.strips * split.parts / (gpu(self.problem).sm_count * resident)
        waves = max(0.4 * load + 0.6 * ceil(load), 1) + self.tail(split)
        iterations = ceil_div(split.steps, split.parts)
        iteration = self._iteration(split, resident, min(load, 1))
        return float(waves * (self.tuned.start + iterations * iteration))

    def _iteration(self, split: Split, resident: int, busy_sms: float) -> float:
        """One of each resident block."""
        variant, tuned, tiles, steps = self.variant, self.tuned, prod(split.tiles), split.blocks[0]
        warps, filled = tiles * variant.d_splits, self.tiles / (tiles * prod(split.blocks))
        queue = resident * warps / SCHEDULERS
        in_turn = 0.2 * queue * filled + 0.8 * ceil(queue) + tuned.unhidden_warps
        computing = self.tile_cycles * in_turn
        computing *= 1 + tuned.barrier_share * warps / resident

        rows, spare = split.needed_rows, split.staged[0] - split.needed_rows
        ahead = min(split.tiles[0] * variant.tile[0], rows)
        staged = 2 * prod(split.staged[1:]) * (rows + (steps - 1) * ahead) / steps
        own, tensors = tiles * filled * TILE_TOKENS, 2 if variant.kernel == "forward" else 4
        size = resident * self.token_bytes
        from_l2 = size * (staged + own * tensors) / tuned.l2_bytes
        from_device = size * own * (tensors + 2) * busy_sms / tuned.dram_bytes
        from_device *= 1 + tuned.contention_share * resident * warps

        late = (not variant.alternates) * ((spare < rows) + (steps - 1) * (spare < ahead)) / steps
        exposed = tuned.late_rows * late / resident
        exposed += tuned.volume_l2_share * from_l2 * (len(self.problem.windows) == 3)
        return float(overlapped(computing, from_l2, from_device) + exposed)
