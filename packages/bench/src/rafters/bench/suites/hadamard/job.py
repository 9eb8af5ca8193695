"""The inputs, the oracle and each implementation's call for one Hadamard workload."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.bench.accuracy import relative_error, tolerance
from rafters.bench.backward import BackwardJob
from rafters.bench.baselines import compiled
from rafters.bench.job import UnsupportedError
from rafters.bench.suites.hadamard import rivals
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import OURS, backend_of, is_ours
from rafters.linalg import hadamard_quantize, hadamard_rotate, hadamard_transform
from rafters.linalg.hadamard import ops, reference
from rafters.linalg.hadamard.transform import Quantizer


class Rotation:
    """`hadamard_transform` gets the scale that makes it one."""

    is_gradient = False

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        function: str,
        dtype: str,
        block_size: int | None,
        signs: bool,
        inverse: bool,
    ) -> None:
        def normal(*shape: int) -> Tensor:
            where: dict[str, Any] = {"generator": generator, "device": generator.device}
            return torch.randn(shape, dtype=getattr(torch, dtype), **where)

        self.inputs: Inputs = (normal(*shape),)
        self._signs = normal(shape[-1]).signbit().to(self.inputs[0]) * 2 - 1 if signs else None
        self._scale = shape[-1] ** -0.5 if function == "transform" else None
        self._block_size, self._inverse = block_size, inverse

    def oracle(self) -> Result:
        return self._rotation("torch")(self.inputs[0].double())

    def kernel(self, backend: str) -> str:
        if self._scale:
            return ops.TRANSFORM.select(self.inputs, (self._scale,), backend)[0].name
        options = (self._block_size, self._inverse)
        return ops.ROTATE.select((*self.inputs, self._signs, None), options, backend)[0].name

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return self._rotation(backend_of(implementation))
        if self._signs is not None or self._block_size or self._inverse:
            raise UnsupportedError("it is measured on whole rows, forward, without signs")
        call: Call = getattr(rivals, implementation)(self.inputs[0])
        return call

    def _rotation(self, backend: str) -> Call:
        scale, block_size, signs, inverse = (
            self._scale,
            self._block_size,
            self._signs,
            self._inverse,
        )
        if scale:
            return lambda x: hadamard_transform(x, scale, backend=backend)
        return lambda x: hadamard_rotate(
            x, block_size=block_size, signs=signs, inverse=inverse, backend=backend
        )


class Quantization(Rotation):
    def __init__(self, generator: torch.Generator, quantizer: Quantizer, **rotation: Any) -> None:
        super().__init__(generator, **rotation)
        self._quantizer = quantizer

    def kernel(self, backend: str) -> str:
        options = (self._block_size, self._quantizer.group_size, self._quantizer.dtype, False)
        return ops.QUANTIZE.select((*self.inputs, self._signs, None), options, backend)[0].name

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return functools.partial(
                hadamard_quantize,
                block_size=self._block_size,
                signs=self._signs,
                group_size=self._quantizer.group_size,
                dtype=self._quantizer.dtype,
                backend=backend_of(implementation),
            )
        rotate = self._rotation("auto") if implementation == "separate" else super().call("sglang")
        quantize = self._compiled_quantizer

        def separate(x: Tensor) -> Result:
            return quantize(rotate(x))

        if hasattr(rotate, "oracle"):
            separate.oracle = rotate.oracle  # type: ignore[attr-defined]
        return separate

    @functools.cached_property
    def _compiled_quantizer(self) -> Call:
        quantizer = self._quantizer
        return compiled(lambda y: reference.quantize(y, quantizer))

    def fault(self, results: Inputs, oracle: Inputs, is_ours: bool) -> str | None:
        """Each scale is its group's, and each code within half a step of the rotated value."""
        (codes, scales), (exact,), quantizer = results, oracle, self._quantizer
        rounding = tolerance(0, self.inputs[0].dtype)
        groups = exact.unflatten(-1, (-1, quantizer.group_size))
        if (error := relative_error(scales, groups.abs().amax(-1) / quantizer.limit)) > rounding:
            return f"its scales have an error of {error:.2g}"
        quotients = (groups / scales[..., None]).flatten(-2).float()
        half_step = 0.5 if quantizer.dtype == torch.int8 else quotients.abs() / 16 + 2**-10
        is_near = (codes.float() - quotients).abs() <= half_step + rounding * quotients.abs() + 1e-3
        return None if is_near.all() else f"{is_near.logical_not().sum().item()} codes are wrong"


def Job(
    generator: torch.Generator,
    group_size: int | None,
    code: str | None,
    backward: bool = False,
    **rotation: Any,
) -> Rotation | BackwardJob:
    if backward:
        forward = Rotation(generator, **rotation)
        return BackwardJob(forward, generator, rotation["shape"], reference=f"{OURS}:torch")
    if group_size is None or code is None:
        return Rotation(generator, **rotation)
    return Quantization(generator, Quantizer(group_size, getattr(torch, code), False), **rotation)
