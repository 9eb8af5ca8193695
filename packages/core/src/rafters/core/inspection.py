"""`explain`: which kernel serves each call, and why."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rafters.core import operator as operators
from rafters.core.backend import choose
from rafters.core.device import Gpu, gpu_of
from rafters.core.launch import Launch
from rafters.core.operator import Operator
from rafters.core.plan_cache import Options, Tensors
from rafters.core.torch_private import is_transformed

meta_gpus: list[Gpu] = []
"""Calls on meta tensors are planned for the last of these."""


@dataclass(frozen=True)
class Call:
    """One call of an operator."""

    operator: str
    """Its name under `torch.ops.rafters`."""
    inputs: str
    """Each tensor's dtype and shape."""
    kernel: str
    """The full `backend=` name of what serves it."""
    passed_over: dict[str, str]
    """For each other kernel that was considered, why it does not."""
    is_planned_for_gpu: bool = field(repr=False)
    launches: Callable[[], list[Launch]] = field(repr=False, compare=False)
    """Plans it anew."""


class Calls(list[Call]):
    """`str` makes a table, in which equal calls share their rows."""

    def __str__(self) -> str:
        counts = Counter((x.operator, x.inputs, x.kernel, (*x.passed_over.items(),)) for x in self)
        rows = [("calls", "operator", "inputs", "kernel", "passed over")]
        for (name, inputs, kernel, reasons), count in counts.items():
            first, *rest = [f"{other}: {reason}" for other, reason in reasons] or [""]
            rows += [(str(count), name, inputs, kernel, first), *[("",) * 4 + (x,) for x in rest]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextmanager
def explain() -> Iterator[Calls]:
    """Lists the calls of all operators in its block, backwards and other threads' calls included.

    They run the same kernels as ever, but each takes the host a fraction of a millisecond more.
    """
    calls = Calls()
    with observing(calls.append):
        yield calls


@contextmanager
def observing(receive: Callable[[Call], object]) -> Iterator[None]:
    def observe(*call: Any) -> None:
        receive(_explained(*call))

    operators.observers.append(observe)
    try:
        yield
    finally:
        operators.observers.remove(observe)


@contextmanager
def planning_for(gpu: Gpu) -> Iterator[None]:
    meta_gpus.append(gpu)
    try:
        yield
    finally:
        meta_gpus.pop()


def planned_gpu(x: torch.Tensor) -> Gpu | None:
    return meta_gpus[-1] if meta_gpus and x.is_meta else gpu_of(x.device)


def _explained(operator: Operator[Any], tensors: Tensors, options: Options, backend: str) -> Call:
    present = [x for x in tensors if x is not None]
    inputs = " ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in present)
    if is_transformed():
        reason = "none runs under torch.func or forward-mode differentiation"
        return Call(operator.name, inputs, "torch", {"every kernel": reason}, False, list)
    problem, passed_over = operator.describe(tensors, options, backend), dict[str, str]()
    if tensors[0].is_meta:
        problem = replace(problem, gpu=planned_gpu(tensors[0]))

    def launches() -> list[Launch]:
        return [*getattr(choose(operator.table, backend, problem).plan(problem), "launches", ())]

    row = choose(operator.table, backend, problem, passed_over)
    return Call(operator.name, inputs, row.name, passed_over, problem.gpu is not None, launches)
