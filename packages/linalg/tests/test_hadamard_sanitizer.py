"""compute-sanitizer finds nothing in any kernel, at ragged sizes and on each kind of round."""

import sys

import pytest
import torch

from hadamard_checks import random_signs
from harness import each_tool, has, normal, rarely, run_sanitized
from rafters.core.device import Feature
from rafters.linalg import hadamard_quantize, hadamard_rotate, hadamard_transform

BF16 = torch.bfloat16


def tiles(backend):
    for width, dtype in (
        (2, BF16),
        (128, BF16),
        (4096, BF16),
        (80, BF16),
        (2304, BF16),
        (384, None),
    ):
        x, signs = normal(3, width, dtype=dtype or torch.float32), random_signs(width)
        hadamard_rotate(x, signs=signs, inverse=True, out=x, backend=backend)
        hadamard_quantize(x, signs=signs, group_size=width, backend=backend)
    hadamard_transform(normal(3, 1003, dtype=BF16)[:, 1:], backend=backend)
    hadamard_quantize(normal(3, 240), block_size=16, group_size=15, backend=backend)


def persistent(backend):
    """More tiles than blocks: by stride, and by ticket."""
    blocks = torch.cuda.get_device_properties().multi_processor_count
    hadamard_transform(normal(blocks + 1, 32_768, dtype=BF16), backend=backend)
    hadamard_rotate(normal(8 * blocks + 1, 100 * 256, dtype=BF16), backend=backend)


def large_bases(backend):
    """Blocks take several tiles, and the last is partial."""
    for rows, width in ((531, 428 * 32), (3, 172 * 64), (3, 116 * 128)):
        hadamard_rotate(normal(rows, width, dtype=BF16), signs=random_signs(width), backend=backend)


def prefetching(backend):
    hadamard_transform(normal(2**14 + 2**10 + 3, 128, dtype=BF16), backend=backend)


def wide(backend):
    hadamard_transform(normal(3, 2**15 - 5, dtype=BF16), backend=backend)
    hadamard_quantize(normal(1, 2**16), group_size=4096, backend=backend)
    if backend != "cuda.cluster":
        hadamard_quantize(normal(1, 12 * 2**12, dtype=BF16), group_size=96, backend=backend)


@pytest.mark.gpu
@each_tool
@pytest.mark.parametrize(
    ("calls", "backend"),
    [
        ("tiles", "cuda.tile"),
        rarely("persistent", "cuda.tile"),
        rarely("prefetching", "cuda.tile"),
        ("wide", "cuda.cluster"),
        ("large_bases", "cuda.wgmma"),
        ("wide", "cuda.passes"),
        rarely("tiles", "triton.tile"),
        rarely("wide", "triton.passes"),
    ],
)
def test_sanitizer_is_clean(tool, calls, backend):
    if backend == "cuda.cluster" and not has(Feature.CLUSTERS):
        pytest.skip("needs thread block clusters")
    if backend == "cuda.wgmma" and not has(Feature.WGMMA):
        pytest.skip("needs wgmma")
    assert "launched" in run_sanitized(tool, __file__, calls, backend)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
    torch.cuda.synchronize()
    print("launched")
