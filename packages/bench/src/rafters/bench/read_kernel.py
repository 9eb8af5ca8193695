"""A kernel that only reads: the ceiling of an operator that writes next to nothing."""

import torch
import triton
import triton.language as tl

_CHUNK, _STEP = 65_536, 4096  # elements of a program, and of one turn of its loop


@triton.jit
def _chunk_maxima(
    x: tl.tensor, maxima: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr, STEP: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, STEP)
    largest = tl.zeros((STEP,), tl.float32)
    for first in tl.static_range(0, CHUNK, STEP):
        values = tl.load(x + offsets + first, offsets + first < count, other=0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    tl.store(maxima + tl.program_id(0), tl.max(largest))


def read(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each chunk of a contiguous tensor."""
    chunk = _CHUNK if x.numel() >= 4096 * _CHUNK else _STEP
    maxima = x.new_empty(triton.cdiv(x.numel(), chunk), dtype=torch.float32)
    _chunk_maxima[(len(maxima),)](x, maxima, x.numel(), chunk, _STEP, num_warps=8)
    return maxima
