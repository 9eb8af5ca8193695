"""A copy of an operand that a kernel cannot read in place, such as the gradient of `out.sum()`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rafters.attention.problem import Problem
from rafters.core.launch import BoundLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift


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
