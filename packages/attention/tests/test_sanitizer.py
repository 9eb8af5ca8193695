"""No kernel reads or writes out of bounds or races, at ragged sizes and with every option."""

import sys

import pytest
import torch

from attention_checks import (
    hide_keys,
    plain_call,
    random_call,
    random_large_call,
    random_wide_call,
    with_extra_keys,
)
from border_calls import random_border_call
from harness import current_gpu, each, each_tool, few_or_all, normal, run_sanitized
from rafters.core.tuning import tuning
from unfused_checks import on, random_step

SEEDS = few_or_all([0, 4, 8], range(3, 12))  # each rank and dtype
# Many iterations for each block.
LAYERS = [
    ((40, 20, 14, 4, 32), 9, torch.bfloat16),  # two passes, with prefetched rows
    ((4, 40, 20, 8, 64), 13, torch.float16),  # with late rows
    ((4, 22, 19, 8, 64), 7, torch.float16),  # with a whole box in registers
    ((4, 22, 19, 8, 128), 5, torch.bfloat16),  # with saved scores
    ((4, 22, 19, 8, 128), 5, torch.float32),  # with a split head dim, and FMAs for the keys
    ((80, 14, 13, 4, 32), 7, torch.bfloat16),  # a dense single pass
    ((24, 23, 38, 4, 32), 7, torch.float16),  # one that walks
]
# With rows of 8 and of 16 bytes, and so on `cuda.wgmma` by `cp.async` and by TMA.
PADDED_LAYERS = [((9, 21, 26, 2, 20), 5, torch.float16), ((9, 7, 9, 11, 2, 72), 3, torch.bfloat16)]
WIDE_SEEDS = (0, 1)


@pytest.mark.gpu
def test_triton_is_clean():
    assert run_sanitized("memcheck", __file__, "triton").count("launched") == len(SEEDS)


@pytest.mark.gpu
def test_the_unfused_steps_are_clean():
    assert run_sanitized("memcheck", __file__, "unfused").count("launched") == len(SEEDS)


@pytest.mark.gpu
@each_tool
def test_cuda_is_clean(tool):
    count = len(SEEDS) + len(LAYERS) + len(PADDED_LAYERS) + len(WIDE_SEEDS)
    assert run_sanitized(tool, __file__, "cuda").count("launched") == count


@each(["cuda.wgmma"])
@each_tool
def test_large_windows_are_clean(backend, tool):
    count = len(SEEDS) + len(PADDED_LAYERS) + 2
    assert run_sanitized(tool, __file__, backend).count("launched") == count


@each(["cuda.strip", "cuda.wgmma", "triton.halo"])
@pytest.mark.gpu
def test_wrapped_and_short_axes_are_clean(backend):
    assert run_sanitized("memcheck", __file__, backend, "borders").count("launched") == 6


def with_every_option(shape, size, dtype):
    _, *grid, heads, _ = shape
    call = plain_call(shape, size, dtype, rpb=normal(heads, *[2 * size - 1] * len(grid)))
    hide_keys(call.arguments, 0.7)
    return with_extra_keys(call, 3)


def large_calls():
    """The last two have several work tiles for each block, from the tile counter, and partial sums
    for their additional keys."""
    tuning(current_gpu(), "sm90_attention").dynamic_steps = 0
    yield from map(random_large_call, SEEDS)
    yield from (with_every_option(*layer) for layer in PADDED_LAYERS)
    for dim in (64, 128):
        yield with_extra_keys(plain_call((9, 31, 41, 2, dim), 13, torch.bfloat16), 5)


def calls(backend):
    for seed in SEEDS:
        yield random_call(seed, for_cuda=backend == "cuda")
    for shape, size, dtype in LAYERS if backend == "cuda" else ():
        yield plain_call(shape, size, dtype, rpb=normal(shape[-2], 2 * size - 1, 2 * size - 1))
    if backend == "cuda":
        yield from (with_every_option(*layer) for layer in PADDED_LAYERS)
        yield from map(random_wide_call, WIDE_SEEDS)


def launch_all(backend, at_borders=False):
    if at_borders:
        return (random_border_call(seed, backend).on(backend) for seed in range(6))
    if backend == "unfused":
        return (on("triton", *random_step(seed)) for seed in SEEDS)
    chosen = large_calls() if backend == "cuda.wgmma" else calls(backend)
    return (call.on(backend) for call in chosen)


if __name__ == "__main__":
    for _ in launch_all(*sys.argv[1:]):
        torch.cuda.synchronize()
        print("launched")
