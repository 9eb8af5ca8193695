"""The large-window kernel against the oracle: every option, hard inputs, and the full workloads."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from attention_checks import (
    FUNCTIONS,
    check_huge_logits,
    keys_of,
    laid_out,
    plain_call,
    random_large_call,
)
from harness import current_gpu, each, few_or_all, normal, peak_of
from rafters.attention import na1d, na2d
from rafters.attention.cuda.sm90 import tiling
from rafters.bench.suites.attention.series import SERIES
from rafters.core.tuning import tuning

pytestmark = [each(["cuda.wgmma"]), pytest.mark.usefixtures("poisoned")]
BF16, F16 = torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
each_dim = pytest.mark.parametrize("dim", [64, 128])


def forward_call(shape, size, dtype=BF16, **options):
    call = plain_call(shape, size, dtype, **options)
    call.grads.clear()
    return call


@pytest.mark.parametrize("seed", few_or_all([0, 1, 2, *range(18, 36)], range(120)))
def test_random_options(backend, seed, monkeypatch):
    """Odd seeds take any width, and the tile counter however short the call."""
    if seed % 2:
        for dim, widths in tiling.WIDTHS.items():
            monkeypatch.setitem(tiling.WIDTHS, dim, (random.Random(seed).choice(widths),))
        monkeypatch.setattr(tuning(current_gpu(), "sm90_attention"), "dynamic_steps", 0)
    call = random_large_call(seed)
    if seed >= 18:  # the backward is Triton's, which has its own tests
        call.grads.clear()
    call.check(backend)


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
    forward_call((*shape, dim), size, **options).check(backend)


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
    """The lse must match the logits of Triton's backward to the bit."""
    check_huge_logits(backend, (1, 500, 1, dim), 400, dtype, scale)


@each_dim
@pytest.mark.parametrize("scale", [0.0, -2.0, 1e-30, 1e-19])
def test_any_scale(backend, scale, dim):
    forward_call((1, 500, 1, dim), 300, scale=scale).check(backend)


@pytest.mark.parametrize("axis", range(4))
def test_broadcast_inputs(backend, axis):
    call = forward_call((2, 21, 30, 2, 64), 10, dilation=2)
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


@pytest.mark.sweep(most=2)
@pytest.mark.large
@pytest.mark.parametrize(
    "workload", next(s for s in SERIES if s.name == "large").workloads, ids=lambda w: w.label
)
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
    assert peak == 3 * out.nbytes + lse.nbytes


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
