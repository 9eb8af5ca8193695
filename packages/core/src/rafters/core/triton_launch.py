"""Launches of Triton kernels, compiled for an explicit signature.

Triton's JIT specialises on the values of integer arguments, so a new length can compile again,
and it inspects every argument on every call. Here a plain integer is a 64-bit run-time value, and
the launcher says what more the compiler may know, with `Integer` and `Constant`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rafters.core.device import Gpu
from rafters.core.launch import BoundLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift, map_leaves, specialized
from rafters.core.torch_private import current_stream_getter

_TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "i8",  # kernels write its bits, as sm_80 lacks the type
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Integer:
    value: int
    bits: int = 32
    multiple_of: int = 1


@dataclass(frozen=True)
class Double:
    value: float


@dataclass(frozen=True)
class Constant:
    """A compile-time value among run-time ones."""

    value: object


Scalar = int | float | Double | Integer | Constant | tuple["Scalar", ...] | None
"""Tuples may be named. None is a compile-time value."""

_Path = tuple[int, ...]


def is_interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class TritonLaunch:
    """A launch of `kernel(*tensors, *scalars, **constants)`. In the interpreter, `gpu` is None."""

    gpu: Gpu | None
    kernel: Any
    tensors: Sequence[TensorSpec | None]  # their dtypes and alignments are compiled in
    scalars: Sequence[Scalar]
    constants: Mapping[str, bool | int | tuple[int, ...]]
    programs: int
    warps: int
    stages: int = 3  # how deep the loads of a loop over `tl.dot` are pipelined

    def cubin(self) -> bytes:
        return bytes(self.compiled().asm["cubin"])

    def variant(self) -> tuple[Any, ...]:
        """All that the machine code depends on."""
        arguments = (*self.tensors, *self.scalars, *map(Constant, self._constants()))
        leaves = list(_leaves(arguments))
        return (
            self.gpu,
            self.kernel,
            map_leaves(_type_of, arguments),
            tuple((path, _value_of(x)) for path, x in leaves if _type_of(x) == "constexpr"),
            tuple((path, _multiple_of(x)) for path, x in leaves if _multiple_of(x) > 1),
            (("num_warps", self.warps), ("num_stages", self.stages)),
        )

    def compiled(self) -> Any:
        return _compile(*specialized(self.variant()))

    def _constants(self) -> tuple[object, ...]:
        names = self.kernel.arg_names[len(self.tensors) + len(self.scalars) :]
        return tuple(self.constants[name] for name in names)

    def bind(self) -> BoundLaunch:
        rest = (*map_leaves(_value_of, tuple(self.scalars)), *self._constants())
        if self.gpu is None or is_interpreting():
            return BoundLaunch(functools.partial(_interpret, self.kernel), (self.programs, rest))
        device, current_stream = self.gpu.index, current_stream_getter()

        def run(sizes: Any, tensors: tuple[torch.Tensor, ...]) -> None:
            runner, rest = sizes
            addresses = [None if x is None else x.data_ptr() for x in tensors]
            runner(*addresses, *rest, stream=current_stream(device))

        runner = lift(self.compiled().__getitem__, (self.programs, 1, 1))
        return BoundLaunch(run, (runner, _unnamed(rest)))


def _interpret(kernel: Any, sizes: Any, tensors: tuple[torch.Tensor, ...]) -> None:
    import numpy as np

    programs, rest = sizes
    with np.errstate(all="ignore"):  # a GPU does not warn of overflow or NaN
        kernel[(programs,)](*tensors, *rest)


def _unnamed(tree: Any) -> Any:
    """Plain tuples are cheaper to build for each size."""
    return tuple(map(_unnamed, tree)) if isinstance(tree, tuple) else tree


def _leaves(tree: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(tree, tuple):
        for i, branch in enumerate(tree):
            yield from _leaves(branch, (*path, i))
    else:
        yield path, tree


def _value_of(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Integer | Constant | Double) else leaf


def _type_of(leaf: Any) -> str:
    match leaf:
        case TensorSpec():
            return f"*{_TRITON_TYPES[leaf.dtype]}"
        case Integer():
            return f"i{leaf.bits}"
        case Constant() | None:
            return "constexpr"
    return {int: "i64", float: "fp32", Double: "fp64"}[leaf.__class__]


def _multiple_of(leaf: Any) -> int:
    if isinstance(leaf, TensorSpec):
        return 1 if leaf.misalignment else 16
    return leaf.multiple_of if isinstance(leaf, Integer) else 1


@functools.cache
def _compile(
    gpu: Gpu,
    kernel: Any,
    types: tuple[Any, ...],
    constants: tuple[tuple[_Path, object], ...],
    multiples: tuple[tuple[_Path, int], ...],
    options: tuple[tuple[str, int], ...],
) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    source = triton.compiler.ASTSource(
        kernel,
        signature=dict(zip(kernel.arg_names, types, strict=True)),
        constexprs=dict(constants),
        attrs={path: [["tt.divisibility", multiple]] for path, multiple in multiples},
    )
    major, minor = gpu.capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    return triton.compile(
        source, target=target, options={**dict(options), "enable_fp_fusion": True}
    )
