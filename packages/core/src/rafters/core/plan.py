"""Plans: all that a call needs, worked out once for its shapes, strides and options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch

from rafters.core.launch import Launch
from rafters.core.layout import contiguous_strides
from rafters.core.table import Table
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
    """A tensor that each call allocates anew."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None = None
    """By default it is contiguous."""
    cleared: bool = False
    """Filled with zeros, which takes a launch."""

    def allocator(self) -> Callable[[], torch.Tensor]:
        """On a GPU, to be called while it is the current device."""
        layout = self.shape, self.strides or contiguous_strides(self.shape)
        if self.cleared:
            allocate = replace(self, cleared=False).allocator()
            return lambda: allocate().zero_()
        if self.device.type == "cuda":
            return partial(cuda_allocator(), *layout, self.dtype)
        return partial(torch.empty_strided, *layout, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class KernelPlan:
    """Each launch gets the inputs, the result, and the scratch memory if there is any."""

    launches: Sequence[Launch]
    result: Buffer
    scratch_words: int = 0
    """Of 64 bits, not cleared. Each call gets its own, so that streams and graphs share none."""

    def bind(self) -> Callable[..., torch.Tensor]:
        device = self.result.device
        index, current_device = _index_and_getter(device)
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


class Step(NamedTuple):
    launch: Launch
    tensors: Sequence[str | None]
    """The names of what it gets: two at least. None stands for no tensor."""


@dataclass(frozen=True)
class ChainPlan:
    """Launches that each take some of a call's tensors, by name."""

    device: torch.device
    inputs: Sequence[str]
    buffers: Mapping[str, Buffer]
    """Results and scratch memory."""
    steps: Sequence[Step]
    results: Sequence[str]
    """It returns a tuple of several, a tensor for one, and None for none."""
    tables: Mapping[str, Table] = field(default_factory=dict)

    def bind(self) -> Callable[..., Any]:
        index, current_device = _index_and_getter(self.device)
        place = [None, *self.tables, *self.inputs, *self.buffers].index
        with torch.cuda.device(index):
            steps = [(s.launch.bind(), itemgetter(*map(place, s.tensors))) for s in self.steps]
        fixed = (None, *(table.on(self.device) for table in self.tables.values()))
        allocators = [buffer.allocator() for buffer in self.buffers.values()]
        results = itemgetter(*map(place, self.results)) if self.results else lambda _: None

        def run(*inputs: torch.Tensor | None) -> Any:
            if current_device() != index:
                with torch.cuda.device(index):
                    return run(*inputs)
            tensors = (*fixed, *inputs, *[allocate() for allocate in allocators])
            for launch, pick in steps:
                launch(pick(tensors))
            return results(tensors)

        return run


def _index_and_getter(device: torch.device) -> tuple[int, Callable[[], int]]:
    """A device's index, and a function that returns the current one's. Off CUDA both are -1."""
    return (device.index, current_device_getter()) if device.type == "cuda" else (-1, lambda: -1)
