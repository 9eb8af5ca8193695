"""`Plan`: all that a call allocates and launches, worked out once for its layout and options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from rafters.core.launch import Launch
from rafters.core.layout import TensorSpec
from rafters.core.table import Table
from rafters.core.torch_private import cuda_allocator, current_device_getter


class Zeroed(TensorSpec):
    """Memory that each call fills with zeros, which takes a launch."""


TILE_COUNTER = Zeroed.contiguous("tile_counter", torch.int32, (1,))
"""For a persistent kernel's dynamic tile scheduler."""


@dataclass(frozen=True)
class Plan:
    """A launch's tensor that is no input, result or `Table` is scratch memory, allocated as the
    first launch describes it. Each call gets its own, so streams and graphs share none."""

    device: torch.device
    inputs: Sequence[str]
    results: Sequence[TensorSpec]  # a call returns a tuple of several, one tensor, or None
    launches: Sequence[Launch]

    def bind(self) -> Callable[..., Any]:
        """Compiles and loads the kernels. The function takes a call's tensors."""
        is_cuda = self.device.type == "cuda"
        index = self.device.index if is_cuda else -1
        current_device = current_device_getter() if is_cuda else None
        fixed: dict[str | None, Any] = {}
        allocators = {x.name: allocator(x, self.device) for x in self.results}
        for x in (x for launch in self.launches for x in launch.tensors):
            if x is None or isinstance(x, Table):
                fixed[x.name if x else None] = x.on(self.device) if x else None
            elif x.name not in self.inputs and x.name not in allocators:
                allocators[x.name] = allocator(x, self.device)

        def picker(specs: Sequence[TensorSpec | None]) -> Callable[..., Any]:
            names = [*self.inputs, *fixed, *allocators]
            return itemgetter(*(names.index(x.name if x else None) for x in specs))

        with torch.cuda.device(index):
            steps = [(launch.bind(), picker(launch.tensors)) for launch in self.launches]
        constants, new_tensors = tuple(fixed.values()), tuple(allocators.values())
        pick_results = picker(self.results) if self.results else lambda _: None

        def run(*inputs: torch.Tensor | None) -> Any:
            if current_device and current_device() != index:
                with torch.cuda.device(index):
                    return run(*inputs)
            tensors = inputs + constants
            for new_tensor in new_tensors:
                tensors += (new_tensor(),)
            for launch, pick in steps:
                launch(pick(tensors))
            return pick_results(tensors)

        return run


def allocator(spec: TensorSpec, device: torch.device) -> Callable[[], torch.Tensor]:
    """On a GPU, the function must be called while that is the current device."""
    new = partial(torch.empty_strided, spec.shape, spec.strides, dtype=spec.dtype, device=device)
    if device.type == "cuda":
        new = partial(cuda_allocator(), spec.shape, spec.strides, spec.dtype)
    return (lambda: new().zero_()) if isinstance(spec, Zeroed) else new
