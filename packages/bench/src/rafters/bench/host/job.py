"""A small call in a Python loop: at one size, at new ones, under autocast, or with its backward."""

import itertools
import random
from collections.abc import Callable
from math import prod

import torch

from rafters.bench.host.calls import SIZES, SMALL_CALLS, USUAL
from rafters.bench.job import UnsupportedError, kernel_of
from rafters.bench.timer import Call, Inputs, Result, tensors_of, wall_seconds
from rafters.bench.workload import OURS, backend_of, is_ours

_LOOP_CALLS = 216


class Job:
    def __init__(self, generator: torch.Generator, operator: str, loop: str) -> None:
        self._small, self._loop, self.is_gradient = SMALL_CALLS[operator], loop, loop == "training"
        self._device = generator.device.type
        dtype = self._small.dtype_under_autocast if loop == "autocast" else self._small.dtype
        self.inputs = self._small.inputs(USUAL, self._device, dtype)
        for x in self.inputs:
            x.normal_(generator=generator)

    def oracle(self) -> Result:
        return self.call(f"{OURS}:torch")(*(x.double() for x in self.inputs))

    def kernel(self, backend: str) -> str:
        return kernel_of(self.call(f"{OURS}:{backend}"), self.inputs)

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return _Loop(self, self._small.ours(backend_of(implementation)))
        counterpart, layout = (
            self._small.counterpart(self.inputs[0]),
            self._small.counterpart_layout,
        )
        if layout is None:
            return _Loop(self, counterpart)
        if self._loop == "new-sizes":
            raise UnsupportedError("cuDNN's dense attention builds a graph for each size")
        loop = _Loop(self, counterpart, layout)
        loop.oracle = lambda: loop(*(x.double() for x in self.inputs))  # type: ignore[attr-defined]
        return loop

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device, torch.bfloat16, enabled=self._loop == "autocast")

    def sequence(self) -> list[Inputs]:
        """The inputs of one call after another."""
        if self._loop != "new-sizes":
            return [self.inputs]
        memory = [x.flatten() for x in self._small.inputs(SIZES - 1, self._device)]
        shapes = map(self._small.shapes, random.Random(0).sample(range(SIZES), SIZES))
        pairs = (zip(memory, own, strict=True) for own in shapes)
        return [tuple(x[: prod(shape)].view(shape) for x, shape in own) for own in pairs]


class _Loop:
    """As a call, it is checked and timed on the device. Its `eager_timer` times the loop."""

    def __init__(
        self, job: Job, call: Call, layout: Callable[..., torch.Tensor] | None = None
    ) -> None:
        self._job, self._call, self._layout = job, call, layout

    def __call__(self, *inputs: torch.Tensor) -> Result:
        with self._job.autocast():
            call, inputs = self._prepared(inputs)
            return call(*inputs)

    def _prepared(self, inputs: Inputs) -> tuple[Call, Inputs]:
        call, inputs = self._call, tuple(map(self._layout, inputs)) if self._layout else inputs
        if not self._job.is_gradient:
            return call, inputs
        result = tensors_of(call(*inputs))[0]
        grad = result.flip(0, -1) if result.ndim else result.clone()
        leaves = tuple(x.detach().requires_grad_() for x in inputs)
        return lambda *leaves: torch.autograd.grad(call(*leaves), leaves, grad), leaves

    def eager_timer(self) -> "_Loop":
        prepared = [self._prepared(inputs) for inputs in self._job.sequence()]
        self._step, self._inputs = prepared[0][0], itertools.cycle([x for _, x in prepared])
        for _ in range(0, len(prepared), _LOOP_CALLS):  # compiles, and meets every size class
            self.sample()
        return self

    def sample(self) -> float:
        with self._job.autocast():
            return wall_seconds(self._step, [*itertools.islice(self._inputs, _LOOP_CALLS)])
