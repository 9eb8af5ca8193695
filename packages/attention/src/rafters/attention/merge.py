"""Joins attention over separate sets of keys."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from rafters.core.checks import check_tensor, shapes_differ
from rafters.core.precision import accumulator_dtype


def merge_attentions(
    outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The `(output, lse)` of one softmax over all branches' keys, with exact gradients.

    Args:
        outputs: each branch's output, `[..., D]`, all of one shape and dtype.
        lse_tensors: each branch's lse, `[...]`, as `return_lse=True` gives it. Where it is -inf
            the branch is empty, and its output is ignored. Where all are, the result is zero.
    """
    _check(outputs, lse_tensors)
    dtype = accumulator_dtype(outputs[0])
    lses = torch.stack([lse.to(dtype) for lse in lse_tensors])[..., None]
    row_max = lses.detach().amax(0)
    has_keys = row_max != -inf
    weights = (lses - row_max.where(has_keys, 0)).where(lses != -inf, -inf).exp()
    row_sum = weights.sum(0).where(has_keys, 1)

    first, *rest = (
        (weight / row_sum) * output.where(lse != -inf, 0)
        for output, lse, weight in zip(outputs, lses.unbind(), weights.unbind(), strict=True)
    )
    return sum(rest, first).to(outputs[0].dtype), (row_max + row_sum.log())[..., 0]


def _check(outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor]) -> None:
    for name, tensors in (("outputs", outputs), ("lse_tensors", lse_tensors)):
        if not isinstance(tensors, (list, tuple)):
            raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
        for i, x in enumerate(tensors):
            check_tensor(f"{name}[{i}]", x)
    if not outputs or len(outputs) != len(lse_tensors):
        raise ValueError(
            f"there are {len(outputs)} outputs and {len(lse_tensors)} lse_tensors; "
            "give one of each for every branch, and at least one branch"
        )
    first = outputs[0]
    if first.ndim == 0:
        raise ValueError("outputs[0] is a scalar; its last axis must be the head dim")
    for i, (output, lse) in enumerate(zip(outputs, lse_tensors, strict=True)):
        if output.dtype != first.dtype:
            raise TypeError(f"outputs[{i}] is {output.dtype} and outputs[0] is {first.dtype}")
        expected = (("outputs", output, first.shape), ("lse_tensors", lse, first.shape[:-1]))
        for name, x, shape in expected:
            if shapes_differ(x.shape, shape) or x.device != first.device:
                raise ValueError(
                    f"{name}[{i}] is {tuple(x.shape)} on {x.device}; to match outputs[0] it must "
                    f"be {tuple(shape)} on {first.device}"
                )
