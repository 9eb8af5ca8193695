"""Wrapped axes, and grids that are smaller than the window, against the dense float64 oracle."""

import itertools
import random
from collections import defaultdict

import pytest
import torch
from torch.testing import assert_close

from attention_checks import ON_GPU, keys_of
from border_calls import call_with, each_border, enough_images, random_border_call
from harness import DEVICE, EXHAUSTIVE, each, each_family, few_or_all, normal
from rafters.attention import na1d, na2d
from rafters.attention.problem import windows_of

pytestmark = pytest.mark.usefixtures("poisoned")
each_row = each(["cuda.strip", "cuda.wgmma", "triton.halo", "torch"])


def new_windows(length):
    """All that wrap, and all that do not fit, up to one past the length."""
    for size, dilation in itertools.product(range(1, length + 2), repeat=2):
        for stride in range(1, size + 1):
            windows = each_border(length, size, stride, dilation)
            yield from (window for window in windows if window.wrap or size * dilation > length)


def settings_by_window(length):
    """The new settings, grouped by the window that the kernels get in a call without a bias."""
    groups = defaultdict(list)
    for window in new_windows(length):
        groups[windows_of(*zip(window), keeps_size=False)].append(window)
    return groups.values()


def on_one_axis(window, backend, may_have_bias=True):
    """With one head, a tiny window's bias gradient is a single sum, which may cancel."""
    batch = enough_images([window], backend)
    heads = 1 if backend == "triton.halo" and not ON_GPU else 4
    if backend == "cuda.wgmma":
        return call_with([window], 64, torch.float16, batch, heads)
    dtype = torch.float16 if backend == "cuda.strip" else torch.float32
    call = call_with([window], 32, dtype, batch, heads)
    if may_have_bias and (window.wrap or (window.size + window.stride) % 2):
        call.arguments["rpb"] = normal(heads, 2 * window.size - 1)
    return call


@pytest.mark.parametrize("length", few_or_all([6, 16], range(1, 17)))
@each_row
def test_each_setting_on_one_axis(backend, length):
    """A kernel takes a sample, as it compiles variants or is interpreted."""
    windows, rng = list(new_windows(length)), random.Random(length)
    count = few_or_all(30, len(windows)) if backend == "torch" else 2 if ON_GPU else 1
    for wraps in (False, True):
        own = [window for window in windows if window.wrap == wraps]
        for window in rng.sample(own, min(count, len(own))):
            on_one_axis(window, backend).check(backend)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("length", range(1, 17))
@each(["cuda.strip", "cuda.wgmma", "triton.halo"])
def test_no_setting_is_left_out_on_the_kernels(backend, length):
    """Many reach the kernels as one and the same window. The next test holds them to it."""
    for first, *_ in settings_by_window(length):
        on_one_axis(first, backend, may_have_bias=False).check(backend)


@pytest.mark.parametrize("length", few_or_all([7], range(1, 17)))
def test_settings_that_share_a_window_have_the_same_keys(length):
    for first, *others in settings_by_window(length):
        for window, i in itertools.product(others, range(length)):
            assert keys_of(i, *window) == keys_of(i, *first), window


@pytest.mark.sized_for_hopper
@pytest.mark.parametrize("seed", range(60 if EXHAUSTIVE and ON_GPU else 6))
@each_row
def test_random_options(backend, seed):
    random_border_call(seed, backend).check(backend)


@each_family
def test_a_ring_of_five(backend):
    values = torch.arange(5.0, device=DEVICE).view(1, 5, 1, 1).repeat(1, 1, 1, 32)
    out = na1d(0 * values, 0 * values, values, 3, wrap=True, backend=backend)
    assert_close(out[0, :, 0, 0].cpu(), torch.tensor([5, 3, 6, 9, 7]) / 3)


@each_family
@pytest.mark.parametrize(("size", "stride"), [(128, 1), (2**50, 2**40)])
def test_a_causal_window_longer_than_the_input_is_causal_attention(backend, size, stride):
    q, k, v = normal(3, 1, 20, 1, 32)
    out = na1d(q, k, v, size, stride=stride, is_causal=True, backend=backend)
    heads_first = (x.double().movedim(2, 1) for x in (q, k, v))
    dense = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    assert_close(out, dense.movedim(1, 2).float())


@each_family
def test_a_dilation_past_the_end_leaves_each_token_alone(backend):
    q, k, v = normal(3, 1, 3, 1, 32)
    assert_close(na1d(q, k, v, 5, dilation=2**40, backend=backend), v)


@each_family
def test_an_empty_grid(backend):
    x, rpb = normal(2, 3, 0, 2, 32).requires_grad_(), normal(2, 5, 5).requires_grad_()
    out = na2d(x, x, x, 3, dilation=2, rpb=rpb, backend=backend)
    out.sum().backward()
    assert out.shape == x.grad.shape == x.shape
    assert not rpb.grad.any()


def test_wrapping_equals_circular_padding():
    (q, k, v), rpb = normal(3, 2, 6, 10, 2, 8), normal(2, 5, 9)
    padded = (torch.cat([x[:, :, -4:], x, x[:, :, :4]], 2) for x in (q, k, v))
    options = {"kernel_size": (3, 5), "dilation": (1, 2), "rpb": rpb}
    assert_close(na2d(q, k, v, wrap=[False, True], **options), na2d(*padded, **options)[:, :, 4:-4])
