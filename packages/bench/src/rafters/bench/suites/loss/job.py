"""The inputs, the oracle and each implementation's call for one workload of the loss.

With a backward, a call is the forward and the backward through autograd, and returns the gradients.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rafters import softmax
from rafters.bench.baselines import compiled
from rafters.bench.job import UnsupportedError, kernel_of
from rafters.bench.timer import Call, Inputs, Result, tensors_of
from rafters.bench.workload import PRODUCTS_CEILING, backend_of, is_ours

_ORACLE_LOGITS = 2**26  # at a time


@dataclass
class _Liger:
    """It reads the number of counted rows on the host, and puts the gradient in the logits."""

    call: Call
    synchronizes = overwrites_inputs = True

    def __call__(self, *inputs: Tensor) -> Result:
        return self.call(*inputs)


def _in_torch(logits: Tensor, target: Tensor, logprobs: bool, **options: Any) -> Result:
    """In float32, as Transformers computes it."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap := options.pop("softcap", None):
        logits = softcap * torch.tanh(logits / softcap)
    if not logprobs:
        return functional.cross_entropy(logits, target, **options)
    logs = logits.log_softmax(-1)
    return logs.gather(-1, target[:, None])[:, 0], -(logs.exp() * logs).sum(-1)


def _with_backward(forward: Call, count: int) -> Call:
    """The first `count` inputs are trained. Any after the target is the results' gradient."""

    def step(*inputs: Tensor) -> Result:
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        results = tensors_of(forward(*leaves, inputs[count]))
        return torch.autograd.grad(results, leaves, [*inputs[count + 1 :]] * len(results) or None)

    return step


class _Job:
    inputs: Inputs

    def kernel(self, backend: str) -> str:
        return kernel_of(self._ours(backend), self.inputs)

    def _ours(self, backend: str) -> Call:
        raise NotImplementedError


class _OfLogits(_Job):
    """The oracle of a backward covers the first rows."""

    slack = 0.0

    def __init__(
        self,
        inputs: Inputs,
        backward: bool,
        logprobs: bool = False,
        upstream: float = 1.0,
        **options: Any,
    ) -> None:
        self._upstream = upstream
        self.inputs, self.is_gradient, self._logprobs, self._options = (
            inputs,
            backward,
            logprobs,
            options,
        )

    def part(self, tensors: Inputs) -> Inputs:
        rows = max(_ORACLE_LOGITS // self.inputs[0].shape[1], 1)
        return tuple(x[:rows] for x in tensors) if self.is_gradient or self._logprobs else tensors

    def oracle(self) -> Result:
        logits, *rest = self.part(self.inputs)
        return self.call("torch")(logits.double(), *rest)

    def _timed(self, forward: Call) -> Call:
        def as_in_the_whole(logits: Tensor, target: Tensor) -> Result:
            found, factor = forward(logits, target), self._upstream
            if not self._logprobs and "reduction" not in self._options:  # a mean
                factor *= len(logits) / len(self.inputs[0])
            return found if factor == 1 else tensors_of(found)[0] * factor

        return _with_backward(as_in_the_whole, 1) if self.is_gradient else forward

    def _ours(self, backend: str) -> Call:
        options = {**self._options, "backend": backend}
        if self._logprobs:
            return self._timed(lambda *inputs: softmax.token_logprobs(*inputs, **options)[:2])
        return self._timed(partial(softmax.cross_entropy, **options))

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return self._ours(backend_of(implementation))
        if implementation == "liger":
            return _Liger(self._timed(_liger().LigerCrossEntropyLoss()))
        if implementation == "quack":
            return self._timed(importlib.import_module("quack").cross_entropy)
        plain = partial(_in_torch, logprobs=self._logprobs, **self._options)
        return self._timed(compiled(plain) if implementation == "torch.compile" else plain)


class _OfLayer(_Job):
    is_gradient = True

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self._reduction = inputs, "none" if inputs[3:] else "mean"

    def oracle(self) -> Result:
        x, weight, target, *upstream = self.inputs
        grad = upstream[0].double() if upstream else x.new_ones(len(x), dtype=torch.double) / len(x)
        weight = weight.double()
        step = _with_backward(partial(_layer_in_torch, reduction="none"), 2)
        dx, dweight = [], torch.zeros_like(weight)
        rows = max(4 * _ORACLE_LOGITS // len(weight), 1)
        for own, *rest in zip(*(t.split(rows) for t in (x.double(), target, grad)), strict=True):
            found = step(own, weight, *rest)
            dx.append(found[0])
            dweight += found[1]
        return torch.cat(dx), dweight

    def _ours(self, backend: str) -> Call:
        loss = partial(softmax.linear_cross_entropy, reduction=self._reduction, backend=backend)
        return _with_backward(loss, 2)

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return self._ours(backend_of(implementation))
        if implementation == PRODUCTS_CEILING:
            return _products
        if implementation == "liger":
            if self._reduction == "none":
                raise UnsupportedError("it applies one upstream gradient to all rows")
            loss = _liger().LigerFusedLinearCrossEntropyLoss()
            return _Liger(_with_backward(lambda x, weight, target: loss(weight, x, target), 2))
        plain: Call = partial(_layer_in_torch, reduction=self._reduction)
        if implementation == "torch.compile":  # tuning products of this size takes minutes
            torch.compiler.reset()
            plain = torch.compile(plain, fullgraph=True, dynamic=False)
        return _with_backward(plain, 2)


def _liger() -> Any:
    return importlib.import_module("liger_kernel.transformers")


def _layer_in_torch(x: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Result:
    return _in_torch(x @ weight.T, target, False, reduction=reduction)


def _products(x: Tensor, weight: Tensor, *_: Tensor) -> Result:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def Job(
    generator: torch.Generator,
    shape: Sequence[int],
    dtype: str,
    backward: bool,
    per_row: bool = False,
    **options: Any,
) -> _OfLogits | _OfLayer:
    """Logits are standard normal, and so are those that a layer makes."""
    (rows, *features, classes), kind = shape, getattr(torch, dtype)
    made: dict[str, Any] = {"generator": generator, "device": generator.device}
    target = torch.randint(classes, (rows,), **made)
    grad = [torch.randn(rows, **made)] * (per_row or (backward and "logprobs" in options))
    if not features:
        logits = torch.randn(rows, classes, dtype=kind, **made)
        return _OfLogits((logits, target, *grad), backward, **options)
    x, weight = (torch.randn(n, features[0], dtype=kind, **made) for n in (rows, classes))
    return _OfLayer((x, weight.mul_(features[0] ** -0.5), target, *grad))
