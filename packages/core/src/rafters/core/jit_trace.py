"""An operator's call under `torch.jit.trace`, where every size is a 0-d tensor."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rafters.core.plan_cache import Options, Tensors
from rafters.core.symbolic import map_leaves
from rafters.core.torch_private import add_to_jit_trace, jit_trace_paused


def record(
    op: Any, check: Callable[..., Options], tensors: Tensors, options: Options, backend: str
) -> Any:
    """Runs it, and adds one node to the trace. An option that came from sizes follows them."""
    with jit_trace_paused():
        checked = check(tensors, map_leaves(_as_number, options), backend)
        results = op(*tensors, *checked, backend)
    traced = [_traced(*pair) for pair in zip(options, checked, strict=True)]
    listed = [results] if isinstance(results, Tensor) else results or []
    add_to_jit_trace(op.name(), tensors, [*traced, backend], listed)
    return results


def _as_number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) and x.ndim == 0 else x


def _traced(given: Any, checked: Any) -> Any:
    """The checked option, with the given tensor wherever the check left its value as it was."""
    if isinstance(checked, tuple):
        each = given if isinstance(given, tuple) else [given] * len(checked)
        return tuple(map(_traced, each, checked))
    if not isinstance(given, Tensor) or type(checked) not in (int, float):
        return checked
    with jit_trace_paused():
        is_kept = given.item() == checked
    return (given.double() if type(checked) is float else given) if is_kept else checked
