"""Each design of the small-window backward, also where the planner would prefer another."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from attention_checks import Call, check_huge_logits, laid_out, oracle, plain_call, random_options
from border_calls import call_with, enough_images, random_axis
from harness import current_gpu, few_or_all, normal, peak_of
from rafters.attention import na2d
from rafters.attention.cuda.strip import launch
from rafters.attention.cuda.strip.single_pass import launch as single_pass
from rafters.attention.cuda.strip.single_pass import tiling
from rafters.bench.accuracy import relative_error
from rafters.core.device import Feature
from rafters.core.symbolic import specialized

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LAYERS = {
    "dense": ((40, 14, 13, 2, 32), 7, BF16),
    "walking": ((10, 30, 41, 2, 32), 7, BF16),
    "whole box": ((6, 22, 27, 2, 64), 7, BF16),
    "saved scores": ((6, 22, 27, 2, 128), 5, BF16),
    "saved float32": ((6, 22, 27, 2, 128), 5, F32),
}


def force_single_pass(monkeypatch, walks, rng):
    """With any width that fits, on a few SMs, so that each block takes many steps."""
    if not current_gpu().has(Feature.STMATRIX):
        pytest.skip("needs stmatrix")

    def launches(problem, could_save_scores):
        assert single_pass.serves(problem)
        problem = replace(problem, gpu=replace(problem.gpu, sm_count=rng.choice([1, 5, 24])))
        shape = specialized(single_pass.shape_of(problem, could_save_scores))
        fitting = [
            x for x in tiling.choices(shape) if tiling.tiling_of(shape, x, problem.gpu).resident
        ]
        if not fitting:
            pytest.skip("no tiling fits")
        choice = rng.choice([x for x in fitting if x.walks == walks] or fitting)
        return single_pass.launches(problem, shape, choice)

    monkeypatch.setattr(single_pass, "launches_if_faster", launches)


def force_two_passes(monkeypatch, saves_scores):
    can_save_scores = launch.can_save_scores

    def checked(problem):
        assert can_save_scores(problem) == saves_scores
        return saves_scores

    monkeypatch.setattr(single_pass, "launches_if_faster", lambda *_: [])
    monkeypatch.setattr(launch, "can_save_scores", checked)


@pytest.fixture(params=LAYERS)
def layer(request, monkeypatch):
    """A shape, a window and a dtype, which take the design that they are named for."""
    if request.param in ("dense", "walking"):
        force_single_pass(monkeypatch, request.param == "walking", random.Random(0))
    else:
        force_two_passes(monkeypatch, request.param.startswith("saved"))
    return LAYERS[request.param]


def random_call(rng, groups, size, dim, dtype, gqa_group=1):
    """Dilation groups have these lengths, or one less."""
    dilation = [rng.choice([1, 1, 2, 3]) for _ in size]
    grid = [
        max(n * d - rng.randrange(d), k * d) for n, k, d in zip(groups, size, dilation, strict=True)
    ]
    batch, key_heads = rng.randint(1, 3 if math.prod(grid) > 1000 else 12), rng.randint(1, 2)
    heads = key_heads * gqa_group

    def tokens(count):
        layout = rng.choice(["contiguous", "heads first", "packed"])
        return laid_out(normal(batch, *grid, count, dim, dtype=dtype), layout)

    arguments = {"query": tokens(heads), "key": tokens(key_heads), "value": tokens(key_heads)}
    if rng.random() < 0.5:
        arguments["rpb"] = normal(heads, *(2 * k - 1 for k in size), dtype=rng.choice([dtype, F32]))
    grads = [tokens(heads), normal(batch, *grid, heads)]
    options = random_options(rng, size, dilation, causal_share=0.3)
    return Call(arguments | options, grads[: rng.randint(1, 2)])


@pytest.mark.parametrize("seed", few_or_all(range(24), range(120)))
def test_a_single_pass_with_random_options(seed, monkeypatch):
    rng, walks = random.Random(seed), seed % 2 == 1
    longest, widest, dim = [
        ((400,), 17, rng.choice([32, 64, 128])),
        ((12, 12), 11, 32),
        ((8, 8), 7, rng.choice([64, 128])),
        ((7, 4, 4), 4, 32),
    ][seed // 2 % 4]
    if walks:
        longest, widest, dim = (26, 34), 7, 32
    groups = [rng.randint(n // 3, n) for n in longest]
    size = [rng.randint(1, min(n, widest)) for n in groups]
    force_single_pass(monkeypatch, walks, rng)
    random_call(rng, groups, size, dim, rng.choice([BF16, F16])).check("cuda")


@pytest.mark.parametrize("seed", few_or_all(range(16), range(80)))
def test_saved_scores_with_random_options(seed, monkeypatch):
    rng, dtype = random.Random(seed), (F32, BF16, F32, F16)[seed % 4]
    dim, widest = rng.choice([(64, 4), (128, 5)])
    groups, size = ([rng.randint(*span) for _ in "yx"] for span in ((9, 24), (1, widest)))
    force_two_passes(monkeypatch, saves_scores=True)
    random_call(rng, groups, size, dim, dtype, rng.choice([1, 1, 3])).check("cuda")


@pytest.mark.parametrize("seed", few_or_all(range(12), range(60)))
def test_saved_scores_on_wrapped_axes(seed, monkeypatch):
    """Unless the window divides the length, a key has another slot on each side of the seam."""
    rng = random.Random(seed)
    dim, widest = rng.choice([(72, 4), (128, 5)])
    kinds = [("usual", "wrapped"), ("wrapped", "usual"), ("wrapped", "wrapped")][seed % 3]
    windows = [random_axis(rng, kind, 30, widest) for kind in kinds]
    force_two_passes(monkeypatch, saves_scores=True)
    call = call_with(windows, dim, BF16, enough_images(windows, "cuda"), heads=2)
    if seed % 2:
        call.arguments["rpb"] = normal(2, *(2 * window.size - 1 for window in windows))
    call.check("cuda.strip")


@pytest.mark.parametrize("biased", [False, True])
def test_it_is_accurate_and_repeats_bit_for_bit(layer, biased):
    shape, size, _ = layer
    bias = {"rpb": normal(shape[-2], 2 * size - 1, 2 * size - 1)} if biased else {}
    call = plain_call(*layer, **bias)
    call.check("cuda")
    torch.use_deterministic_algorithms(False)
    first, *others = (call.on("cuda") for _ in range(5))
    assert all(torch.equal(other[name], x) for other in others for name, x in first.items())


def test_huge_logits_keep_their_gradients(layer):
    shape, size, dtype = layer
    check_huge_logits("cuda", (1, *shape[1:3], 1, shape[-1]), size, dtype, scale=1.3)


def test_huge_and_ordinary_logits_side_by_side(layer):
    """The single pass computes the two kinds' exponents in different ways."""
    call = plain_call(*layer)
    call.arguments["query"][::2, 9, 5] *= 2.0**30
    ours, exact = call.on("cuda"), call.results(oracle, torch.float64)
    assert ours["lse"].max() > 1e8
    assert relative_error(ours["value"], exact["value"]) < 1e-2
    assert relative_error(ours["query"], exact["query"]) < 2e-2


def test_queries_without_keys_get_and_give_no_gradient(layer):
    shape, size, _ = layer
    call = plain_call(*layer, rpb=normal(shape[-2], 2 * size - 1, 2 * size - 1))
    call.arguments["rpb"][0, 1:-1] = -math.inf  # only the first and last rows keep keys
    ours, exact = call.on("cuda"), call.results(oracle, torch.float64)
    assert not ours["query"][:, 1:-1, :, 0].any()
    for name in ("query", "key", "value", "rpb"):
        assert relative_error(ours[name], exact[name]) < 2e-2


def test_nan_stays_in_its_image(layer):
    call = plain_call(*layer)
    clean = call.on("cuda")
    for x in (*(call.arguments[name] for name in ("query", "key", "value")), call.grads[0]):
        x[::2] = math.nan
    for name, x in call.on("cuda").items():
        assert_close(x[1::2], clean[name][1::2], rtol=0, atol=0)


def test_extra_memory_stays_under_one_input(layer):
    shape, size, dtype = layer
    q, k, v = (normal(*shape, dtype=dtype).requires_grad_() for _ in range(3))
    out = na2d(q, k, v, size, backend="cuda")
    grad = torch.randn_like(out)
    _, peak = peak_of(lambda: out.backward(grad))
    assert 3 <= peak / q.nbytes < 4
