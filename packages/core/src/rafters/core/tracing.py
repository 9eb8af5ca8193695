"""What checks and references must know when a tracer runs them, not a caller with data."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from rafters.core.torch_private import constant_when_traced, is_transformed

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


@constant_when_traced
def is_exported() -> bool:
    """Called directly, `is_exporting` is also true under `torch.compile` in PyTorch 2.11."""
    return torch.compiler.is_exporting()


def guard_or_false(condition: Any) -> bool:
    """A condition on sizes, or False if a tracer cannot decide it because they depend on data.

    A check that passes for this reason is not lost: an operator checks its arguments again when
    the traced program runs.
    """
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental import symbolic_shapes  # it takes half a second to import

        return symbolic_shapes.guard_or_false(condition)
    # Under `torch.jit.trace`, sizes are tensors.
    return not isinstance(condition, torch.Tensor) and bool(condition)


def is_traced(x: torch.Tensor) -> bool:
    """Whether what is done to it becomes a graph, which must then hold for other sizes."""
    return is_compiling() or type(x) not in PLAIN_TYPES


def is_readable_on_cpu(x: torch.Tensor) -> bool:
    """Whether code may branch on its values, at no cost: no GPU would have to be waited for."""
    return x.is_cpu and not (is_traced(x) or is_transformed())
