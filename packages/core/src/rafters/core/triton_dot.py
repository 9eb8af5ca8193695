"""Tensor-core arithmetic that several Triton kernels share. Importing it imports Triton."""

import triton
import triton.language as tl

from rafters.core.triton_launch import is_interpreting

IS_INTERPRETED = tl.constexpr(is_interpreting())


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to TF32's 10 fraction bits, which tensor cores would cut. A NaN may become 0."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def tensor_core_dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor | None) -> tl.tensor:
    """Of float16, bfloat16 or TF32."""
    if IS_INTERPRETED:  # its dot would multiply the bits of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="tf32")
