"""Launches of CUDA kernels, with everything but the pointers and the stream worked out once."""

import ctypes
import functools
import struct
import threading
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from rafters.core.compiler import Program
from rafters.core.device import Gpu
from rafters.core.torch_private import device_and_stream_getters

_MAX_POINTERS = 32


class Launch(Protocol):
    """A kernel bound to its grid and scalar arguments."""

    def __call__(self, *tensors: torch.Tensor) -> None:
        """Runs on the current stream of the GPU it was planned for."""

    def cubin(self) -> bytes:
        """Its machine code. Needs no GPU."""


@dataclass
class CudaLaunch:
    """A launch of `kernel(Tensors tensors, Arguments arguments)`.

    `Tensors` is a struct of pointers, filled from the call's tensors in order. `arguments` holds
    the bytes of the second struct. Nothing is compiled or loaded before the first call.
    """

    gpu: Gpu
    program: Program
    blocks: int
    threads: int
    arguments: bytes
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    overlap: bool = False
    """Start while the previous kernel drains. The kernel must call `await_previous_kernel()`."""
    _bound: "_BoundLaunch | None" = field(default=None, init=False, repr=False)

    def __call__(self, *tensors: torch.Tensor) -> None:
        if self._bound is None:
            self._bound = _BoundLaunch(self, len(tensors))
        self._bound.run(tensors)

    def cubin(self) -> bytes:
        return self.program.cubin()


class _BoundLaunch:
    """The driver's view of a `CudaLaunch`: a function, a configuration and argument buffers."""

    def __init__(self, launch: CudaLaunch, pointer_count: int) -> None:
        from cuda.bindings import driver

        self._device = launch.gpu.index
        self._function = _load(launch.program, self._device).function
        self._config = _configuration(launch)
        self._stream = 0
        self._pointers = (ctypes.c_void_p * _MAX_POINTERS)()
        self._arguments = ctypes.create_string_buffer(launch.arguments)
        self._parameters = (ctypes.c_void_p * 2)(
            ctypes.addressof(self._pointers), ctypes.addressof(self._arguments)
        )
        self._parameters_address = ctypes.addressof(self._parameters)
        self._pack = struct.Struct(f"{pointer_count}P").pack_into
        self._launch_kernel = driver.cuLaunchKernelEx
        self._current_device, self._current_stream = device_and_stream_getters()
        # The driver reads the buffers with the GIL released.
        self._lock = threading.Lock()

    def run(self, tensors: tuple[torch.Tensor, ...]) -> None:
        if self._current_device() == self._device and not self._submit(tensors):
            return
        # Another device is current, or this thread has no context yet.
        with torch.cuda.device(self._device):
            _enter_context(self._device)
            _check(self._submit(tensors))

    def _submit(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        stream = self._current_stream(self._device)
        with self._lock:
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            self._pack(self._pointers, 0, *map(torch.Tensor.data_ptr, tensors))
            return self._launch_kernel(self._config, self._function, self._parameters_address, 0)[0]


@dataclass(frozen=True)
class _Loaded:
    kernel: Any  # owns the module, which must outlive every CUDA graph that uses it
    function: Any


_loaded: dict[tuple[Program, int], _Loaded] = {}
_loading = threading.Lock()


def _load(program: Program, device: int) -> _Loaded:
    """Loads a program once per device, and lifts its default limits."""
    with _loading:
        if (program, device) not in _loaded:
            with torch.cuda.device(device):
                _enter_context(device)
                _loaded[program, device] = _load_into_context(program, device)
        return _loaded[program, device]


def _load_into_context(program: Program, device: int) -> _Loaded:
    from cuda.bindings import driver
    from cuda.core import ObjectCode

    kernel = ObjectCode.from_cubin(program.cubin()).get_kernel(program.kernel)
    function = _check(*driver.cuKernelGetFunction(kernel.handle))
    names = driver.CUfunction_attribute
    properties: Any = torch.cuda.get_device_properties(device)
    static = _check(*driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    limits = {
        names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: (
            properties.shared_memory_per_block_optin - static
        )
    }
    if properties.major >= 9:
        limits[names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    for name, value in limits.items():
        _check(*driver.cuFuncSetAttribute(function, name, value))
    return _Loaded(kernel, function)


def _configuration(launch: CudaLaunch) -> Any:
    from cuda.bindings import driver

    names = driver.CUlaunchAttributeID
    attributes = []

    def attribute(name: Any) -> Any:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = name
        return attributes[-1].value

    if launch.cluster > 1:
        size = attribute(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    if launch.cooperative:
        attribute(names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1
    if launch.overlap and launch.gpu.is_hopper:
        value = attribute(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        value.programmaticStreamSerializationAllowed = 1

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _enter_context(device: int) -> None:
    from cuda.bindings import driver

    _check(*driver.cuCtxSetCurrent(_primary_context(device)))


@functools.cache
def _primary_context(device: int) -> Any:
    from cuda.bindings import driver

    return _check(*driver.cuDevicePrimaryCtxRetain(device))


def _check(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver reported {status.name}")
    return value
