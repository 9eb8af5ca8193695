"""What a kernel's launcher knows about a call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from rafters.core.backend import BaseProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec
from rafters.linalg.hadamard.matrices import default_base
from rafters.linalg.hadamard.transform import Call, Quantizer, Transform


@dataclass(frozen=True)
class Problem(BaseProblem):
    tensors: Mapping[str, TensorSpec]  # the inputs that are there, and the results
    transform: Transform
    quantizer: Quantizer | None

    @property
    def x(self) -> TensorSpec:
        return self.tensors["x"]

    @property
    def width(self) -> int:
        return self.x.shape[-1]

    @property
    def base(self) -> TensorSpec | None:
        """The caller's or the default, as it multiplies: transposed for the inverse."""
        if not (order := self.transform.order):
            return None
        base = self.tensors.get("base") or default_base(order)
        return replace(base, strides=base.strides[::-1]) if self.transform.inverse else base


def describe(call: Call) -> Problem:
    x, (_, transform, quantizer) = call.tensors["x"], call
    results = [] if "out" in call.tensors else [TensorSpec.contiguous("out", x.dtype, x.shape)]
    if quantizer:
        groups = (*x.shape[:-1], x.shape[-1] // quantizer.group_size)
        results = [
            TensorSpec.contiguous("codes", quantizer.dtype, x.shape),
            TensorSpec.contiguous("scales", torch.float32, groups),
        ]
    names = tuple(call.tensors)
    inputs = [TensorSpec.of(name, t) for name, t in call.tensors.items() if t is not None]

    return Problem(
        {spec.name: spec for spec in inputs + results},
        transform,
        quantizer,
        device=x.device,
        gpu=gpu_of(x.device),
        inputs=names,
        results=results,
        dtypes=[x.dtype],
        empty=x.numel() == 0,
    )
