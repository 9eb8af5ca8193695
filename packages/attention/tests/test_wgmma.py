"""The large-window kernels against the oracle: every option, hard inputs, the full workloads."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from attention_checks import (
    FUNCTIONS,
    LAYOUTS,
    Call,
    check_huge_logits,
    hide_keys,
    keys_of,
    laid_out,
    oracle,
    plain_call,
    random_large_call,
    with_extra_keys,
)
from harness import current_gpu, each, few_or_all, normal, peak_of
from rafters.attention import na1d, na2d
from rafters.attention.cuda.sm90 import tiling
from rafters.bench.suites.attention.series import SERIES
from rafters.core import explain
from rafters.core.tuning import tuning

pytestmark = [each(["cuda.wgmma"]), pytest.mark.usefixtures("poisoned")]
BF16, F16 = torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
each_dim = pytest.mark.parametrize("dim", [64, 128])
each_workload = pytest.mark.parametrize(
    "workload", next(s for s in SERIES if s.name == "large").workloads, ids=lambda w: w.label
)


def rms_error(result, exact):
    """In bfloat16, rounding the weights and then the sums gives about 2.4e-3."""
    return (result - exact).norm() / exact.norm()


def forward_call(shape, size, dtype=BF16, **options):
    call = plain_call(shape, size, dtype, **options)
    call.grads.clear()
    return call


@pytest.mark.parametrize("seed", few_or_all(range(36), range(120)))
def test_random_options(backend, seed, monkeypatch):
    """Odd seeds take any width, and the tile counter however short the call."""
    if seed % 2:
        for by_dim in tiling.WIDTHS.values():
            for dim, widths in by_dim.items():
                monkeypatch.setitem(by_dim, dim, (random.Random(seed).choice(widths),))
        monkeypatch.setattr(tuning(current_gpu(), "sm90_attention"), "dynamic_steps", 0)
    random_large_call(seed).check(backend)


@pytest.mark.sweep
@each_dim
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((300, 130, 2), 100, {}),
        ((40, 20, 19, 2), 15, {}),
        ((30, 1100, 2), 700, {"is_causal": True}),
        ((9, 9, 14, 19, 3), (5, 6, 7), {"dilation": (1, 2, 1), "stride": (1, 1, 4)}),
        ((70_000, 4, 1), 3, {}),
        ((1, 4, 70_000), 3, {}),
    ],
    ids=str,
)
def test_many_work_tiles_for_each_block(backend, shape, size, options, dim):
    plain_call((*shape, dim), size, BF16, **options).check(backend)


@pytest.mark.parametrize("dim", [36, 48, 128])
@pytest.mark.parametrize(("shape", "size"), [((300, 100, 2), 40), ((40, 30, 29, 2), 21)], ids=str)
def test_hidden_keys_in_many_work_tiles(backend, shape, size, dim):
    """The producer holds a stage back while it clears their rows, into the next work tile too."""
    call = plain_call((*shape, dim), size, BF16)
    hide_keys(call.arguments, 0.8)
    call.check(backend)


@pytest.mark.parametrize("filler", [math.nan, -math.inf])
@pytest.mark.parametrize("layout", ["contiguous", "heads first"])
def test_the_forward_finds_a_single_hidden_nan(backend, layout, filler):
    """Without one, it leaves the hidden rows as they are."""
    call = forward_call((3, 7, 41, 53, 3, 40), 5, key_mask=normal(3, 7, 41, 53) < 1)
    value = call.arguments["value"] = laid_out(call.arguments["value"], layout)
    for place in ((0, 0, 0, 0, 0, 0), (2, 6, 40, 52, 2, 39), (1, 3, 17, 9, 1, 20)):
        call.arguments["key_mask"][place[:4]] = False
        clean = call.on(backend)
        value[place] = filler
        assert_close(call.on(backend), clean, atol=0, rtol=0)
        value[place] = 0


@pytest.mark.sweep
@each_dtype
@each_dim
@pytest.mark.parametrize("step", [0.02, 0.08, 3.0, -3.0])
@pytest.mark.parametrize("offset", [0, -300, 3000])
def test_logits_that_drift_along_the_keys(backend, offset, step, dim, dtype):
    """A row's maximum is passed in every tile: by a little, by about the headroom, or by far."""
    call = forward_call((1, 900, 1, dim), 700, dtype, scale=1.0)
    query, key = call.arguments["query"].mul_(0.1), call.arguments["key"]
    query[..., :2] = 1
    key[..., 0] = offset
    key[0, :, 0, 1] = torch.arange(900, device="cuda") * step
    call.check(backend)


@pytest.mark.sweep
@each_dtype
@each_dim
@pytest.mark.parametrize("scale", [1.3, 0.25])
def test_huge_logits_keep_their_gradients(backend, scale, dim, dtype):
    """The lse must match the backward's logits to the bit."""
    check_huge_logits(backend, (1, 500, 1, dim), 400, dtype, scale)


@each_dim
@pytest.mark.parametrize("scale", [0.0, -2.0, 1e-30, 1e-19])
def test_any_scale(backend, scale, dim):
    plain_call((1, 500, 1, dim), 300, BF16, scale=scale).check(backend)


@each_dim
def test_large_and_ordinary_lse_in_one_tile(backend, dim):
    """The backward subtracts the two kinds at different points."""
    call = plain_call((1, 500, 1, dim), 300, BF16)
    call.arguments["query"][:, ::5] *= 1024
    ours, exact = call.on(backend), call.results(oracle, torch.float64)
    assert ours["lse"][:, ::5].min() > 1000 > 10 > ours["lse"][:, 1::5].max()
    assert rms_error(ours["value"], exact["value"]) < 3e-3
    assert rms_error(ours["query"][:, 1::5], exact["query"][:, 1::5]) < 3e-3


@each_dtype
@each_dim
def test_a_single_key_takes_all_the_weight(backend, dim, dtype):
    """So the logits have no gradient: grad . v and delta must cancel exactly."""
    results = plain_call((2, 300, 2, dim), 1, dtype).on(backend)
    assert results["value"].any()
    assert not results["query"].any()
    assert not results["key"].any()


@each_dim
@pytest.mark.parametrize(
    ("grid", "count", "has_parts"),
    [((3000,), 3, True), ((47, 61), 129, True), ((3, 29, 31), 70, True), ((9, 10), 300, False)],
    ids=str,
)
def test_gradients_of_additional_keys(backend, grid, count, has_parts, dim):
    call = plain_call((2, *grid, 4, dim), 1 if len(grid) == 3 else 4, F16, dilation=2)
    call.arguments |= {name: call.arguments[name][..., :2, :] for name in ("key", "value")}
    with explain() as calls:
        with_extra_keys(call, count).on(backend)
    assert (calls[-1].launches()[-1].kernel == "attention_add_parts") == has_parts
    call.check(backend)


@pytest.mark.parametrize("layout", [*LAYOUTS, "broadcast", "of the lse alone"])
def test_any_gradient(backend, layout):
    call = plain_call((2, 21, 30, 2, 64), 10, BF16, dilation=2)
    grad, grad_lse = call.grads[0], normal(2, 30, 21, 2).transpose(1, 2)
    if layout == "broadcast":
        grad, grad_lse = grad[0, 0, 0, 0, 0].expand_as(grad), grad_lse[:1, :1].expand_as(grad_lse)
    elif layout == "of the lse alone":
        grad = grad.new_zeros(()).expand_as(grad)
    else:
        grad = laid_out(grad, layout)
    Call(call.arguments, [grad, grad_lse]).check(backend)


@pytest.mark.parametrize("layout", ["channels first", "misaligned"])
def test_a_saved_output_that_comes_back_in_another_layout(backend, layout):
    call = plain_call((2, 21, 30, 2, 64), 10, BF16)
    leaves = [call.arguments[name].requires_grad_() for name in ("query", "key", "value")]

    def unpack(x):
        return x if any(x is leaf for leaf in leaves) else laid_out(x, layout)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
        out = na2d(*leaves, 10, backend=backend)
    expected = torch.autograd.grad(na2d(*leaves, 10, backend=backend), leaves, call.grads)
    assert_close(torch.autograd.grad(out, leaves, call.grads), expected, atol=0, rtol=0)


@pytest.mark.parametrize("axis", range(4))
def test_broadcast_inputs(backend, axis):
    call = plain_call((2, 21, 30, 2, 64), 10, BF16, dilation=2)
    for name in ("query", "key"):
        call.arguments[name] = call.arguments[name].narrow(axis, 0, 1).expand(2, 21, 30, 2, 64)
    for name in ("additional_keys", "additional_values"):
        call.arguments[name] = normal(1, 7, 2, 64, dtype=BF16).expand(2, 7, 2, 64)
    call.check(backend)


@pytest.mark.sweep
@each_dim
@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_nan_reaches_its_queries_and_no_other_head_or_image(backend, name, filler, dim):
    call = forward_call((80, 500, 2, dim), 301)
    call.arguments[name][::2, 250, 0] = filler
    bad = ~call.on(backend)["out"].isfinite()
    assert bad[::2, slice(250, 251) if name == "query" else slice(100, 401), 0].all()
    assert not bad[1::2].any()
    assert not bad[:, :, 1].any()


@each_dim
def test_nan_stays_in_its_image_in_the_backward(backend, dim):
    """A block goes on to other images, with NaN left in its stages. These tiles have spare rows."""
    call = with_extra_keys(plain_call((150, 11, 13, 1, dim), 11, BF16), 3)
    for x in (*call.grads, *(x for x in call.arguments.values() if torch.is_tensor(x))):
        x[:75] = math.nan
    assert all(x[75:].isfinite().all() for x in call.on(backend).values())


@pytest.mark.sweep(most=2)
@pytest.mark.large
@each_workload
def test_the_last_heads_gradients_of_the_full_workloads(backend, workload):
    shape, sizes, strides = map(workload.parameters.get, ("shape", "window", "stride"))
    call = plain_call(shape, sizes, BF16, stride=strides)
    last = {name: call.arguments[name][..., -1:, :].float() for name in ("query", "key", "value")}
    exact = Call(call.arguments | last, [call.grads[0][..., -1:, :]]).on("torch")
    ours = call.on(backend)
    for name in last:
        assert rms_error(ours[name][..., -1:, :], exact[name]) < 3e-3


@pytest.mark.sweep(most=2)
@pytest.mark.large
@each_workload
def test_sampled_queries_of_the_full_workloads(backend, workload):
    shape, sizes, strides = map(workload.parameters.get, ("shape", "window", "stride"))
    _, *grid, _, dim = shape
    q, k, v = (normal(*shape, dtype=BF16) for _ in range(3))
    function, rng = FUNCTIONS[len(grid)], random.Random(0)
    out, lse = function(q, k, v, sizes, stride=strides, return_lse=True, backend=backend)
    assert out.isfinite().all()
    corners = itertools.product(*((0, length - 1) for length in grid))
    for query in (*corners, *(tuple(map(rng.randrange, grid)) for _ in range(40))):
        spans = (keys_of(*axis, 1, False) for axis in zip(query, grid, sizes, strides, strict=True))
        box = [slice(span[0], span[-1] + 1) for span in spans]
        keys, values = (x[0, *box].flatten(0, -3).double() for x in (k, v))
        logits = torch.einsum("hd,nhd->hn", q[0, *query].double(), keys) * dim**-0.5
        exact = torch.einsum("hn,nhd->hd", logits.softmax(-1), values)
        assert (out[0, *query] - exact).norm() / exact.norm() < torch.finfo(BF16).eps / 2
        assert_close(lse[0, *query].double(), logits.logsumexp(-1), atol=2e-5, rtol=0)


@pytest.mark.parametrize("layout", ["contiguous", "heads first", "packed"])
def test_no_input_is_copied(backend, layout):
    leaves = [laid_out(normal(4, 64, 64, 8, 128, dtype=BF16), layout) for _ in range(3)]
    leaves = [x.requires_grad_() for x in leaves]
    (out, lse), peak = peak_of(lambda: na2d(*leaves, 24, dilation=2, return_lse=True))
    assert torch.equal(out, na2d(*leaves, 24, dilation=2, backend=backend))
    assert peak - out.nbytes - lse.nbytes in (0, 4)  # the tile counter
    grad = torch.randn_like(out)
    _, peak = peak_of(lambda: out.backward(grad))
    assert peak - 3 * out.nbytes - 2 * lse.nbytes in (0, 8)


@pytest.mark.parametrize("layout", ["contiguous", "channels first"])
@pytest.mark.parametrize("count", [4, 512, 3000])
def test_extra_memory_is_at_most_dq_in_float32(backend, count, layout):
    call = with_extra_keys(plain_call((1, 64, 64, 2, 128), 32, BF16), count)
    leaves = [x.requires_grad_() for x in call.arguments.values() if torch.is_tensor(x)]
    out, grad = na2d(**call.arguments, backend=backend), laid_out(call.grads[0], layout)
    gradients, peak = peak_of(lambda: torch.autograd.grad(out, leaves, grad))
    assert 0 < peak - sum(x.nbytes for x in gradients) <= 4 * out.numel() + 8 * 64 * 64 * 2 + 8


@each_dim
@pytest.mark.parametrize("has_options", [False, True])
def test_the_backward_repeats_bit_for_bit(backend, has_options, dim):
    call = plain_call((2, 12, 40, 44, 8, dim), (7, 19, 20), BF16, is_causal=(True, False, False))
    call.arguments |= {name: call.arguments[name][..., :4, :] for name in ("key", "value")}
    call.grads.append(normal(2, 12, 40, 44, 8))
    if has_options:
        call.arguments["rpb"] = normal(8, 13, 37, 39)
        hide_keys(call.arguments, 0.8)
    with_extra_keys(call, 77)
    first, *others = (call.on(backend) for _ in range(6))
    assert all(x.isfinite().all() for x in first.values())
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


def test_graph_capture_replays_on_new_data_bit_for_bit(backend):
    """Which block takes which work tile changes from run to run."""
    leaves = [normal(4, 4096, 8, 128, dtype=BF16).requires_grad_() for _ in range(3)]

    def step():
        out = na1d(*leaves, 1500, backend=backend)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(3):
        leaves[0].detach().normal_()
        graph.replay()
        assert_close(results, step(), atol=0, rtol=0)


def test_threads_and_their_streams(backend):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(2, 4096, 8, 64, device="cuda", dtype=BF16)
            torch.cuda._sleep(20_000_000)  # on any other stream, the kernel would see the zeros
            x += seed + 1
            outs = [na1d(x, x, x, 4000, scale=0.0, backend=backend) for _ in range(10)]
            return all(torch.equal(out, x) for out in outs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_backwards_on_several_streams_at_once(backend):
    """Each wants every SM, so their blocks are not all resident."""
    call = with_extra_keys(plain_call((2, 8192, 8, 128), 1500, BF16), 77)
    expected, streams = call.on(backend), [torch.cuda.Stream(priority=-(i % 2)) for i in range(4)]
    torch.cuda.synchronize()
    results = []
    for i, stream in enumerate(streams * 3):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000 * (i < 4))  # so that all have work waiting
            results.append(call.on(backend))
    torch.cuda.synchronize()
    assert all(torch.equal(x[name], expected[name]) for x in results for name in expected)
