"""Launches of CUDA kernels. All but the pointers and the stream is packed once for each size."""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, c_char, c_void_p, create_string_buffer
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from rafters.core.arguments import Field, pack, static_asserts
from rafters.core.compiler import Program, Setting
from rafters.core.device import Feature, Gpu
from rafters.core.driver import check, driver, ensure_context, result_of, retry
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import function_from, lift, specialized
from rafters.core.tensor_map import MAP_BYTES, TensorMap
from rafters.core.torch_private import current_stream_getter

_MAX_POINTERS, _MAX_ARGUMENT_BYTES = 32, 4096
_CONFIG = struct.Struct("7I3Q")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
_STREAM_WORD = 4
_ATTRIBUTE = struct.Struct("Q3I52x")  # CUlaunchAttribute
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6
_SHARED_SIZE_BYTES, _MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 1, 8, 14


class BoundLaunch(NamedTuple):
    run: Callable[[Any, tuple[torch.Tensor, ...]], object]
    """Launches on the current stream of its GPU, which must be the current device. It serves a
    whole size class, so it holds no size: it takes `sizes`, and the tensors."""
    sizes: Any

    def __call__(self, tensors: tuple[torch.Tensor, ...]) -> None:
        self.run(self.sizes, tensors)


class Launch(Protocol):
    """A kernel with its grid and scalar arguments."""

    @property
    def tensors(self) -> Sequence[TensorSpec | None]:
        """None stands for no tensor."""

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
    cooperative: bool = False  # all blocks are resident at once, so they may wait for each other
    maps: tuple[TensorMap, ...] = ()
    libraries: tuple[str, ...] = ()

    @property
    def tensors(self) -> list[TensorSpec | None]:
        return [*self.pointers.values()]

    @property
    def program(self) -> Program:
        fields = tuple(field[:2] for field in self.arguments)
        checks = static_asserts(self.kernel, (*self.pointers,), fields, len(self.maps))
        settings = specialized((*self.settings.items(),))
        return Program(self.source, self.kernel, self.gpu.arch, settings, self.libraries, checks)

    def cubin(self) -> bytes:
        return self.program.cubin()

    def bind(self) -> BoundLaunch:
        device, attributes = self.gpu.index, self._attributes()
        names = {
            "function": _load(self.program, device),
            "per_thread": _PerThread(len(self.maps), attributes),
            "current_stream": current_stream_getter(),
            "launch": driver().cuLaunchKernelEx,
            "replace": driver().cuTensorMapReplaceAddress,
            "retry": retry,
        }
        run = function_from("run_launch", "sizes, tensors", self._source(), names)
        grid = self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        count = len(attributes) // _ATTRIBUTE.size
        config = lift(_CONFIG.pack, *grid, 0, addressof(attributes), count)
        parts = (*(x.encoded(device) for x in self.maps), config, pack(self.arguments))
        return BoundLaunch(run, (lift(b"".join, parts), *(x.offset for x in self.maps)))

    def _source(self) -> list[str]:
        """Every call runs it, so it is generated without loops."""
        device, count = self.gpu.index, len(self.maps)
        lines = [
            f"[{', '.join(f't{i}' for i in range(len(self.tensors)))}] = tensors",
            f"[packed, {', '.join(f'offset{i}' for i in range(count))}] = sizes",
            "memory, words, filled, config, parameters, maps = per_thread.buffers",
            "if is_new := packed is not filled[0]: memory.raw = filled[0] = packed",
            f"words[{count * MAP_BYTES // 8 + _STREAM_WORD}] = current_stream({device})",
        ]
        first = (count * MAP_BYTES + _MAX_ARGUMENT_BYTES) // 8
        lines += [f"words[{first + i}] = t{i}.data_ptr()" for i, x in enumerate(self.tensors) if x]
        for i, source in enumerate(self.maps):
            lines += [
                f"encoded, address = maps[{i}]",
                f"start = words[{first + source.tensor}] + offset{i}",
                "if start != address.value or is_new:",
                " address.value = start",
                f" if replace(encoded, address): retry(replace, {device}, encoded, address)",
            ]
        arguments = "config, function, parameters, None"
        return [*lines, f"if launch({arguments}): retry(launch, {device}, {arguments})"]

    def _attributes(self) -> Any:
        found = b""
        if (cluster := int(self.cluster)) > 1:
            found += _ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)
        if self.cooperative:
            found += _ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)
        if self.pdl and self.gpu.has(Feature.PDL):
            found += _ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)
        return create_string_buffer(found)


class _PerThread(threading.local):
    """What the driver reads during a launch: tensor maps, config, `Arguments`, then `Tensors`. It
    does so with the GIL released, so threads cannot share them."""

    def __init__(self, maps: int, attributes: Any) -> None:
        self._attributes = attributes  # the config points to them
        pointers = maps * MAP_BYTES + _MAX_ARGUMENT_BYTES
        unaligned = create_string_buffer(pointers + 8 * _MAX_POINTERS + MAP_BYTES)
        kind = c_char * (len(unaligned) - MAP_BYTES)
        memory = kind.from_buffer(unaligned, -addressof(unaligned) % MAP_BYTES)
        start, config = addressof(memory), addressof(memory) + maps * MAP_BYTES
        encoded = range(start, config, MAP_BYTES)
        self.buffers = (
            memory,
            memoryview(memory).cast("B").cast("Q"),
            [b""],  # what it was last filled from
            c_void_p(config),
            (c_void_p * (2 + maps))(start + pointers, config + _CONFIG.size, *encoded),
            [(c_void_p(x), c_void_p()) for x in encoded],  # each map, and its tensor's address
        )


_loaded: dict[tuple[Program, int], c_void_p] = {}
_loading = threading.Lock()


def _load(program: Program, device: int) -> c_void_p:
    """Loads a program once per device, for good: a CUDA graph may use it."""
    with _loading:
        if (program, device) not in _loaded:
            _loaded[program, device] = _load_into_context(program, device)
        return _loaded[program, device]


def _load_into_context(program: Program, device: int) -> c_void_p:
    """Lifts the kernel's default limits."""
    cubin, cuda = program.cubin(), driver()
    ensure_context(device)
    library = result_of(cuda.cuLibraryLoadData, cubin, None, None, 0, None, None, 0)
    kernel = result_of(cuda.cuLibraryGetKernel, library, program.kernel.encode())
    function = result_of(cuda.cuKernelGetFunction, kernel)
    properties: Any = torch.cuda.get_device_properties(device)
    static = result_of(cuda.cuFuncGetAttribute, _SHARED_SIZE_BYTES, function).value or 0
    dynamic = properties.shared_memory_per_block_optin - static
    check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    if properties.major >= 9:
        check(cuda.cuFuncSetAttribute(function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    return function
