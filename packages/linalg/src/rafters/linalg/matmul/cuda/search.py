"""What the searches of schedules.py and split_tiling.py share."""

from typing import NamedTuple, Self

from rafters.core.device import Gpu
from rafters.core.integers import bucket, ceil_div, round_up
from rafters.core.tuning import tuning
from rafters.linalg.matmul.cuda.launch import is_packed
from rafters.linalg.matmul.problem import Problem


class Shape(NamedTuple):
    """Sizes are rounded up, so that near ones share a search."""

    sides: tuple[int, ...]  # M and N
    k: int
    counts: tuple[int, ...]  # of matrices in A, B and the result
    are_packed: tuple[bool, ...]  # likewise

    @classmethod
    def of(cls, problem: Problem) -> Self:
        m, n, k = (bucket(round_up(size, 16), 6) for size in (problem.m, problem.n, problem.k))
        counts = tuple(x.count for x in problem.matrices.values())
        are_packed = is_packed(problem.a), is_packed(problem.b), problem.out.is_packed
        return cls((m, n), k, counts, are_packed)

    @property
    def operands(self) -> list[int]:
        """The elements of A and of B."""
        return [self.counts[i] * self.sides[i] * self.k for i in range(2)]

    @property
    def results(self) -> int:
        return self.counts[2] * self.sides[0] * self.sides[1]


def microseconds(
    shape: Shape, gpu: Gpu, tiles: int, splits: int, each: float, per_mb: float
) -> float:
    """About the longer of the waves and the memory traffic, and then the sum of the splits. One
    split of a tile takes `each`."""
    memory = per_mb * 4e-6 * (shape.results + sum(shape.operands))
    time: float = ((ceil_div(tiles * splits, gpu.sm_count) * each) ** 4 + memory**4) ** 0.25
    if splits > 1:
        start, per_partial_mb = tuning(gpu, "matmul").reduce
        time += start + per_partial_mb * (4e-6 * shape.results) * splits
    return time
