"""The inputs, the oracle and each implementation's call for one softmax workload."""

import importlib
from collections.abc import Sequence

import torch

from rafters.bench.baselines import compiled
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import backend_of, is_ours
from rafters.softmax import log_softmax, ops, softmax


class Job:
    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        dtype: str,
        dim: int,
        log: bool,
        backward: bool,
        order: Sequence[int] | None = None,
    ) -> None:
        """`order` lists the axes as they lie in memory, slowest first."""
        self._dim, self._log, self._dtype = dim, log, getattr(torch, dtype)
        self._gradient = ops.LOG_SOFTMAX_BACKWARD if log else ops.SOFTMAX_BACKWARD
        self._in_torch = torch.log_softmax if log else torch.softmax
        self.is_gradient = backward

        def normal() -> torch.Tensor:
            axes = list(order or range(len(shape)))
            x = torch.empty_permuted(shape, axes, device=generator.device, dtype=self._dtype)
            return x.normal_(generator=generator)

        self.inputs: Inputs = (normal(), self._in_torch(normal(), dim)) if backward else (normal(),)

    def oracle(self) -> Result:
        return self._torch()(*(x.double() for x in self.inputs))

    def kernel(self, backend: str) -> str:
        forward = ops.LOG_SOFTMAX if self._log else ops.SOFTMAX
        operator = self._gradient if self.is_gradient else forward
        return operator.select(self.inputs, (self._dim, 1.0, self._dtype), backend)[0].name

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return self._ours(backend_of(implementation))
        if implementation == "torch":
            return self._torch()
        if implementation == "torch.compile":
            return compiled(self._torch())
        return {"liger": self._liger, "liger cutedsl": self._liger_cutedsl, "quack": self._quack}[
            implementation
        ]()

    def _torch(self) -> Call:
        dim, function = self._dim, self._in_torch
        if self.is_gradient:
            backward = getattr(torch.ops.aten, f"_{function.__name__}_backward_data")
            return lambda grad, y: backward(grad, y, dim, y.dtype)
        return lambda x: function(x, dim)

    def _ours(self, backend: str) -> Call:
        dim, function = self._dim, log_softmax if self._log else softmax
        if self.is_gradient:
            return lambda grad, y: self._gradient.call((grad, y), (dim, 1.0, y.dtype), backend)
        return lambda x: function(x, dim, backend=backend)

    def _liger(self) -> Call:
        liger = importlib.import_module("liger_kernel.ops.softmax")
        if self.is_gradient:
            _, *configuration = liger._softmax_forward(self.inputs[1])
            return lambda grad, y: liger._softmax_backward(grad, y, *configuration)
        return lambda x: liger._softmax_forward(x)[0]

    def _liger_cutedsl(self) -> Call:
        liger = importlib.import_module("liger_kernel.functional")
        return lambda x: liger.softmax(x, impl="nvidia-cutedsl")

    def _quack(self) -> Call:
        quack = importlib.import_module("quack.softmax")
        call: Call = quack.softmax_bwd if self.is_gradient else quack.softmax_fwd
        return call
