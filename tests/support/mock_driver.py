"""Binds and runs plans on meta tensors, which count as a GPU's, and records the launches."""

import ctypes
import sys
from types import SimpleNamespace

import torch

from rafters.core import device, launch, plan, table, tensor_map, triton_launch


def install(monkeypatch, gpu):
    """Returns the list that gets each allocation, and all that each launch passes on."""
    launches, buffers, real_gpu_of = [], {}, device.gpu_of

    def encode(memory, kind, rank, _, *arrays):
        described = bytes([kind, rank]) + b"".join(arrays[:3])
        ctypes.memmove(memory, described, len(described))
        return 0

    def bind(self, real=launch.CudaLaunch.bind):
        return launch.BoundLaunch(lambda x, _: launches.append(x), (self.program, real(self).sizes))

    def attributes(self, real=launch.CudaLaunch._attributes):
        """Equal ones get one address."""
        return buffers.setdefault((made := real(self)).raw, made)

    class Compiled:
        def __init__(self, *variant):
            self.variant = variant

        def __getitem__(self, grid):
            return lambda *arguments, stream: launches.append((self.variant, grid, arguments))

    def allocator(spec, _):
        def allocate(shape, strides, dtype):
            launches.append((type(spec), shape, strides, dtype))
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

        return allocate

    driver = SimpleNamespace(
        cuTensorMapEncodeTiled=encode, cuLaunchKernelEx=None, cuTensorMapReplaceAddress=None
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("rafters.") and getattr(module, "gpu_of", None) is real_gpu_of:
            monkeypatch.setattr(module, "gpu_of", real_gpu_of if module is table else lambda _: gpu)
    for module in (launch, tensor_map):
        monkeypatch.setattr(module, "driver", lambda: driver)
    for module in (launch, triton_launch):
        monkeypatch.setattr(module, "current_stream_getter", lambda: int)
    monkeypatch.setattr(launch, "_load", lambda *_: None)
    monkeypatch.setattr(launch.CudaLaunch, "_attributes", attributes)
    monkeypatch.setattr(launch.CudaLaunch, "bind", bind)
    monkeypatch.setattr(triton_launch, "_compile", Compiled)
    monkeypatch.setattr(triton_launch, "is_interpreting", lambda: False)
    monkeypatch.setattr(plan, "_allocator", allocator)
    return launches
