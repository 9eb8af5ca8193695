"""Our operators as PyTorch's own, for runtimes that lack them."""

from collections.abc import Callable
from typing import Any

from rafters.core.operator import all_operators


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions`, which makes our operators standard ones.

    The program then computes what the `"torch"` backend does, and runs without rafters. A call
    with `out=` stays as it is.
    """
    pairs = ((operator.op, operator.decomposition()) for operator in all_operators().values())
    return {op: decomposition for op, decomposition in pairs if decomposition}
