"""TMA's tensor maps (`CUtensorMap`), which `<rafters/ptx/tma.cuh>` takes."""

import ctypes
from dataclasses import dataclass

import torch

from rafters.core.driver import checked, enter_context
from rafters.core.integers import round_up

ALIGNMENT = 16
"""In bytes, of the first element and of each stride."""
SWIZZLE_BYTES = 128
"""Of a box's innermost axis."""
MAX_SIZE = 2**31 - 1
MAX_STRIDE_BYTES = 2**40 - ALIGNMENT

_MAP_BYTES = 128
_TYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


@dataclass(frozen=True)
class TensorMap:
    """Axes come innermost first. That one is contiguous, and swizzled in shared memory.

    Loads give zeros outside `sizes`, and stores leave that part out.
    """

    tensor: int
    """Its index in the launch's `pointers`."""
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, of each axis but the innermost."""
    box: tuple[int, ...]
    offset: int = 0
    """The bytes from the tensor's start to the first element."""
    rounds_to_tf32: bool = False


class EncodedMap:
    """The driver's form of a map, which follows its tensor from call to call. For one thread."""

    def __init__(self, source: TensorMap, device: int) -> None:
        from cuda.bindings import driver

        self._source, self._device, self._pointer = source, device, 0
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.address = round_up(ctypes.addressof(self._memory), _MAP_BYTES)
        self._map = driver.CUtensorMap(_ptr=self.address)
        self._replace_address = driver.cuTensorMapReplaceAddress

    def follow(self, tensors: tuple[torch.Tensor, ...]) -> None:
        source = self._source
        if (pointer := tensors[source.tensor].data_ptr() + source.offset) != self._pointer:
            if not self._pointer or self._replace_address(self._map, pointer)[0]:
                self._encode(pointer)
            self._pointer = pointer

    def _encode(self, pointer: int) -> None:
        from cuda.bindings import driver

        source = self._source
        kind = "TFLOAT32" if source.rounds_to_tf32 else _TYPES[source.dtype]
        enter_context(self._device)
        encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            len(source.sizes),
            pointer,
            [driver.cuuint64_t(size) for size in source.sizes],
            [driver.cuuint64_t(stride * source.dtype.itemsize) for stride in source.strides],
            [driver.cuuint32_t(size) for size in source.box],
            [driver.cuuint32_t(1) for _ in source.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self.address, checked(*encoded).getPtr(), _MAP_BYTES)
