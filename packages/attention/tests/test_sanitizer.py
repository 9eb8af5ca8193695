"""No kernel reads or writes out of bounds or races, at ragged sizes and with every option."""

import sys

import pytest
import torch

from attention_checks import plain_call, random_call
from harness import normal, run_sanitized

SEEDS = range(3, 12)
# Many visits for each block: with rows fetched ahead, with late rows, and with partners.
LAYERS = [
    ((40, 20, 14, 4, 32), 7, torch.bfloat16),
    ((4, 40, 20, 8, 64), 13, torch.float16),
    ((4, 22, 19, 8, 128), 5, torch.float32),
]


@pytest.mark.gpu
def test_triton_is_clean():
    assert run_sanitized("memcheck", __file__, "triton").count("launched") == len(SEEDS)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_cuda_is_clean(tool):
    assert run_sanitized(tool, __file__, "cuda").count("launched") == len(SEEDS) + len(LAYERS)


def calls(backend):
    for seed in SEEDS:
        yield random_call(seed, for_cuda=backend == "cuda")
    for shape, size, dtype in LAYERS if backend == "cuda" else ():
        yield plain_call(shape, size, dtype, rpb=normal(shape[-2], 2 * size - 1, 2 * size - 1))


if __name__ == "__main__":
    for call in calls(sys.argv[1]):
        call.on(sys.argv[1])
        torch.cuda.synchronize()
        print("launched")
