"""The inputs, the oracle and each implementation's call for one attention workload."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters import attention
from rafters.attention import registration
from rafters.bench.job import UnsupportedError
from rafters.bench.suites.attention import chain, cudnn, natten
from rafters.bench.suites.attention.calls import AttentionCall
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import DENSE_CEILING, FUSED, PADDED, backend_of, is_ours

_LARGEST_NORMAL = 6  # standard deviations: about the largest of a billion draws
_MASK_THRESHOLD = 1  # standard deviations: 16% of the keys are hidden, at random
_OPTIONAL = ("rpb", "key_mask", "additional_keys", "additional_values")


class Job:
    """The inputs are q, k, v and any optional tensors; for a backward, the gradient comes first."""

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        window: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        dtype: str,
        heads_first: bool,
        bias: bool,
        backward: bool,
        unfused: bool = False,
        value_dim: int | None = None,
        causal: Sequence[bool] | None = None,
        key_mask: bool = False,
        additional_keys: int = 0,
        wrap: bool = False,
    ) -> None:
        batch, *grid, heads, dim = shape
        value_dim = value_dim or dim
        self.is_gradient, self._rank, self._unfused = backward, len(grid), unfused
        self._function = getattr(attention, f"na{self._rank}d")
        self._options: dict[str, Any] = {
            "kernel_size": tuple(window),
            "stride": tuple(stride),
            "dilation": tuple(dilation),
            "is_causal": tuple(causal) if causal else False,
            "scale": 1.0 if heads_first else dim**-0.5,
        }
        self._wrap = {"wrap": (*[False] * (len(grid) - 1), True)} if wrap else {}
        largest_logit = _LARGEST_NORMAL * dim**0.5 * self._options["scale"]
        self.slack: float = torch.finfo(torch.float32).eps * largest_logit

        def normal(*sizes: int, kind: str = dtype) -> Tensor:
            device = generator.device
            return torch.randn(
                sizes, generator=generator, device=device, dtype=getattr(torch, kind)
            )

        self.inputs: Inputs = tuple(
            normal(batch, heads, *grid, n).movedim(1, -2)
            if heads_first
            else normal(batch, *grid, heads, n)
            for n in (*[value_dim] * backward, dim, dim, value_dim)
        )
        optional = {}
        if bias:
            optional["rpb"] = normal(heads, *(2 * k - 1 for k in window), kind="float32")
        if key_mask:
            optional["key_mask"] = normal(batch, *grid) < _MASK_THRESHOLD
        if additional_keys:
            optional["additional_keys"] = normal(batch, additional_keys, heads, dim)
            optional["additional_values"] = normal(batch, additional_keys, heads, value_dim)
        self._optional_names = tuple(optional)
        self._bias_shape = optional["rpb"].shape if bias else None
        self.inputs += tuple(optional.values())

    def part(self, tensors: Inputs) -> Inputs:
        """The first head and the last. All of a video in float64 would outlast its timing."""
        ends = slice(None, None, max(self.inputs[0].shape[-2] - 1, 1))

        def cut(x: Tensor) -> Tensor:
            if x.dtype == torch.bool:  # the mask has no heads
                return x
            return x[ends] if x.shape == self._bias_shape else x[..., ends, :]

        return tuple(map(cut, tensors))

    def oracle(self) -> Result:
        exact = (x.double() if x.is_floating_point() else x for x in self.part(self.inputs))
        return self._fused("torch")(*exact)

    def kernel(self, backend: str) -> str:
        """The backward is of the forward's family."""
        q, k, v, *rest = self.inputs[self.is_gradient :]
        if self._unfused:
            return chain.kernel(q, k, self._options, backend)
        optional = dict(zip(self._optional_names, rest, strict=True))
        tensors, options = (
            (q, k, v, *map(optional.get, _OPTIONAL)),
            (*self._options.values(), False, *self._wrap.values()),
        )
        operators = registration.WRAPPED if self._wrap else registration.FORWARD
        return operators[self._rank].select(tensors, options, backend)[0].name

    def call(self, implementation: str) -> Call:
        if is_ours(implementation) and self._unfused:
            steps = partial(chain.attend, **self._options, backend=backend_of(implementation))
            return AttentionCall(steps, self.is_gradient)
        if is_ours(implementation):
            return self._fused(backend_of(implementation))
        if implementation == FUSED:
            return self._fused("triton")
        if implementation == PADDED:
            return AttentionCall(self._padded, self.is_gradient)
        if implementation == DENSE_CEILING:
            return cudnn.dense_backward(self.inputs[0])
        if self._optional_names:
            raise UnsupportedError(f"it is measured without {self._optional_names[0]}")
        try:
            self.kernel("torch")
        except ValueError as refusal:
            raise UnsupportedError(f"our oracle cannot check it: {refusal}") from None
        if implementation == "natten":
            return natten.tuned(self.inputs, self._options, self.is_gradient)
        from rafters.bench.suites.attention import flex

        return flex.compiled(self.inputs[0], self._options, self.is_gradient)

    def _padded(self, *tokens: Tensor) -> Tensor:
        """A wrapped last axis without `wrap`: circular padding. The crop is a view."""
        margin = self._options["kernel_size"][-1] // 2 * self._options["dilation"][-1]
        padded = (torch.cat([x[..., -margin:, :, :], x, x[..., :margin, :, :]], -3) for x in tokens)
        out: Tensor = self._function(*padded, **self._options)
        return out[..., margin:-margin, :, :]

    def _fused(self, backend: str) -> Call:
        function = partial(self._function, **self._options, **self._wrap, backend=backend)
        names = self._optional_names

        def with_optional(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Any:
            return function(q, k, v, **dict(zip(names, rest, strict=True)))

        return AttentionCall(with_optional if names else function, self.is_gradient)
