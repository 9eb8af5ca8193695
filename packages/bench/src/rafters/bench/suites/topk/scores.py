"""The distributions of scores: one that is easy, and those that slow or break other kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

SLICE = 1 << 28
"""The most scores that are made or checked at once, to bound the temporaries."""
_KNOTS = 512  # columns between the independent values of a correlated row
_FINITE_SHARE = 0.005  # fewer than k at the suite's shapes, so most winners are -inf

Draw = Callable[[Tensor, torch.Generator | None], Tensor]


def _normal(x: Tensor, generator: torch.Generator | None) -> Tensor:
    return x.normal_(generator=generator)


def _uniform(x: Tensor, generator: torch.Generator | None) -> Tensor:
    return x.uniform_(generator=generator)


def _ascending(x: Tensor, _: object) -> Tensor:
    """Consecutive floats, upward from 1."""
    return 1 + torch.arange(x.shape[1], device=x.device).expand_as(x) * 2.0**-23


def _mostly_masked(x: Tensor, generator: torch.Generator | None) -> Tensor:
    masked = _uniform(x, generator) > _FINITE_SHARE
    return _normal(x, generator).masked_fill_(masked, -torch.inf)


def _correlated(x: Tensor, generator: torch.Generator | None) -> Tensor:
    """Straight lines between normal values, with a little noise."""
    knots = _normal(x.new_empty(len(x), 1, x.shape[1] // _KNOTS + 2), generator)
    lines = torch.nn.functional.interpolate(knots, x.shape[1], mode="linear", align_corners=True)
    return _normal(x, generator).mul_(0.05).add_(lines[:, 0])


DISTRIBUTIONS: dict[str, Draw] = {
    "normal": _normal,
    "uniform": _uniform,
    "clustered": lambda x, generator: _normal(x, generator).mul_(1e-4).add_(1),
    "ascending": _ascending,
    "equal": lambda x, _: x.fill_(1),
    "masked": _mostly_masked,
    "correlated": _correlated,
}


def slice_length(x: Tensor, scores: int = SLICE) -> int:
    """How much of its first axis holds up to so many scores."""
    return max(scores // x[0].numel(), 1)


def fill(x: Tensor, distribution: str, generator: torch.Generator | None = None) -> Tensor:
    """Draws each row of `[rows, width]` or `[rows, width, groups]` in float32, and rounds it."""
    for part in x.split(slice_length(x)):
        rows = part.movedim(1, -1)
        draft = torch.empty(rows.numel() // x.shape[1], x.shape[1], device=x.device)
        rows.copy_(DISTRIBUTIONS[distribution](draft, generator).view(rows.shape))
    return x
