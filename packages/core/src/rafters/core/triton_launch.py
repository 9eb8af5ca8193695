"""Launches of Triton kernels, compiled for an explicit signature.

Triton's JIT specialises on the values of integer arguments, so a new length can compile again,
and it inspects every argument on every call. Here integers are always 64-bit run-time values.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rafters.core.device import Gpu
from rafters.core.launch import BoundLaunch
from rafters.core.torch_private import current_stream_getter

Scalar = int | float | ctypes.c_double | tuple[int, ...]

_TRITON_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class Pointer(NamedTuple):
    dtype: torch.dtype
    aligned: bool  # to 16 bytes


def is_interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class TritonLaunch:
    """A launch of `kernel(*pointers, *scalars, **constants)`. In the interpreter, `gpu` is None."""

    gpu: Gpu | None
    kernel: Any
    programs: int
    warps: int
    pointers: Sequence[Pointer]
    scalars: Sequence[Scalar]
    constants: Mapping[str, bool | int]

    def cubin(self) -> bytes:
        return bytes(self._compiled().asm["cubin"])

    def _constants(self) -> tuple[bool | int, ...]:
        names = self.kernel.arg_names[len(self.pointers) + len(self.scalars) :]
        return tuple(self.constants[name] for name in names)

    def _compiled(self) -> Any:
        scalar_types = tuple(map(_scalar_type, self.scalars))
        return _compile(
            self.gpu, self.kernel, self.warps, tuple(self.pointers), scalar_types, self._constants()
        )

    def bind(self) -> BoundLaunch:
        values = [s.value if isinstance(s, ctypes.c_double) else s for s in self.scalars]
        rest = (*values, *self._constants())
        if self.gpu is None or is_interpreting():
            import numpy as np

            # A GPU does not warn of overflow or NaN; the interpreter's NumPy would.
            quietly = np.errstate(all="ignore")
            return quietly(lambda tensors: self.kernel[(self.programs,)](*tensors, *rest))

        device, current_stream = self.gpu.index, current_stream_getter()
        runner = self._compiled()[(self.programs, 1, 1)]

        def run(tensors: tuple[torch.Tensor, ...]) -> None:
            runner(*map(torch.Tensor.data_ptr, tensors), *rest, stream=current_stream(device))

        return run


def _scalar_type(value: Scalar) -> str | tuple[str, ...]:
    if isinstance(value, tuple):
        return ("i64",) * len(value)
    return {int: "i64", float: "fp32", ctypes.c_double: "fp64"}[type(value)]


@functools.cache
def _compile(
    gpu: Gpu,
    kernel: Any,
    warps: int,
    pointers: tuple[Pointer, ...],
    scalar_types: tuple[str | tuple[str, ...], ...],
    constants: tuple[bool | int, ...],
) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    types = [*(f"*{_TRITON_TYPES[pointer.dtype]}" for pointer in pointers), *scalar_types]
    source = triton.compiler.ASTSource(
        kernel,
        signature=dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True)),
        constexprs=dict(zip(kernel.arg_names[len(types) :], constants, strict=True)),
        attrs={(i,): [["tt.divisibility", 16]] for i, p in enumerate(pointers) if p.aligned},
    )
    major, minor = gpu.capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    return triton.compile(
        source, target=target, options={"num_warps": warps, "enable_fp_fusion": True}
    )
