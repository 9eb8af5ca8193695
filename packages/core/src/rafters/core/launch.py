"""Launches of CUDA kernels, with everything but the pointers and the stream worked out once."""

import array
import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from rafters.core.arguments import Field, pack, static_asserts
from rafters.core.compiler import Program, Setting
from rafters.core.device import Feature, Gpu
from rafters.core.driver import checked, enter_context
from rafters.core.layout import TensorSpec
from rafters.core.tensor_map import EncodedMap, TensorMap
from rafters.core.torch_private import current_stream_getter

_MAX_POINTERS = 32

BoundLaunch = Callable[[tuple[torch.Tensor, ...]], object]
"""Runs on the current stream. Its GPU must be the current device."""


class Launch(Protocol):
    """A kernel with its grid and scalar arguments."""

    @property
    def tensors(self) -> Sequence[TensorSpec | None]:
        """Two at least. None stands for no tensor."""

    def bind(self) -> BoundLaunch:
        """Compiles and loads the kernel. Its GPU must be the current device."""


@dataclass(frozen=True)
class CudaLaunch:
    """A launch of `kernel(Tensors, Arguments, TensorMap...)`. The compiler checks both structs
    against `pointers` and `arguments`, field by field."""

    gpu: Gpu
    source: Path
    kernel: str
    settings: Mapping[str, Setting]  # compile-time constants; see `Program`
    pointers: Mapping[str, TensorSpec | None]  # by field of `Tensors`; None is a null pointer
    arguments: Sequence[Field]
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    pdl: bool = True  # where the GPU has it. The kernel must call `pdl_wait()`.
    maps: tuple[TensorMap, ...] = ()
    libraries: tuple[str, ...] = ()

    @property
    def tensors(self) -> list[TensorSpec | None]:
        tensors = [*self.pointers.values()]
        while tensors[-1] is None:  # each would cost every call some nanoseconds
            tensors.pop()
        return tensors

    @property
    def program(self) -> Program:
        fields = tuple(field[:2] for field in self.arguments)
        checks = static_asserts(self.kernel, (*self.pointers,), fields, len(self.maps))
        settings = (*self.settings.items(),)
        return Program(self.source, self.kernel, self.gpu.arch, settings, self.libraries, checks)

    def cubin(self) -> bytes:
        return self.program.cubin()

    def bind(self) -> BoundLaunch:
        from cuda.bindings import driver

        device, per_thread = self.gpu.index, _PerThread(self)
        function = _load(self.program, device).function
        launch_kernel, current_stream = driver.cuLaunchKernelEx, current_stream_getter()

        def run(tensors: tuple[torch.Tensor, ...]) -> None:
            own = per_thread.buffers
            if (stream := current_stream(device)) != own.stream:
                own.config.hStream = own.stream = stream
            pointers, i = own.pointers, 0
            for x in tensors:
                if x is not None:
                    pointers[i] = x.data_ptr()
                i += 1  # noqa: SIM113  (enumerate costs more than the loop)
            if launch_kernel(own.config, function, own.address, 0)[0]:
                enter_context(device)  # a thread that has not used CUDA yet has none
                checked(*launch_kernel(own.config, function, own.address, 0))

        def run_with_maps(tensors: tuple[torch.Tensor, ...]) -> None:
            for encoded in per_thread.buffers.maps:
                encoded.follow(tensors)
            run(tensors)

        return run_with_maps if self.maps else run


class _Buffers:
    """What the driver reads during a launch."""

    def __init__(self, launch: CudaLaunch) -> None:
        self.config = _configuration(launch)
        self.stream = 0
        self.pointers = array.array("Q", [0] * _MAX_POINTERS)
        self._arguments = ctypes.create_string_buffer(pack(launch.arguments))
        self.maps = [EncodedMap(source, launch.gpu.index) for source in launch.maps]
        self._parameters = (ctypes.c_void_p * (2 + len(self.maps)))(
            self.pointers.buffer_info()[0],
            ctypes.addressof(self._arguments),
            *(encoded.address for encoded in self.maps),
        )
        self.address = ctypes.addressof(self._parameters)


class _PerThread(threading.local):
    """The driver reads the buffers with the GIL released, so threads cannot share them."""

    def __init__(self, launch: CudaLaunch) -> None:
        self.buffers = _Buffers(launch)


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
            enter_context(device)
            _loaded[program, device] = _load_into_context(program, device)
        return _loaded[program, device]


def _load_into_context(program: Program, device: int) -> _Loaded:
    from cuda.bindings import driver
    from cuda.core import ObjectCode

    kernel = ObjectCode.from_cubin(program.cubin()).get_kernel(program.kernel)
    function = checked(*driver.cuKernelGetFunction(kernel.handle))
    names = driver.CUfunction_attribute
    properties: Any = torch.cuda.get_device_properties(device)
    static = checked(
        *driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    )
    limits = {
        names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: (
            properties.shared_memory_per_block_optin - static
        )
    }
    if properties.major >= 9:
        limits[names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    for name, value in limits.items():
        checked(*driver.cuFuncSetAttribute(function, name, value))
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
    if launch.pdl and launch.gpu.has(Feature.PDL):
        value = attribute(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        value.programmaticStreamSerializationAllowed = 1

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
