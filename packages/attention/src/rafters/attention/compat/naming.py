"""Functions and classes that are made for each rank or switch, under names that pickle can find."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

Names = dict[str, Any]
RANKS = (1, 2, 3)


def published(module: str, names: Names) -> Names:
    """Makes them attributes of that module, and names the anonymous ones accordingly."""
    for name, x in names.items():
        if isinstance(x, FunctionType | type) and "<locals>" in x.__qualname__:
            x.__module__, x.__name__, x.__qualname__ = module, name, name
            if (apply := getattr(x, "apply", None)) and "<locals>" in apply.__qualname__:
                apply.__module__, apply.__qualname__ = module, f"{name}.apply"
        setattr(sys.modules[module], name, x)
    return names


def for_each_rank(make: Callable[[int], Names]) -> Names:
    return {name: x for rank in RANKS for name, x in make(rank).items()}


def with_apply(function: Callable[..., Any]) -> type:
    """Stands for one of NATTEN's `autograd.Function`s. Ours have their derivatives already."""

    class Function:
        apply = staticmethod(function)

    return Function
