"""What a kernel's launcher knows about a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

from rafters.core.device import Gpu, gpu_of
from rafters.core.layout import contiguous_strides
from rafters.core.plan import Buffer, ChainPlan, Step
from rafters.linalg.hadamard import reference
from rafters.linalg.hadamard.matrices import default_base
from rafters.linalg.hadamard.transform import Call, Quantizer, Transform

DEFAULT_BASE = "default base"


@dataclass(frozen=True)
class Strided:
    """A tensor without its data. Strides count elements."""

    name: str
    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int = 0
    """Of its first element: the bytes past a multiple of 16."""


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, ...]
    device: torch.device
    gpu: Gpu | None
    inputs: Mapping[str, Any]
    """A `Strided`, or None, for each of the call's tensors."""
    transform: Transform
    quantizer: Quantizer | None = None

    @property
    def x(self) -> Strided:
        x: Strided = self.inputs["x"]
        return x

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [self.x.dtype]

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def empty(self) -> bool:
        return self.elements == 0

    @property
    def base(self) -> Strided | None:
        """The caller's or the default, as it multiplies: transposed for the inverse."""
        if not (order := self.transform.order):
            return None
        base = self.inputs.get("base") or Strided(DEFAULT_BASE, torch.float32, (order, 1))
        return replace(base, strides=base.strides[::-1]) if self.transform.inverse else base

    def contiguous(self, name: str, dtype: torch.dtype) -> Strided:
        return Strided(name, dtype, contiguous_strides(self.shape))

    def chain(self, steps: Sequence[Step], scratch: Mapping[str, Buffer]) -> ChainPlan:
        """The steps write "out", or else "codes" and "scales"."""
        results = {} if "out" in self.inputs else {"out": self.buffer(self.x.dtype)}
        if quantizer := self.quantizer:
            groups = (*self.shape[:-1], self.width // quantizer.group_size)
            results = {
                "codes": self.buffer(quantizer.dtype),
                "scales": Buffer(groups, torch.float32, self.device),
            }
        order, tables = self.transform.order, {}
        if order and not self.inputs.get("base"):
            tables[DEFAULT_BASE] = default_base(order)
        buffers = {**results, **scratch}
        return ChainPlan(self.device, [*self.inputs], buffers, steps, [*results], tables)

    def buffer(self, dtype: torch.dtype) -> Buffer:
        return Buffer(self.shape, dtype, self.device)

    def definition(self, *tensors: Any) -> Any:
        """The operator's results, from its tensors."""
        named = dict(zip(self.inputs, tensors, strict=True))
        return reference.results(Call(named, self.transform, self.quantizer))


def describe(call: Call) -> Problem:
    x = call.tensors["x"]
    inputs = {
        name: None if t is None else Strided(name, t.dtype, t.stride(), t.data_ptr() % 16)
        for name, t in call.tensors.items()
    }
    return Problem(
        tuple(x.shape), x.device, gpu_of(x.device), inputs, call.transform, call.quantizer
    )
