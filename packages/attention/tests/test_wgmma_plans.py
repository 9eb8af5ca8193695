"""What the large-window kernel serves, and how it tiles and compiles. None of this needs a GPU."""

import itertools
import random
from math import prod

import pytest
import torch

from attention_checks import chosen_on, keys_of, meta, problems_on
from harness import A100, H100, rarely
from rafters.attention.cuda.sm90.launch import forward
from rafters.attention.cuda.sm90.tiling import TILE_M, WIDTHS, best_tiling
from rafters.attention.window import Window
from rafters.bench.kernels import disassembly, resource_usage
from rafters.core.tuning import tuning

TUNED = tuning(H100, "sm90_attention")


def inputs(q, extra=0, rpb=None):
    keys = meta(q.shape[0], extra, *q.shape[-2:], dtype=q.dtype) if extra else None
    return q, q, q, rpb, None, keys, keys


def launch_of(q, size, extra=0):
    return forward(problems_on(H100, inputs(q, extra), size)[0])[0]


@pytest.mark.parametrize(
    ("q", "size", "extra", "expected"),
    [
        (meta(1, 256, 256, 24, 128), 80, 0, "cuda.wgmma"),
        (meta(1, 30, 48, 80, 24, 128), (18, 24, 24), 256, "cuda.wgmma"),
        (meta(1, 4, 32, 128, 128, 64).movedim(1, -2), 11, 0, "cuda.wgmma"),
        (meta(8, 64, 64, 8, 128), 3, 77, "cuda.wgmma"),
        (meta(4, 8192, 8, 128), 65, 0, "cuda.wgmma"),
        (meta(1, 16, 48, 48, 8, 128), 3, 0, "cuda.wgmma"),
        (meta(8, 64, 64, 8, 64), 7, 77, "triton.halo"),
        (meta(256, 8, 8, 8, 128), 7, 8, "triton.halo"),
        (meta(1, 1024, 2, 128), 512, 0, "triton.halo"),
    ],
)
def test_auto_takes_what_measured_faster(q, size, extra, expected):
    assert chosen_on(H100, "auto", inputs(q, extra), size) == (expected, "triton.halo")
    assert chosen_on(H100, "cuda", inputs(q, extra), size) == ("cuda.wgmma",) * 2


@pytest.mark.parametrize(
    ("gpu", "tensors", "reason"),
    [
        (H100, inputs(meta(1, 9000, 8, 64), rpb=meta(8, 999)), "no rpb"),
        (H100, inputs(meta(1, 9000, 8, 64, dtype=torch.float32)), "float16 or bfloat16"),
        (H100, inputs(meta(1, 9000, 8, 32)), "head dim of 64 or 128"),
        (H100, inputs(meta(1, 9000, 8, 68)[..., :64]), "multiples of 16 bytes"),
        (H100, inputs(meta(1, 3, 2**23, 128).movedim(1, -2)), "32 bits"),
        (A100, inputs(meta(1, 9000, 8, 64)), "needs wgmma, which rafters does not use on sm_80"),
    ],
)
def test_the_rest_stays_with_triton(gpu, tensors, reason):
    with pytest.raises(ValueError, match=reason):
        chosen_on(gpu, "cuda", tensors, 500)
    assert chosen_on(gpu, "auto", tensors, 500) == ("triton.halo",) * 2


def test_it_needs_triton_for_its_backward(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert chosen_on(H100, "auto", inputs(meta(1, 9000, 8, 64)), 500) == ("torch",) * 2


def counted_steps(window, queries, keys):
    """For each tile of queries on one axis, from the definition."""
    for first in range(0, window.length, queries):
        tile = range(first, min(first + queries, window.length))
        yield -(-len({key for query in tile for key in keys_of(query, *window)}) // keys)


def test_tiles_fit_and_their_steps_are_counted_right():
    rng = random.Random(0)
    for rank, widths in itertools.product([1, 2, 3] * 8, WIDTHS.values()):
        sizes = [rng.randint(1, 20) for _ in range(rank)]
        windows = tuple(
            Window(rng.randint(k, 32), k, rng.choice([1, rng.randint(1, k)]), 1, rng.random() < 0.3)
            for k in sizes
        )
        tiling = best_tiling(windows, widths, TUNED.per_step, TUNED.per_tile)
        assert prod(tiling.queries) <= TILE_M
        assert prod(tiling.keys) <= tiling.width
        axes = map(list, map(counted_steps, windows, tiling.queries, tiling.keys))
        assert tiling.steps == pytest.approx(prod(sum(axis) / len(axis) for axis in axes))


@pytest.mark.parametrize(
    ("grid", "sizes", "strides", "most"),
    [
        ((256, 256), (80, 80), (1, 1), 1.25),
        ((256, 256), (80, 80), (16, 16), 1.0),
        ((30, 48, 80), (18, 24, 24), (1, 1, 1), 1.55),
        ((30, 48, 80), (18, 24, 24), (16, 8, 8), 1.0),
        ((32_768,), (2048,), (1,), 1.07),
    ],
    ids=str,
)
def test_little_more_than_the_needed_work(grid, sizes, strides, most):
    windows = tuple(Window(*axis, 1, False) for axis in zip(grid, sizes, strides, strict=True))
    tiling = best_tiling(windows, WIDTHS[128], TUNED.per_step, TUNED.per_tile)
    work_tiles = prod(-(-length // side) for length, side in zip(grid, tiling.queries, strict=True))
    assert 1 <= work_tiles * TILE_M * tiling.steps * tiling.width / prod(grid) / prod(sizes) <= most


@pytest.mark.parametrize(("rank", "longest", "size"), [(1, 9000, 300), (2, 200, 24), (3, 40, 9)])
def test_fifty_grids_compile_at_most_three_variants(rank, longest, size):
    rng, programs = random.Random(0), set()
    for _ in range(50):
        grid = [rng.randint(size, longest) for _ in range(rank)]
        q = meta(rng.randint(1, 20), *grid, 3, 64)
        programs.add(launch_of(q, size, rng.randint(1, 300)).program)
    assert len(programs) <= 3


@pytest.mark.parametrize(
    ("q", "size", "extra"),
    [
        (meta(1, 256, 256, 24, 128), 80, 0),
        rarely(meta(1, 32, 128, 128, 4, 64), 11, 0),
        rarely(meta(1, 900, 4, 64, dtype=torch.float16), 60, 77),
    ],
)
def test_it_compiles_without_spills_or_waits_between_products(q, size, extra):
    launch = launch_of(q, size, extra)
    assert launch.shared_bytes <= H100.shared_bytes_per_block
    assert resource_usage(launch.cubin())["STACK"] == 0
    assert disassembly(launch.cubin()).count("WARPGROUP.DEPBAR") == 4
