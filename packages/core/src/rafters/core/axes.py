"""Which axes of an operator's tensors can be split, for each part to be computed alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rafters.core.integers import ceil_div

Labels = Sequence[str | None]
"""One for each axis of a tensor. An axis marked None must stay whole."""


class Axes(NamedTuple):
    """Axes with the same label are split together, as in `torch.einsum`.

    A result that lacks a label is a sum over it. An input that lacks one, or broadcasts along it,
    serves every part. A tensor that is absent may have any labels.
    """

    inputs: Sequence[Labels]
    results: Sequence[Labels]
    grid: Sequence[str] = ()
    """The labels along which the parts exchange data themselves, such as a grid's halos. A result
    that lacks one is the same in every part.
    """


class Sharding(NamedTuple):
    """How one axis is shared among a process group."""

    length: int
    processes: int
    rank: int  # of this process
    group: Any

    def shard(self, rank: int) -> tuple[int, int]:
        """Its start and stop. As in `torch.chunk`, the last ones may be short or empty."""
        size = ceil_div(self.length, self.processes)
        return min(rank * size, self.length), min((rank + 1) * size, self.length)


def batch_labels(count: int) -> list[str | None]:
    """Numbered from the end, so that axes which broadcast together get the same label."""
    return [f"batch {count - axis}" for axis in range(count)]


def all_but(dim: int, ndim: int) -> list[str | None]:
    """For a tensor of independent rows along `dim`."""
    labels = batch_labels(ndim - 1)
    return [*labels[:dim], None, *labels[dim:]][:ndim]
