"""`route` against its definition, a token at a time in Python, and `sgl_kernel`'s calls."""

import math
import random
from functools import partial
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

from harness import DEVICE, DTYPES, assert_accurate, each, each_family, few_or_all, normal
from operators import weights_for
from rafters.core import explain
from rafters.selection import compat, route

pytestmark = pytest.mark.usefixtures("poisoned")
ON_GPU = DEVICE == "cuda"

MODELS = {  # experts, k, whether it has a bias, and the options
    "Mixtral": (8, 2, False, {}),
    "Qwen3": (128, 8, False, {}),
    "Qwen2": (60, 4, False, {"normalize": False}),
    "DeepSeek-V2": (
        160,
        6,
        False,
        {"groups": 8, "kept_groups": 3, "group_top": 1, "normalize": False, "scale": 16},
    ),
    "DeepSeek-V3": (
        256,
        8,
        True,
        {"score": "sigmoid", "groups": 8, "kept_groups": 4, "scale": 2.5},
    ),
    "Kimi-K2": (384, 8, True, {"score": "sigmoid"}),
}


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def drawn_router(rng, most_experts):
    groups = rng.choice([1, 1, 2, 3, 8])
    size, kept = rng.randint(1, most_experts // groups), rng.randint(1, groups)
    options = {"groups": groups, "kept_groups": kept, "group_top": rng.randint(1, min(size, 3))}
    options |= {"score": rng.choice(["softmax", "sigmoid"]), "normalize": rng.random() < 0.6}
    k = rng.randint(1, min(size * kept, rng.choice([4, 10, 40])))
    return size * groups, k, rng.random() < 0.5, options | {"scale": rng.choice([1.0, -2.5])}


def defined(row, k, bias, score, groups, kept_groups, group_top, normalize, scale):
    exps = [math.exp(x) for x in row]
    scores = [x / (sum(exps) if score == "softmax" else 1 + x) for x in exps]
    biased, size = [x + b for x, b in zip(scores, bias, strict=True)], len(row) // groups
    sums = [sum(sorted(biased[g * size :][:size])[-group_top:]) for g in range(groups)]
    kept = sorted(range(groups), key=lambda g: -sums[g])[:kept_groups]
    experts = sorted((i for i in range(len(row)) if i // size in kept), key=lambda i: -biased[i])[
        :k
    ]
    total = sum(scores[i] for i in experts) if normalize else 1
    return [scores[i] / total * scale for i in experts], experts


@pytest.mark.parametrize("seed", range(30))
def test_the_torch_backend_is_the_definition(seed):
    count, k, has_bias, options = drawn_router(random.Random(seed), 24)
    x, bias = (normal(count) * 2).round().double(), (normal(count).double() * has_bias).round() / 4
    weights, experts = route(x, k, bias=bias if has_bias else None, **options)
    expected = defined(x.tolist(), k, bias.tolist(), **options)
    assert (weights.tolist(), experts.tolist()) == (pytest.approx(expected[0]), expected[1])
    assert torch.autograd.gradcheck(
        lambda x: route(x, k, bias=bias, **options).weights,
        normal(2, count).double().requires_grad_(),
    )


def check(tokens, count, k, has_bias, options, dtype, backend):
    """Logits and biases are coarse, so scores tie exactly or differ by more than rounding."""
    x = ((normal(tokens, count) * 4).round() / 4).to(dtype)
    bias = torch.randint(3, (count,), device=DEVICE) * 0.2371 if has_bias else None

    def step(x, name):
        weights, experts = route(x.requires_grad_(), k, bias=bias, **options, backend=name)
        return experts, weights, torch.autograd.grad(weights, x, weights_for(weights))[0]

    found, exact, plain = step(x, backend), step(x.double(), "torch"), step(x, "torch")
    # But sigmoid(x) + sigmoid(-x) is 1 only up to rounding, and groups can tie in that way.
    may_differ = "kept_groups" in options and options.get("group_top") != 1
    is_same = ((found[0] == exact[0]) & (plain[0] == exact[0])).all(-1)
    assert is_same.float().mean() > 0.6 if may_differ else is_same.all()
    for i in (1, 2):
        assert_accurate(found[i][is_same], exact[i][is_same], plain[i][is_same], gradient=i == 2)


@each(["cuda", "triton"])
@pytest.mark.parametrize("tokens", [5, 20_001] if ON_GPU else [5])
@pytest.mark.parametrize("model", MODELS)
def test_models(model, tokens, backend):
    check(tokens, *MODELS[model], torch.bfloat16 if ON_GPU else torch.float32, backend)


@each(["cuda", "triton"])
@pytest.mark.parametrize("seed", range(few_or_all(30 if ON_GPU else 9, 90)))
def test_drawn_routers(seed, backend):
    rng = random.Random(seed)
    router = drawn_router(rng, rng.choice([24, 200, 760]))
    check(
        rng.choice([33, 9001]) if ON_GPU else 6,
        *router,
        DTYPES[seed % (3 if ON_GPU else 2)],
        backend,
    )


@each_family
@pytest.mark.parametrize(
    ("logits", "options", "experts", "weights"),
    [
        ([nan] * 4, {"score": "softmax"}, [0, 1], [nan, nan]),
        ([1, 2, 3, inf], {"score": "softmax"}, [0, 1], [nan, nan]),
        ([1, 2, 3, nan], {"score": "softmax", "groups": 2, "normalize": False}, [0, 1], [nan, nan]),
        ([-inf] * 4, {"score": "softmax", "bias": [0, 0, 1, 1]}, [0, 1], [nan, nan]),
        ([-inf, -inf, -inf, 0], {"score": "softmax"}, [3, 0], [1, 0]),
        ([0, -300, -200, -400], {"score": "softmax"}, [0, 2], [1, 0]),
        ([1, nan, inf, 3], {"normalize": False}, [1, 2], [nan, 1]),
        ([0] * 4, {"bias": [-1, -1, -2, -2], "groups": 2}, [0, 1], [0.5, 0.5]),
        ([0] * 4, {"bias": [-2, -2, -1, -inf], "groups": 2, "group_top": 1}, [2, 3], [0.5, 0.5]),
        ([2.1972, -2.1972, 0.4055, 0.4055], {"groups": 2}, [2, 3], [0.5, 0.5]),
        ([-120, -121, 0, 0], {"bias": [2, 2, 0, 0]}, [0, 1], [0.73106, 0.26894]),
    ],
)
def test_known_routes(logits, options, experts, weights, backend):
    options = {"score": "sigmoid"} | options
    bias = tensor(options.pop("bias")) if "bias" in options else None
    found = route(tensor(logits), 2, bias=bias, **options, backend=backend)
    assert found.experts.tolist() == experts
    assert_close(found.weights, tensor(weights), equal_nan=True, atol=1e-5, rtol=0)


@each_family
def test_the_bias_keeps_its_precision_and_gets_no_gradient(backend):
    x, bias = tensor([0, 0], torch.bfloat16).requires_grad_(), tensor([7, 7.01]).requires_grad_()
    weights, experts = route(x, 1, score="sigmoid", bias=bias, normalize=False, backend=backend)
    weights.backward()
    assert (experts.item(), x.grad.tolist(), bias.grad) == (1, [0, 0.25], None)


@each_family
def test_no_experts_at_all(backend):
    x = normal(3, 4).requires_grad_()
    route(x, 0, backend=backend).weights.sum().backward()
    assert not x.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "k", "groups"), [(2000, 4, 1), (256, 100, 1), (256, 4, 64)])
def test_triton_takes_what_a_warp_cannot(count, k, groups):
    with explain() as calls:
        check(9, count, k, False, {"groups": groups, "group_top": 1}, torch.float32, "auto")
    assert calls[0].kernel == "triton.tile"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 5}, "groups=5 does not divide the 12 experts"),
        ({"groups": 4, "kept_groups": 5}, "kept_groups=5 is out of range; use 1 to 4"),
        ({"groups": 4, "k": 4}, "k=4 is out of range; use 0 to 3"),
        ({"groups": 12}, "group_top=2 is out of range; use 1 to 1"),
        ({"bias": torch.ones(1)}, r"bias has shape \(1,\), and must have \(12,\)"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        route(torch.zeros(3, 12), **{"k": 1} | options)


def called(function, x, *options, **named):
    weights, ids = x.new_empty(len(x), 4), x.new_empty(len(x), 4, dtype=torch.int32)
    assert function(weights, ids, x, *options, **named) is None
    return weights, ids


@each_family
def test_sgl_kernels_calls(backend):
    x, bias = normal(9, 16), normal(16)
    weights, ids = (3 * (x / 3).tanh() + bias).softmax(-1).topk(4)
    assert_close(
        called(compat.topk_softmax, x, False, 3.0, bias, backend=backend), (weights, ids.int())
    )
    ids = (x.sigmoid() + bias).topk(4).indices
    weights = torch.nn.functional.normalize(x.sigmoid().gather(1, ids), p=1)
    assert_close(called(compat.topk_sigmoid, x, True, bias, backend=backend), (weights, ids.int()))
    compiled = torch.compile(
        partial(called, compat.topk_sigmoid), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(x, True, bias, backend=backend), (weights, ids.int()))
    with pytest.raises(TypeError, match="topk_ids must be int32"):
        compat.topk_softmax(weights, ids, x)


@each_family
def test_both_of_sgl_kernels_results_are_guarded(backend):
    x = normal(9, 16)
    weights, ids = called(compat.topk_softmax, x, backend=backend)
    assert min(weights._version, ids._version) > 0
    before = x.clone()
    with pytest.raises(ValueError, match="experts overlaps logits"):
        compat.topk_softmax(weights, x.view(torch.int32)[:, :4], x)
    with pytest.raises(ValueError, match="experts has strides"):
        compat.topk_softmax(weights, ids[:1].expand(9, 4), x)
    assert torch.equal(x, before)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 60])
@pytest.mark.parametrize("renormalize", [False, True])
def test_they_agree_with_sgl_kernel(renormalize, count):
    theirs, x, bias = pytest.importorskip("sgl_kernel"), normal(99, count), normal(count)
    for name, options in (
        ("topk_softmax", ()),
        ("topk_softmax", (3.0, bias)),
        ("topk_sigmoid", ()),
        ("topk_sigmoid", (bias,)),
    ):
        assert_close(
            *(called(getattr(m, name), x, renormalize, *options) for m in (compat, theirs))
        )
