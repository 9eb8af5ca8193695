"""TMA's tensor maps (`CUtensorMap`), which `<rafters/ptx/tma.cuh>` takes."""

import struct
from ctypes import addressof, byref, c_char, c_void_p
from dataclasses import dataclass

import torch

from rafters.core.driver import driver, retry
from rafters.core.symbolic import lift

ALIGNMENT = 16
"""In bytes, of the first element and of each stride."""
SWIZZLE_BYTES = 128
"""Of a box's innermost axis."""
MAX_SIZE = 2**31 - 1
MAX_STRIDE_BYTES = 2**40 - ALIGNMENT

MAP_BYTES = 128

_TYPES, _TFLOAT32 = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}, 11
_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _ZERO_FILL = 0, 3, 2, 0
_UNIT_STEPS = struct.pack("5I", *[1] * 5)
_MODES = (_UNIT_STEPS, _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _ZERO_FILL)
_PLACEHOLDER = c_void_p(1 << 20)
_TwoMaps = c_char * (2 * MAP_BYTES)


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

    def encoded(self, device: int) -> bytes:
        """The driver's form. `cuTensorMapReplaceAddress` must still point it at the tensor."""
        kind, rank = _TFLOAT32 if self.rounds_to_tf32 else _TYPES[self.dtype], len(self.sizes)
        sizes = lift(struct.pack, f"{rank}Q", *self.sizes)
        strides = lift(
            struct.pack, f"{rank - 1}Q", *(n * self.dtype.itemsize for n in self.strides)
        )
        box = lift(struct.pack, f"{rank}I", *self.box)
        return lift(_encode, device, kind, rank, sizes, strides, box)


def _encode(device: int, kind: int, rank: int, sizes: bytes, strides: bytes, box: bytes) -> bytes:
    memory, encode = _TwoMaps(), driver().cuTensorMapEncodeTiled
    start = -addressof(memory) % MAP_BYTES
    arguments = (byref(memory, start), kind, rank, _PLACEHOLDER, sizes, strides, box, *_MODES)
    if encode(*arguments):
        retry(encode, device, *arguments)
    return memory.raw[start : start + MAP_BYTES]
