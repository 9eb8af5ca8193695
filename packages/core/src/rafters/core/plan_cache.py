"""Finds a call's bound plan again, in two microseconds or so."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from rafters.core.torch_private import layout_guard

MAX_PLANS = 1024

Tensors = tuple[torch.Tensor, ...]
Options = tuple[Any, ...]


class _Entry(NamedTuple):
    same_layout: Callable[..., bool]
    traits: list[object]
    function: Callable[..., Any]


class PlanCache:
    """Bounded: when it is full it starts afresh, which costs planning but no compiling."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def find(self, tensors: Tensors, options: Options, backend: str) -> Callable[..., Any] | None:
        """The arguments are unchecked, and may be anything."""
        try:
            entries = self._entries[backend, options, tensors[0].shape]
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return None
        for same_layout, traits, function in entries:
            if same_layout(*tensors) and _traits(tensors, options) == traits:
                return function
        return None

    def add(
        self, tensors: Tensors, options: Options, backend: str, function: Callable[..., Any]
    ) -> None:
        if self._count >= MAX_PLANS:
            self._entries, self._count = {}, 0
        entry = _Entry(layout_guard(tensors), _traits(tensors, options), function)
        self._entries.setdefault((backend, options, tensors[0].shape), []).append(entry)
        self._count += 1


def _traits(tensors: Tensors, options: Options) -> list[object]:
    """Alignments, and the options' types: 1.0 == 1, but only one of them is a valid axis."""
    traits: list[object] = []
    for x in tensors:
        traits.append(x.data_ptr() % 16)
    for option in options:
        traits.append(type(option))
    return traits
