"""Attention calls with wrapped axes, or with grids that are smaller than the window."""

import math
import random

import torch

from attention_checks import LAYOUTS, ON_GPU, Call, laid_out, plain_call
from harness import DEVICE, DTYPES, normal
from rafters.attention.window import Window


def each_border(length, size, stride, dilation):
    """The plain window, the causal one, and the wrapped one if the length allows it."""
    yield from (Window(length, size, stride, dilation, x) for x in (False, True))
    if size * dilation <= length and length % (stride * dilation) == 0:
        yield Window(length, size, stride, dilation, False, True)


def enough_images(windows, backend):
    """On a handful of tokens, one cancellation can take a gradient's relative error past its bound.
    The interpreter has no time for more."""
    tokens = math.prod(window.length for window in windows)
    return 1 if backend == "triton.halo" and not ON_GPU else 1 + 128 // tokens


def call_with(windows, dim, dtype, batch, heads=1):
    grid, size, *rest = zip(*windows, strict=True)
    options = dict(zip(("stride", "dilation", "is_causal", "wrap"), rest, strict=True))
    return plain_call((batch, *grid, heads, dim), size, dtype, **options)


def random_axis(rng, kind, longest, widest):
    size = rng.randint(2, widest)
    stride, dilation = rng.choice([1, rng.randint(1, size)]), rng.choice([1, 1, 2, 3])
    if kind == "short":
        return Window(
            rng.randint(1, size * dilation - 1), size, stride, dilation, rng.random() < 0.3
        )
    least = -(-size // stride)
    periods = rng.choice([least, rng.randint(least, max(least, longest // (stride * dilation)))])
    if kind == "wrapped":
        return Window(periods * stride * dilation, size, stride, dilation, False, True)
    length = periods * stride * dilation + rng.randint(0, 2)
    return Window(length, size, stride, dilation, rng.random() < 0.3)


def random_border_call(seed, backend):
    """One axis at least is wrapped or short. The other options are any that the kernel serves."""
    rng, rank = random.Random(seed), 1 + seed % 3
    is_strip, is_wgmma = backend == "cuda.strip", backend == "cuda.wgmma"
    is_interpreted = backend == "triton.halo" and not ON_GPU
    dtype = rng.choice(DTYPES[is_wgmma:])
    dim = rng.choice([20, 32, 64, 72, 128] if is_wgmma or is_strip else [8, 32, 72])
    longest, widest = {1: (400, 150), 2: (36, 14), 3: (10, 5)}[rank]
    if is_strip:
        widths = {1: (100, 60, 20, 8), 2: (11, 7, 5, 3), 3: (4, 3, 2, 2)}[rank]
        widest = widths[((dim * dtype.itemsize - 1) // 64).bit_length()]
    elif is_interpreted:
        longest, widest = {1: (70, 30), 2: (12, 5), 3: (4, 3)}[rank]
    kinds = [rng.choice(["wrapped", "short", "usual"]) for _ in range(rank)]
    kinds[rng.randrange(rank)] = ("wrapped", "short")[seed // 3 % 2]
    windows = [random_axis(rng, kind, longest, widest) for kind in kinds]
    batch, key_heads, group = (1 if is_interpreted else rng.randint(1, 2) for _ in range(3))
    batch = max(batch, enough_images(windows, backend))
    grid, heads = [window.length for window in windows], key_heads * group
    arguments = call_with(windows, dim, dtype, batch, heads).arguments

    def tokens(*shape):
        layout = rng.choice(["contiguous", rng.choice(["heads first"] if is_wgmma else LAYOUTS)])
        return laid_out(normal(batch, *shape, dim, dtype=dtype), layout)

    arguments |= {"key": tokens(*grid, key_heads), "value": tokens(*grid, key_heads)}
    if rng.random() < 0.5:
        arguments["rpb"] = normal(heads, *(2 * window.size - 1 for window in windows))
    if rng.random() < 0.3:
        arguments["key_mask"] = torch.rand(batch, *grid, device=DEVICE) < 0.7
    if rng.random() < 0.3:
        arguments |= {f"additional_{name}": tokens(5, key_heads) for name in ("keys", "values")}
    return Call(arguments, [tokens(*grid, heads), normal(batch, *grid, heads)][: rng.randint(1, 2)])
