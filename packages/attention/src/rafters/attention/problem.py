"""What a kernel's launcher knows about a call."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import torch

from rafters.attention.window import Window
from rafters.core.backend import BaseProblem
from rafters.core.device import gpu_of
from rafters.core.integers import bucket, clamp, next_power_of_two
from rafters.core.layout import TensorSpec, contiguous_strides
from rafters.core.symbolic import lift, specialized

_KEYS_PER_COPY = 400  # a window whose products take as long as its tensors' traffic

FORWARD_INPUTS = ("q", "k", "v", "rpb", "mask", "extra_k", "extra_v")
BACKWARD_INPUTS = (*FORWARD_INPUTS, "out", "lse", "grad", "grad_lse")


@dataclass(frozen=True)
class Problem(BaseProblem):
    operands: Mapping[str, TensorSpec | None]  # the inputs, by name
    outputs: Mapping[str, TensorSpec]  # the results, by name, as the kernels see them
    windows: tuple[Window, ...]
    scale: float

    def __getitem__(self, name: str) -> TensorSpec:
        """One that is there."""
        if (operand := self.operands[name]) is None:
            raise KeyError(name)
        return operand

    def with_scratch(self, scratch: TensorSpec) -> Self:
        """With one more operand, which one kernel writes and a later one reads."""
        return replace(self, operands={**self.operands, scratch.name: scratch})

    @cached_property
    def tensors(self) -> dict[str, TensorSpec | None]:
        return {**self.operands, **self.outputs}

    @property
    def float32_scale(self) -> float:
        """Beyond float32's range it is infinite."""
        return lift(_to_float32, self.scale)

    @cached_property
    def bucket_bits(self) -> int:
        """The significant bits of its sizes that a search for tiles sees. Each new bucket costs the
        host milliseconds, so only a long call repays fine ones: from 2^36, `work` takes 0.5 ms."""
        work = (
            prod(self["k"].shape)
            * self.gqa_group
            * (_KEYS_PER_COPY + prod(w.size for w in self.windows))
        )
        return int(lift(clamp, work.bit_length() // 2 - 14, 3, 6))

    @property
    def batches(self) -> int:
        return self["k"].shape[0]

    @property
    def heads(self) -> int:
        return self["q"].shape[-2]

    @property
    def key_heads(self) -> int:
        return self["k"].shape[-2]

    @property
    def gqa_group(self) -> int:
        return self.heads // self.key_heads

    @property
    def dim(self) -> int:
        return self["k"].shape[-1]

    @property
    def value_dim(self) -> int:
        return self["v"].shape[-1]

    @property
    def wraps(self) -> bool:
        return any(window.wrap for window in self.windows)

    @property
    def extra_keys(self) -> int:
        return keys.shape[1] if (keys := self.operands["extra_k"]) else 0


def rounded(problem: Problem) -> Problem:
    """What a search or a cost model sees: the forward's inputs, dense, with sizes that stand for
    many, and without symbols."""
    bits = problem.bucket_bits
    windows = specialized(tuple(window.bucketed(bits) for window in problem.windows))
    tokens = bucket(problem.batches, bits), *(window.length for window in windows)
    shapes = {name: (*tokens, *problem[name].shape[-2:]) for name in "qkv"}
    if rpb := problem.operands["rpb"]:
        shapes["rpb"] = rpb.shape
    if problem.operands["mask"]:
        shapes["mask"] = tokens
    if problem.extra_keys:
        count = bucket(problem.extra_keys, bits)
        shapes |= {f"extra_{name}": (tokens[0], count, *shapes[name][-2:]) for name in "kv"}
    operands = dict.fromkeys(FORWARD_INPUTS) | {
        name: TensorSpec.contiguous(name, problem[name].dtype, specialized(shape))
        for name, shape in shapes.items()
    }
    return replace(problem, windows=windows, operands=operands, outputs={})


def _to_float32(value: float) -> float:
    return ctypes.c_float(value).value


def windows_of(
    grid: Sequence[int], *options: Sequence[Any], keeps_size: bool = True
) -> tuple[Window, ...]:
    """From `kernel_size`, `stride`, `dilation`, `is_causal` and perhaps `wrap`, each with a value
    per axis. The size must be kept for `rpb`, whose index depends on it."""
    return tuple(_fitted(Window(*axis), keeps_size) for axis in zip(grid, *options, strict=True))


def _fitted(window: Window, keeps_size: bool) -> Window:
    """One with the same keys for each query, but without empty groups or numbers far beyond the
    length. A kernel may compile the size in, so it shrinks only to a power of two."""
    if isinstance(window.length, torch.SymInt) or not window.is_short:
        return window
    if window.dilation > window.length:
        window = window._replace(dilation=max(int(window.length), 1))
    if window.size < (longest := window.group_length()):
        return window
    size = window.size if keeps_size else min(window.size, next_power_of_two(longest))
    return window._replace(size=size, stride=1)


def dense_strides(shape: Sequence[int], heads_first: bool) -> tuple[int, ...]:
    """Of `[B, *grid, H, D]`: contiguous, or a view of contiguous `[B, H, *grid, D]`."""
    if not heads_first:
        return contiguous_strides(shape)
    batch, head, *grid, channel = contiguous_strides((shape[0], shape[-2], *shape[1:-2], shape[-1]))
    return (batch, *grid, head, channel)


def scale_of(query: torch.Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def dense(name: str, dtype: torch.dtype, shape: Sequence[int], heads_first: bool) -> TensorSpec:
    return TensorSpec(name, dtype, tuple(shape), dense_strides(shape, heads_first))


def gradients_of(*inputs: TensorSpec | None) -> list[TensorSpec]:
    return [TensorSpec.contiguous(f"d{x.name}", x.dtype, x.shape) for x in inputs if x]


def specs_of(names: Sequence[str], arguments: Sequence[Any]) -> dict[str, Any]:
    return {
        name: x if x is None else TensorSpec.of(name, x)
        for name, x in zip(names, arguments, strict=False)
    }


def base_fields(names: Sequence[str], *arguments: Any) -> dict[str, Any]:
    """Those of `BaseProblem`, but for the results."""
    tensors = [x for x in arguments[: len(names)] if x is not None]
    return {
        "device": tensors[0].device,
        "gpu": gpu_of(tensors[0].device),
        "inputs": names,
        "dtypes": [x.dtype for x in tensors if x.dtype != torch.bool],
    }


def describe(names: Sequence[str], *arguments: Any) -> Problem:
    """From the checked arguments of the forward or the backward."""
    x, query, options = specs_of(names, arguments), arguments[0], arguments[len(names) :]
    wrap = options[7:] if "grad" in x else options[6:]
    if "grad" in x:
        results = [
            dense(f"d{n}", x[n].dtype, x[n].shape, h)
            for n, h in zip("qkv", options[5], strict=True)
        ]
        results += gradients_of(x["rpb"] if options[6] else None, x["extra_k"], x["extra_v"])
    else:
        out = dense("out", query.dtype, (*query.shape[:-1], x["v"].shape[-1]), options[5])
        results = [out, TensorSpec.contiguous("lse", torch.float32, query.shape[:-1])]
    windows = windows_of(query.shape[1:-2], *options[:4], *wrap, keeps_size=x["rpb"] is not None)
    scale = scale_of(query, options[4])
    outputs, fields = {x.name: x for x in results}, base_fields(names, *arguments)
    return Problem(x, outputs, windows, scale, results=results, empty=query.numel() == 0, **fields)
