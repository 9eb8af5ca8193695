"""The operators whose product has the loss as its epilogue. Their rows lie along one axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rafters.core.backend import TORCH, kernel_row
from rafters.core.device import gpu_of
from rafters.core.integers import round_up
from rafters.core.layout import TensorSpec
from rafters.core.operator import Operator
from rafters.core.out import check_out
from rafters.core.precision import accumulator_dtype
from rafters.core.tensor_map import ALIGNMENT
from rafters.softmax.loss import checks, reference
from rafters.softmax.loss.cuda import wgmma
from rafters.softmax.loss.options import LAYER_SCHEMA, SCHEMA, STATISTICS, Options

KERNEL = "cuda.wgmma"
_INPUTS = ("x", "layer_weight", "target", "bias", "weight")


def mappable(x: Tensor) -> Tensor:
    """The matrix, or a copy that TMA can read."""
    if wgmma.is_mappable(TensorSpec.of("x", x)):
        return x
    rows, columns = x.shape
    return x.new_empty(rows, round_up(columns, ALIGNMENT // x.itemsize))[:, :columns].copy_(x)


def _describe(names: Sequence[str], *arguments: Any) -> wgmma.Problem:
    x, given = arguments[0], zip(names, arguments, strict=False)
    tensors = {name: TensorSpec.of(name, t) for name, t in given if t is not None}
    statistics = TensorSpec.contiguous("statistics", torch.float32, (x.shape[0], STATISTICS))
    return wgmma.Problem(
        Options(*arguments[len(names) :]),
        {"statistics": statistics} | tensors,
        device=x.device,
        gpu=gpu_of(x.device),
        inputs=names,
        results=[] if "out" in names else [statistics],
        dtypes=[t.dtype for name, t in tensors.items() if name != "target"],
        empty=x.shape[0] == 0,
    )


def _check(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    checked = checks.check_linear("cross_entropy", x, *rest)
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, and must be a matrix")
    return checked


def _check_backward(*arguments: Any) -> tuple[Any, ...]:
    (x, weight, target, *_), (rows, grad, out) = arguments[:5], arguments[5:8]
    checked = _check(*arguments[:5], *arguments[8:])
    checks.check_statistics(x, target, statistics=rows, grad=grad)
    check_out(out, (x.shape[0], weight.shape[0]), x.dtype, x.device)
    return checked


def _in_torch(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    return reference.forward("logit_statistics", linear(x, weight, bias), target, *rest)


def _backward_in_torch(x: Tensor, weight: Tensor, target: Tensor, *rest: Any) -> None:
    bias, class_weight, rows, grad, out, *options = rest
    inputs = linear(x, weight, bias), target, class_weight, rows, None, grad, None, None
    out.copy_(reference.backward("logit_statistics", *inputs, *options))


def _refusal(problem: wgmma.Problem) -> str | None:
    return wgmma.refusal(problem, problem.tensors["layer_weight"])


_operator = partial(
    Operator,
    table=(kernel_row(KERNEL, wgmma.launches, _refusal, wgmma.layout_refusal), TORCH),
    varying=["temperature", "first_class"],
)
FORWARD = _operator(
    "linear_logit_statistics",
    f"({LAYER_SCHEMA}, {SCHEMA}, str backend) -> Tensor",
    check=_check,
    describe=partial(_describe, _INPUTS),
    fake=lambda x, *_: x.new_empty(x.shape[0], STATISTICS, dtype=accumulator_dtype(x)),
    reference=_in_torch,
    differentiable=False,
)
BACKWARD_OUT = _operator(
    "linear_logit_statistics_backward_out",
    f"({LAYER_SCHEMA}, Tensor statistics, Tensor grad, Tensor(a!) out, {SCHEMA}, str backend) "
    "-> ()",
    check=_check_backward,
    describe=partial(_describe, (*_INPUTS, "statistics", "grad", "out")),
    fake=lambda *_: None,
    reference=_backward_in_torch,
)
"""Writes the gradient of the logits."""
