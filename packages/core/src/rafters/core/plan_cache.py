"""Finds a call's bound plan again, in two microseconds or so."""

from collections.abc import Callable, Hashable
from functools import partial
from operator import call, is_
from typing import Any, NamedTuple

from rafters.core.torch_private import layout_guard

MAX_PLANS = 1024

Tensors = tuple[Any, ...]
"""The first is a tensor. An optional one may be None."""
Options = tuple[Any, ...]
"""Hashable: a list of the schema is a tuple here."""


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
        entry = _Entry(_guard(tensors), _traits(tensors, options), function)
        self._entries.setdefault((backend, options, tensors[0].shape), []).append(entry)
        self._count += 1


class PlanCacheBySetting(PlanCache):
    """For plans that also depend on a global setting, which `setting` reads."""

    def __init__(self, setting: Callable[[], Hashable]) -> None:
        super().__init__()
        self._setting = setting

    def find(self, tensors: Tensors, options: Options, backend: str) -> Callable[..., Any] | None:
        return PlanCache.find(self, tensors, (*options, self._setting()), backend)

    def add(
        self, tensors: Tensors, options: Options, backend: str, function: Callable[..., Any]
    ) -> None:
        super().add(tensors, (*options, self._setting()), backend, function)


def _guard(tensors: Tensors) -> Callable[..., bool]:
    """PyTorch's guard takes neither None nor one tensor twice, so those get a guard each."""
    if len({id(x) for x in tensors if x is not None}) == len(tensors):
        return layout_guard(tensors)
    guards = [partial(is_, None) if x is None else layout_guard((x,)) for x in tensors]
    return lambda *others: all(map(call, guards, others))


def _traits(tensors: Tensors, options: Options) -> list[object]:
    """Alignments, and the options' types: 1.0 == 1, but only one of them is a valid axis."""
    traits: list[object] = []
    for x in tensors:
        if x is not None:
            traits.append(x.data_ptr() % 16)
    for option in options:
        kind = type(option)
        traits.append([*map(type, option)] if kind is tuple else kind)
    return traits
