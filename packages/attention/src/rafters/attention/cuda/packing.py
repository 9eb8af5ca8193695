"""Which operands the CUDA kernels can read in vectors, and copies of some that they cannot, such as
the gradient of `out.sum()`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rafters.attention.problem import Problem
from rafters.core.launch import BoundLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift

WIDEST_HEAD = 128


def dim_refusal(problem: Problem, *limited: int) -> str | None:
    """The `limited` head dims must not pass `WIDEST_HEAD`."""
    step = 8 // problem["q"].dtype.itemsize
    if problem.dim % step or problem.value_dim % step:
        return f"it needs head dims that are multiples of {step}"
    if any(dim > WIDEST_HEAD for dim in limited):
        return f"it takes head dims up to {WIDEST_HEAD}"
    return None


def access_bytes(problem: Problem) -> int:
    """The widest vector that divides the rows of both keys and values."""
    itemsize = problem["q"].dtype.itemsize
    return 8 if any(dim * itemsize % 16 for dim in (problem.dim, problem.value_dim)) else 16


def is_packed(problem: Problem, x: TensorSpec) -> bool:
    """Whether its rows are dense, and aligned to `access_bytes`."""
    (*outer, channel), size = x.steps, access_bytes(problem)
    starts = (x.misalignment, *(step * x.dtype.itemsize for step in outer))
    return channel == 1 and not any(start % size for start in starts)


def are_packed(problem: Problem, *names: str) -> bool:
    """Those of these operands that are there."""
    return all(is_packed(problem, x) for x in map(problem.operands.get, names) if x)


@dataclass(frozen=True)
class Copy:
    """PyTorch's copy of the start of one tensor into another."""

    tensors: Sequence[TensorSpec]

    def bind(self) -> BoundLaunch:
        part = tuple(lift(slice, size) for size in self.tensors[1].shape)
        return BoundLaunch(lambda part, tensors: tensors[1].copy_(tensors[0].detach()[part]), part)


def packed(problem: Problem, names: Iterable[str]) -> tuple[Problem, list[Copy]]:
    """The problem with contiguous copies in these operands' places. Broadcast axes stay so."""
    operands, copies = dict(problem.operands), []
    for name in names:
        x = problem[name]
        *outer, _ = (size if step else 1 for size, step in zip(x.shape, x.steps, strict=True))
        copy = TensorSpec.contiguous(f"packed_{name}", x.dtype, (*outer, x.shape[-1]))
        operands[name] = replace(copy, shape=x.shape, strides=copy.steps)
        copies.append(Copy((x, copy)))
    return replace(problem, operands=operands), copies
