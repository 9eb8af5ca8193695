"""Launches clear.cu."""

from pathlib import Path

from rafters.core.arguments import i64
from rafters.core.device import Gpu
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec

_THREADS = 512


def clearing(gpu: Gpu, words: TensorSpec) -> CudaLaunch:
    """Of a vector of int64. It delays the next kernel less than a `Zeroed` tensor does."""
    (count,), source = words.shape, Path(__file__).with_suffix(".cu")
    blocks, pointers = ceil_div(count, _THREADS), {"words": words}
    return CudaLaunch(
        gpu, source, "clear_scratch", {}, pointers, i64(count=count), blocks, _THREADS
    )
