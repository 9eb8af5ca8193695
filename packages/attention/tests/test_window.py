"""The window's arithmetic, on the host and in the kernels, against its definition."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from attention_checks import keys_of, positions_of
from border_calls import each_border
from harness import DEVICE, each_family
from rafters.attention import na1d
from rafters.attention.triton import arguments, geometry
from rafters.attention.window import Window, count_pairs
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import TritonLaunch

EXAMPLES = [
    ((7, 3, 1, 1, False), "012 012 123 234 345 456 456"),
    ((7, 3, 1, 2, False), "024 135 024 135 246 135 246"),
    ((7, 3, 2, 1, False), "012 012 234 234 456 456 456"),
    ((9, 3, 2, 2, False), "024 135 024 135 468 357 468 357 468"),
    ((7, 4, 1, 1, False), "0123 0123 0123 1234 2345 3456 3456"),
    ((7, 3, 1, 1, True), "0 01 012 123 234 345 456"),
    ((7, 3, 1, 2, True), "0 1 02 13 024 135 246"),
    ((7, 3, 2, 1, True), "0 01 12 123 34 345 456"),
    ((9, 3, 2, 2, True), "0 1 02 13 24 35 246 357 468"),
    ((5, 3, 1, 2, False), "024 13 024 13 024"),
    ((4, 5, 2, 1, True), "0 01 012 0123"),
    ((6, 3, 1, 1, False, True), "015 012 123 234 345 045"),
    ((6, 2, 1, 2, False, True), "04 15 02 13 24 35"),
    ((6, 4, 2, 1, False, True), "0125 0125 1234 1234 0345 0345"),
]


def all_windows(lengths, most_groups):
    for length, dilation in itertools.product(lengths, range(1, most_groups + 1)):
        for size in range(1, length // dilation + 3):
            for stride in range(1, size + 1):
                yield from each_border(length, size, stride, dilation)


def intervals(window):
    """Each position's keys, and its queries. On a ring, both may lie past the ends."""
    length, tokens = window.length, range(window.length)
    turns = (-length, 0, length) if window.wrap else (0,)
    keys = [list(positions_of(i, *window)) for i in tokens]
    return keys, [[i + t for t in turns for i in tokens if j - t in keys[i]] for j in tokens]


@each_family
@pytest.mark.parametrize(("window", "expected"), EXAMPLES)
def test_examples(backend, window, expected):
    length, size, stride, dilation, causal, wrap = Window(*window)
    one_hot = torch.eye(length, 32, device=DEVICE)[None, :, None]
    options = {"stride": stride, "dilation": dilation, "is_causal": causal, "backend": backend}
    weights = na1d(0 * one_hot, 0 * one_hot, one_hot, size, wrap=wrap, **options)[0, :, 0]
    found = [row.nonzero().flatten().tolist() for row in weights]
    assert " ".join("".join(map(str, keys)) for keys in found) == expected
    assert found == [sorted(keys_of(i, *window)) for i in range(length)]


def test_bounds_on_the_host():
    for window in all_windows(range(1, 19), 18):
        for i in range(window.length):
            at, group = divmod(i, window.dilation)
            assert range(*window.bounds(at, group)) == positions_of(i, *window)


def test_the_count_of_pairs():
    for window in all_windows(range(13), 14):
        if not window.causal:
            pairs = sum(len(keys_of(i, *window)) for i in range(window.length))
            assert count_pairs(window.length, window.size, window.dilation) == pairs


def test_the_inverse_on_the_host():
    for window in all_windows(range(1, 15), 1):
        for j, queries in enumerate(intervals(window)[1]):
            assert list(window.queries_of(range(j, j + 1))) == queries, window


@triton.jit
def write_intervals(out_ptr, axis):
    at = tl.arange(0, 16)
    for inverse in tl.static_range(2):
        first, end = geometry.interval(at, axis.length, axis, inverse)
        tl.store(out_ptr + 32 * inverse + 2 * at, first.to(tl.float32))
        tl.store(out_ptr + 32 * inverse + 2 * at + 1, end.to(tl.float32))


def test_intervals_in_the_kernels():
    out = torch.empty(2, 16, 2, device=DEVICE)
    tensors, gpu = [TensorSpec.of("out", out)], gpu_of(out.device)
    for window in all_windows((1, 5, 12), 1):
        axis = arguments.axis(window, 16)
        TritonLaunch(gpu, write_intervals, tensors, [axis], {}, 1, 1).bind()((out,))
        sides = out[:, : window.length].int().tolist()
        found = tuple([list(range(*ends)) for ends in side] for side in sides)
        assert found == intervals(window), window


@pytest.mark.parametrize("number", [1, 2, 3, 7, 24, 641, 65_537, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplying_is_exact(number):
    _, multiplier, shift = arguments.divisor(number)
    top = 2**31 - 1
    for x in (0, number - 1, number, top - top % number - 1, top - top % number, top):
        assert x * multiplier < 2**63
        assert x * multiplier >> shift.value == x // number
