"""Which axes of an operator's tensors can be split, for each part to be computed alone."""

from collections.abc import Sequence
from typing import NamedTuple

Labels = Sequence[str | None]
"""One for each axis of a tensor. An axis marked None must stay whole."""


class Axes(NamedTuple):
    """Axes with the same label are split together, as in `torch.einsum`.

    A result that lacks a label is a sum over it. An input that lacks one, or broadcasts along it,
    serves every part. A tensor that is absent may have any labels.
    """

    inputs: Sequence[Labels]
    results: Sequence[Labels]


def batch_labels(count: int) -> list[str | None]:
    """Numbered from the end, so that axes which broadcast together get the same label."""
    return [f"batch {count - axis}" for axis in range(count)]


def all_but(dim: int, ndim: int) -> list[str | None]:
    """For a tensor of independent rows along `dim`."""
    labels = batch_labels(ndim - 1)
    return [*labels[:dim], None, *labels[dim:]][:ndim]
