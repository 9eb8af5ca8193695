"""The usual plan: allocate one result and perhaps scratch memory, then launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from rafters.core.launch import Launch
from rafters.core.layout import contiguous_strides

Allocator = Callable[[torch.Tensor], torch.Tensor]
"""Makes a new tensor on the device of a call's first input."""


def result_allocator(first_input: torch.Tensor, dtype: torch.dtype) -> Allocator:
    """For contiguous results of the input's shape, by the cheapest call that makes them."""
    if first_input.dtype == dtype and first_input.stride() == contiguous_strides(first_input.shape):
        return torch.empty_like
    return partial(torch.empty_like, dtype=dtype, memory_format=torch.contiguous_format)


def scratch_allocator(words: int, *, cleared: bool) -> Allocator:
    """For 64-bit words. Each call gets its own, so that streams and graphs share none."""
    allocate = torch.Tensor.new_zeros if cleared else torch.Tensor.new_empty
    return lambda like: allocate(like, (words,), dtype=torch.int64)


@dataclass(frozen=True)
class KernelPlan:
    """Each launch gets the inputs, the result, and the scratch memory if there is any."""

    launches: Sequence[Launch]
    result: Allocator
    scratch: Allocator | None = None

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.result(inputs[0])
        tensors = (*inputs, result, self.scratch(inputs[0])) if self.scratch else (*inputs, result)
        for launch in self.launches:
            launch(*tensors)
        return result
