"""Small read-only tensors that an operator brings with it."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from rafters.core.device import gpu_of
from rafters.core.driver import checked, enter_context
from rafters.core.layout import TensorSpec


@dataclass(frozen=True)
class Table(TensorSpec):
    """Contiguous float32 entries.

    A GPU gets its copy once, and keeps it. That copy belongs to no stream and to none of PyTorch's
    memory pools, so the first call that needs it may be one that a CUDA graph is capturing.
    """

    entries: bytes = b""

    def on(self, device: torch.device) -> torch.Tensor:
        if (gpu := gpu_of(device)) is None:
            flat = torch.frombuffer(bytearray(self.entries), dtype=torch.float32)
            return flat.view(self.shape).to(device)
        with torch.cuda.device(device):
            address = _upload(self.entries, gpu.index)
        interface = {"shape": self.shape, "typestr": "<f4", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


@functools.cache
def _upload(entries: bytes, device: int) -> int:
    from cuda.bindings import driver

    enter_context(device)
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    former_mode = checked(*driver.cuThreadExchangeStreamCaptureMode(relaxed))
    stream = checked(*driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        address = checked(*driver.cuMemAlloc(len(entries)))
        checked(*driver.cuMemcpyHtoDAsync(address, entries, len(entries), stream))
        checked(*driver.cuStreamSynchronize(stream))
    finally:
        driver.cuStreamDestroy(stream)
        driver.cuThreadExchangeStreamCaptureMode(former_mode)
    return int(address)
