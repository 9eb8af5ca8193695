"""Plans: all that a call needs, worked out once for its shapes, strides and options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from rafters.core.launch import Launch
from rafters.core.layout import contiguous_strides
from rafters.core.torch_private import cuda_allocator, current_device_getter


class Plan(Protocol):
    def bind(self) -> Callable[..., Any]:
        """Compiles and loads what it needs. The function takes a call's tensors."""


@dataclass(frozen=True)
class TorchPlan:
    function: Callable[..., Any]

    def bind(self) -> Callable[..., Any]:
        return self.function


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor that each call allocates anew."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def allocator(self) -> Callable[[], torch.Tensor]:
        """On a GPU, to be called while it is the current device."""
        if self.device.type == "cuda":
            return partial(cuda_allocator(), self.shape, contiguous_strides(self.shape), self.dtype)
        return partial(torch.empty, self.shape, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class KernelPlan:
    """Each launch gets the inputs, the result, and the scratch memory if there is any."""

    launches: Sequence[Launch]
    result: Buffer
    scratch_words: int = 0
    """Of 64 bits, not cleared. Each call gets its own, so that streams and graphs share none."""

    def bind(self) -> Callable[..., torch.Tensor]:
        device = self.result.device
        on_gpu = device.type == "cuda"
        index = device.index if on_gpu else -1
        current_device = current_device_getter() if on_gpu else lambda: index
        with torch.cuda.device(index):
            launches = [launch.bind() for launch in self.launches]
        new_result = self.result.allocator()
        scratch = Buffer((self.scratch_words,), torch.int64, device)
        new_scratch = scratch.allocator() if self.scratch_words else None

        def run(*inputs: torch.Tensor) -> torch.Tensor:
            if current_device() != index:
                with torch.cuda.device(index):
                    return run(*inputs)
            result = new_result()
            tensors = inputs + ((result, new_scratch()) if new_scratch else (result,))
            for launch in launches:
                launch(tensors)
            return result

        return run
