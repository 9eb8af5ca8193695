"""The inputs, the oracle and each implementation's call for one attention workload."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters import attention
from rafters.attention import registration
from rafters.bench.suites.attention import chain, natten
from rafters.bench.suites.attention.calls import AttentionCall
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import FUSED, backend_of, is_ours

_LARGEST_NORMAL = 6  # standard deviations: about the largest of a billion draws


class Job:
    """The inputs are q, k, v and any bias; for a backward, the output's gradient comes first."""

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
    ) -> None:
        batch, *grid, heads, dim = shape
        self.is_gradient, self._rank, self._unfused = backward, len(grid), unfused
        self._options: dict[str, Any] = {
            "kernel_size": tuple(window),
            "stride": tuple(stride),
            "dilation": tuple(dilation),
            "scale": 1.0 if heads_first else dim**-0.5,
        }
        largest_logit = _LARGEST_NORMAL * dim**0.5 * self._options["scale"]
        self.slack: float = torch.finfo(torch.float32).eps * largest_logit

        def normal(*sizes: int, kind: str = dtype) -> Tensor:
            device = generator.device
            return torch.randn(
                sizes, generator=generator, device=device, dtype=getattr(torch, kind)
            )

        self.inputs: Inputs = tuple(
            normal(batch, heads, *grid, dim).movedim(1, -2) if heads_first else normal(*shape)
            for _ in range(4 if backward else 3)
        )
        if bias:
            self.inputs += (normal(heads, *(2 * k - 1 for k in window), kind="float32"),)

    def part(self, tensors: Inputs) -> Inputs:
        """The first head and the last. All of a video in float64 would outlast its timing."""
        ends = slice(None, None, max(self.inputs[0].shape[-2] - 1, 1))
        return tuple(x[..., ends, :] if x.ndim == self._rank + 3 else x[ends] for x in tensors)

    def oracle(self) -> Result:
        return self._fused("torch")(*(x.double() for x in self.part(self.inputs)))

    def kernel(self, backend: str) -> str:
        """The backward is of the forward's family."""
        q, k, v, *bias = self.inputs[self.is_gradient :]
        rpb = bias[0] if bias else None
        if self._unfused:
            return chain.kernel(q, k, self._options, backend)
        *window, scale = self._options.values()
        tensors, options = (q, k, v, rpb, None, None, None), (*window, False, scale, False)
        return registration.FORWARD[self._rank].select(tensors, options, backend)[0].name

    def call(self, implementation: str) -> Call:
        if is_ours(implementation) and self._unfused:
            steps = partial(chain.attend, **self._options, backend=backend_of(implementation))
            return AttentionCall(steps, self.is_gradient)
        if is_ours(implementation):
            return self._fused(backend_of(implementation))
        if implementation == FUSED:
            return self._fused("triton")
        if implementation == "natten":
            return natten.tuned(self.inputs, self._options, self.is_gradient)
        from rafters.bench.suites.attention import flex

        return flex.compiled(self.inputs[0], self._options, self.is_gradient)

    def _fused(self, backend: str) -> Call:
        function = partial(getattr(attention, f"na{self._rank}d"), **self._options, backend=backend)
        return AttentionCall(lambda q, k, v, rpb=None: function(q, k, v, rpb=rpb), self.is_gradient)
