"""The window's arithmetic, on the host and in the kernels, against its definition."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from attention_checks import keys_of
from harness import DEVICE, each_family
from rafters.attention import na1d
from rafters.attention.triton import arguments, geometry
from rafters.attention.window import Window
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
]


def all_windows(lengths, most_groups):
    for length, dilation, causal in itertools.product(
        lengths, range(1, most_groups + 1), (False, True)
    ):
        for size in range(1, length // dilation + 1):
            for stride in range(1, size + 1):
                yield Window(length, size, stride, dilation, causal)


@each_family
@pytest.mark.parametrize(("window", "expected"), EXAMPLES)
def test_examples(backend, window, expected):
    length, size, stride, dilation, causal = window
    one_hot = torch.eye(length, 32, device=DEVICE)[None, :, None]
    options = {"stride": stride, "dilation": dilation, "is_causal": causal, "backend": backend}
    weights = na1d(0 * one_hot, 0 * one_hot, one_hot, size, **options)[0, :, 0]
    found = [row.nonzero().flatten().tolist() for row in weights]
    assert " ".join("".join(map(str, keys)) for keys in found) == expected
    assert found == [keys_of(i, *window) for i in range(length)]


def test_bounds_on_the_host():
    for window in all_windows(range(1, 19), 18):
        for i in range(window.length):
            at, group = divmod(i, window.dilation)
            keys = [group + window.dilation * t for t in range(*window.bounds(at, group))]
            assert keys == keys_of(i, *window)


def test_the_inverse_on_the_host():
    for window in all_windows(range(1, 15), 1):
        tokens = range(window.length)
        keys = [keys_of(i, *window) for i in tokens]
        for j in tokens:
            assert list(window.queries_of(range(j, j + 1))) == [i for i in tokens if j in keys[i]]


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
        tokens = range(window.length)
        keys = [keys_of(i, *window) for i in tokens]
        queries = [[i for i in tokens if j in keys[i]] for j in tokens]
        found = [[list(range(*ends)) for ends in side] for side in out[:, tokens].int().tolist()]
        assert found == [keys, queries], window


@pytest.mark.parametrize("number", [1, 2, 3, 7, 24, 641, 65_537, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplying_is_exact(number):
    _, multiplier, shift = arguments.divisor(number)
    top = 2**31 - 1
    for x in (0, number - 1, number, top - top % number - 1, top - top % number, top):
        assert x * multiplier < 2**63
        assert x * multiplier >> shift.value == x // number
