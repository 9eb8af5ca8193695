"""Small read-only tensors that an operator brings with it."""

import functools
from ctypes import byref, c_int, c_size_t
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from rafters.core.device import gpu_of
from rafters.core.driver import check, driver, ensure_context, result_of
from rafters.core.layout import TensorSpec

_CAPTURE_MODE_RELAXED, _STREAM_NON_BLOCKING = 2, 1


@dataclass(frozen=True)
class Table(TensorSpec):
    """Contiguous entries.

    A GPU gets its copy once, and keeps it. That copy belongs to no stream and to none of PyTorch's
    memory pools, so the first call that needs it may be one that a CUDA graph is capturing.
    """

    entries: bytes = b""

    def on(self, device: torch.device) -> torch.Tensor:
        if (gpu := gpu_of(device)) is None:
            flat = torch.frombuffer(bytearray(self.entries), dtype=self.dtype)
            return flat.view(self.shape).to(device)
        with torch.cuda.device(device):
            address = _upload(self.entries, gpu.index)
        layout = {"shape": (len(self.entries),), "typestr": "|u1", "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__={**layout, "data": (address, False)})
        return torch.as_tensor(memory, device=device).view(self.dtype).view(self.shape)


@functools.cache
def _upload(entries: bytes, device: int) -> int:
    ensure_context(device)
    cuda, mode, size = driver(), c_int(_CAPTURE_MODE_RELAXED), c_size_t(len(entries))
    check(cuda.cuThreadExchangeStreamCaptureMode(byref(mode)))
    stream = result_of(cuda.cuStreamCreate, _STREAM_NON_BLOCKING)
    try:
        address = result_of(cuda.cuMemAlloc_v2, size)
        check(cuda.cuMemcpyHtoDAsync_v2(address, entries, size, stream))
        check(cuda.cuStreamSynchronize(stream))
    finally:
        cuda.cuStreamDestroy_v2(stream)
        cuda.cuThreadExchangeStreamCaptureMode(byref(mode))
    return address.value or 0
