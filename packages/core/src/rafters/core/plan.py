"""`Plan`: all that a call allocates and launches, worked out once for its size class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rafters.core.device import PORTABLE_CLUSTER
from rafters.core.launch import CudaLaunch, Launch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import function_from, lift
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

    @property
    def needs_many_sms(self) -> bool:
        """At once, which a part of the GPU may lack."""
        launches = [x for x in self.launches if isinstance(x, CudaLaunch)]
        return any(x.cooperative or x.cluster > PORTABLE_CLUSTER for x in launches)

    def bind(self) -> Callable[..., Any]:
        """Compiles and loads the kernels. The function takes a call's tensors. Every call runs it,
        so it is generated without loops, as Inductor's wrappers are."""
        index = self.device.index if self.device.type == "cuda" else -1
        names: dict[str, Any] = {"device": torch.cuda.device}
        variables = {name: f"t{i}" for i, name in enumerate(self.inputs)}
        inputs, lines, sizes = [*variables.values()], [], {}

        def variable(x: TensorSpec | None) -> str:
            if x is not None and x.name not in variables:
                variables[x.name] = t = f"t{len(variables)}"
                if isinstance(x, Table):
                    names[t] = x.on(self.device)
                else:
                    names[f"new_{t}"], names[f"dtype_{t}"] = _allocator(x, self.device), x.dtype
                    sizes.update({f"shape_{t}": x.shape, f"strides_{t}": x.strides})
                    lines.append(f"{t} = new_{t}(shape_{t}, strides_{t}, dtype_{t})")
            return "None" if x is None else variables[x.name]

        results = ", ".join(map(variable, self.results))
        tensors = [", ".join(map(variable, launch.tensors)) for launch in self.launches]
        with torch.cuda.device(index):
            for i, launch in enumerate(self.launches):
                names[f"launch{i}"], sizes[f"sizes{i}"] = launch.bind()
                lines.append(f"launch{i}(sizes{i}, ({tensors[i]},))")
        parameters = ", ".join([*sizes, *inputs])
        if index >= 0:
            names["current_device"] = current_device_getter()
            again = f"with device({index}): return run_plan({parameters})"
            lines[:0] = f"if current_device() != {index}:", f" {again}"
        run = function_from("run_plan", parameters, [*lines, f"return {results}"], names)
        return lift(partial, run, *sizes.values())


def _allocator(spec: TensorSpec, device: torch.device) -> Callable[..., torch.Tensor]:
    """From shape, strides and dtype to a tensor. On a GPU, that must be the current device."""

    def anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    empty = cuda_allocator() if device.type == "cuda" else anywhere
    return (lambda *layout: empty(*layout).zero_()) if isinstance(spec, Zeroed) else empty
