"""The linear calls against a whole product and PyTorch's loss, in float64."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close

from harness import COMPILER, DEVICE, DTYPES, each, each_family, few_or_all, normal, peak_of
from loss_checks import check, plain_cross_entropy, plain_token_logprobs, step, targets
from rafters.core import explain, precompile
from rafters.core.operator import forget_all_plans
from rafters.softmax import cross_entropy, linear_cross_entropy, linear_token_logprobs
from rafters.softmax.loss.linear import pieces
from rafters.softmax.loss.linear.scatter import scatter_add

pytestmark = pytest.mark.usefixtures("poisoned")
BF16, ON_GPU = torch.bfloat16, DEVICE == "cuda"


def layer(rows, features, classes, dtype):
    return normal(*rows, features, dtype=dtype), normal(
        classes, features, dtype=dtype
    ) / features**0.5


def gradient(loss, own):
    return torch.autograd.grad(loss(own.requires_grad_()), own)[0]


@pytest.fixture
def cut(monkeypatch):
    """Limits the pieces to so many bytes, on every backend."""

    def limit(most_bytes):
        changes = {
            "_BLOCK_BYTES": most_bytes,
            "_CHUNK_BYTES": most_bytes,
            "_TORCH_SHARE": 1,
            "_GRAIN": 8,
            "_LEAST_BLOCK": 8,
        }
        for name, value in changes.items():
            monkeypatch.setattr(pieces, name, value)
        forget_all_plans()

    return limit


@each(["cuda", "cuda.rows", "triton", "torch"])
@pytest.mark.parametrize("seed", range(36 if ON_GPU else few_or_all(6, 36)))
def test_random_options_in_pieces(seed, backend, cut):
    rng, dtype = random.Random(seed), DTYPES[seed // 2 % 3]
    rows, classes = (2, rng.randint(9, 20)), rng.randint(30, 20_000 if ON_GPU else 400)
    trained = [
        *layer(rows, rng.choice([8, 33]), classes, dtype),
        *[normal(classes, dtype=dtype)] * rng.randint(0, 1),
    ]
    target, options = targets(rows, classes), {"softcap": rng.choice([None, 3.0])}
    cut(target.numel() * classes * dtype.itemsize // rng.choice([1, 2, 4]))
    if seed % 6 == 1:
        ours, plain = linear_token_logprobs, partial(plain_token_logprobs, temperature=0.6)
        own = {"temperature": 0.6}
    else:
        options |= {"reduction": "none" if seed % 2 else rng.choice(["sum", "mean"])}
        options |= {"label_smoothing": rng.choice([0.0, 0.2]), "z_loss": rng.choice([0.0, 1e-2])}
        own = {"class_weight": rng.choice([None, normal(classes).abs()])}
        ours, plain = linear_cross_entropy, partial(plain_cross_entropy, weight=own["class_weight"])
    check(
        lambda x, w, bias=None: ours(x, w, target, bias=bias, **options, **own, backend=backend),
        lambda *inputs: plain(linear(*inputs), target, **options),
        *trained,
        slack=2,
        least=torch.finfo(dtype).eps / 8,  # the logits' rounding errors may cancel in one mean only
    )


@each(["cuda", *["triton"] * ON_GPU, "torch"])  # the interpreter truncates to bfloat16
@pytest.mark.parametrize(
    ("features", "most_rows", "chunks"),
    [(4, 64, 3), (64, 32, 5), (64, 16, 0)],
    ids=["float32 sums", "few 16-bit sums", "blocks of classes"],
)
def test_the_weights_gradient_keeps_its_accuracy(features, most_rows, chunks, backend, cut):
    """Beside that of one product, in the root mean square."""
    (x, weight), target = layer((160,), features, 256, BF16), targets((160,), 256)
    target[::4] = 3  # a frequent class

    exact, whole = (
        gradient(lambda w: plain_cross_entropy(linear(x.to(w.dtype), w), target), own)
        for own in (weight.double(), weight)
    )
    cut(most_rows * 256 * 2)
    with explain() as calls:
        found = gradient(lambda w: linear_cross_entropy(x, w, target, backend=backend), weight)
    assert sum(call.operator == "cross_entropy_fused_out" for call in calls) == chunks
    assert (found - exact).norm() < 1.15 * (whole - exact).norm()


@each(["cuda.wgmma"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rows", "features", "classes"),
    [(1, 1, 1), (129, 64, 256), (300, 520, 257), (5000, 72, 130_001), (20_000, 320, 70)],
    ids=["least", "whole tile", "ragged", "runs of tiles", "few classes"],
)
def test_the_epilogue_agrees_with_the_kernels_on_stored_logits(
    rows, features, classes, dtype, backend
):
    """Small integers make both products exact."""
    x, weight, bias = (
        torch.randint(-2, 3, shape, device=DEVICE).to(dtype) / 2
        for shape in ((rows, features), (classes, features), (classes,))
    )
    bias[1:300] = -torch.inf
    tokens = targets((rows,), classes)
    tokens[(tokens > 0) & (tokens < 300)], tokens[1:2] = 0, classes - 1

    def on(name):
        call = partial(linear_token_logprobs, tokens=tokens, temperature=1.5, backend=name)
        return step(lambda x, weight, bias: call(x, weight, bias=bias), x, weight, bias)

    for i, (found, expected) in enumerate(zip(on(backend), on("cuda.rows"), strict=True)):
        bound = 2e-5 if i < 3 else 1e-2 * expected.abs().max().item()
        assert_close(found, expected, rtol=1e-5, atol=bound)


@each(["cuda.rows", "triton", "torch"])
def test_very_many_rows_go_in_groups(backend, cut):
    trained, target = [*layer((100,), 8, 40, BF16), normal(40, dtype=BF16)], targets((100,), 40)
    cut(32 * 8 * 2)
    with explain() as calls:
        check(
            lambda x, w, bias: linear_token_logprobs(x, w, target, bias=bias, backend=backend),
            lambda *inputs: plain_token_logprobs(linear(*inputs), target),
            *trained,
            slack=2,
        )
    pieces = {call.inputs.split(" int")[0] for call in calls if "logit_" in call.operator}
    assert pieces == {"bfloat16[32, 8]", "bfloat16[4, 40]"}


@each(["cuda", "torch"])
def test_target_terms_are_rounded_once(backend):
    """Small integers make the float32 sums exact."""
    x, out, factors = (
        torch.randint(-8, 9, shape, device=DEVICE).to(BF16)
        for shape in ((1100, 700), (90, 1100), (700,))
    )
    classes = (torch.rand(700, device=DEVICE) ** 4 * 90).long()
    expected = out.float().index_add(0, classes, factors[:, None].float() * x.T).to(BF16)
    scatter_add(out, classes, factors, x.T.masked_fill(factors[:, None] == 0, torch.nan), backend)
    assert torch.equal(out, expected)


@each_family
def test_each_row_has_its_own_upstream_gradient(backend):
    x, weight = torch.tensor([[1.0], [2.0]], device=DEVICE), torch.zeros(2, 1, device=DEVICE)
    target = torch.arange(2, device=DEVICE)
    losses = linear_cross_entropy(
        x, weight.requires_grad_(), target, reduction="none", backend=backend
    )
    losses.backward(target.float())
    assert weight.grad.tolist() == [[1], [-1]]


@each_family
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_ignored_row_may_hold_nan(reduction, backend, cut):
    (x, weight), target = layer((20,), 24, 50, BF16), targets((20,), 50)
    cut(8 * 64 * 2)
    target[2] = -100
    loss = partial(linear_cross_entropy, target=target, reduction=reduction, backend=backend)
    expected, x[2] = step(loss, x, weight), torch.nan
    assert_close(step(loss, x, weight), expected, rtol=0, atol=0)
    target.fill_(-100)
    found, *gradients = step(loss, x, weight)
    assert found.isnan() if reduction == "mean" else not found.any()
    assert not any(gradient.any() for gradient in gradients)


@each_family
def test_float16_under_loss_scaling(backend):
    """Without the scale, every class but the target would have a gradient below 2^-25."""
    (x, weight), target = layer((4,), 8, 4096, torch.float16), targets((4,), 7, ignored=0)
    class_weight = torch.full((4096,), 2.0**-16, device=DEVICE)
    loss = partial(
        linear_cross_entropy, class_weight=class_weight, reduction="sum", backend=backend
    )
    found = step(lambda w: loss(x, w, target) * 2**26, weight)[1]
    exact = step(
        lambda w: plain_cross_entropy(x.double() @ w.T, target, reduction="sum") * 2**10,
        weight.double(),
    )[1]
    assert (found - exact)[7:].norm() < 3e-3 * exact[7:].norm()


@each_family
@pytest.mark.parametrize("trained", range(3))
def test_one_trained_input_and_several_backwards(trained, backend):
    inputs, target = [*layer((2, 5), 9, 31, torch.float32), normal(31)], targets((2, 5), 31)
    leaf = inputs[trained].requires_grad_()
    (expected,) = torch.autograd.grad(plain_cross_entropy(linear(*inputs), target), leaf)
    loss = linear_cross_entropy(*inputs[:2], target, bias=inputs[2], backend=backend)
    for factor, is_retained in ((1.0, True), (3.0, True), (-0.3, False)):
        (found,) = torch.autograd.grad(loss * factor, leaf, retain_graph=is_retained)
        assert_close(found, expected * factor)
        found.zero_()


@pytest.mark.parametrize("function", [linear_cross_entropy, cross_entropy])
def test_a_mean_compiles_once_for_all_sizes(function):
    def loss(x, weight, target):
        if function is cross_entropy:
            return cross_entropy(linear(x, weight), target, inplace_backward=True) / 3
        return linear_cross_entropy(x, weight, target) / 3

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=COMPILER)
    for stance, rows in (("default", 11), ("fail_on_recompile", 20)):
        trained, target = layer((rows,), 16, 50 + rows, BF16), targets((rows,), 50)
        with torch.compiler.set_stance(stance):
            found = step(partial(compiled, target=target), *trained)
        assert_close(found, step(partial(loss, target=target), *trained))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_mean_serves_any_gradient(strict):
    class Loss(torch.nn.Module):
        def forward(self, x, weight, target):
            return linear_cross_entropy(x, weight, target)

    (x, weight), target = layer((5,), 4, 9, torch.float32), targets((5,), 9)
    program = torch.export.export(Loss(), (x, weight.requires_grad_(), target), strict=strict)
    assert "fused" not in str(program.graph)
    found = step(lambda *inputs: program.module()(*inputs, target), x, weight)
    assert_close(found, step(partial(linear_cross_entropy, target=target), x, weight))


def test_a_mean_has_second_derivatives():
    trained = [x.requires_grad_() for x in (*layer((4,), 3, 5, torch.float64), normal(5).double())]
    options = {"target": targets((4,), 5), "z_loss": 0.1, "softcap": 2.0, "label_smoothing": 0.2}
    for loss in (
        lambda x, w, bias: linear_cross_entropy(x, w, bias=bias, **options),
        lambda *inputs: cross_entropy(linear(*inputs), **options),
    ):
        assert torch.autograd.gradgradcheck(loss, trained)


def test_precompile_sees_the_pieces():
    x, weight = (
        torch.empty(n, 64, dtype=BF16, device="meta", requires_grad=True) for n in (9, 999)
    )
    with precompile("H100") as calls:
        linear_cross_entropy(x, weight, torch.empty(9, dtype=torch.int64, device="meta")).backward()
    assert {call.kernel for call in calls if call.launches()} == {"cuda.rows", "cuda.rescale"}
    with precompile("H100") as calls:
        linear_token_logprobs(x, weight, torch.empty(9, dtype=torch.int64, device="meta"))
    assert [call.kernel for call in calls if call.launches()] == ["cuda.wgmma"]


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_stays_within_a_gibibyte(reduction):
    x, weight = (t.requires_grad_() for t in layer((8192,), 4096, 128_256, BF16))
    loss = partial(linear_cross_entropy, x, weight, targets((8192,), 128_256), reduction=reduction)
    torch.autograd.grad(loss().sum(), [x, weight])  # cuBLAS allocates its workspace once
    _, peak = peak_of(lambda: (loss().sum() / 3).backward())
    assert peak <= x.nbytes + weight.nbytes + 2**30


@pytest.mark.gpu
@pytest.mark.large
def test_a_large_weights_gradient_is_as_accurate_as_one_products():
    (x, weight), target = layer((16_384,), 2048, 151_936, BF16), targets((16_384,), 151_936)
    found = gradient(lambda w: linear_cross_entropy(x, w, target), weight)
    whole = gradient(lambda w: cross_entropy(linear(x, w), target), weight)
    exact = gradient(lambda w: linear_cross_entropy(x.float(), w, target), weight.float())
    print("error ratio", (found - exact).norm() / (whole - exact).norm())
    assert (found - exact).norm() < 1.05 * (whole - exact).norm()


@pytest.mark.exhaustive
@each_family
def test_a_real_checkpoint_matches_transformers(backend):
    """It downloads DistilGPT-2."""
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE).eval()
    text = "The memory of a GPU is fast, and its arithmetic is much faster still."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(
        DEVICE
    )
    labels = ids.masked_fill(torch.arange(ids.shape[1], device=DEVICE) < 3, -100)

    def with_gradients(loss):
        gradients = torch.autograd.grad(loss, [*model.parameters()])
        return loss.item(), torch.nn.utils.parameters_to_vector(gradients)

    hidden = model.transformer(ids).last_hidden_state[:, :-1]
    expected, theirs = with_gradients(model(ids, labels=labels).loss)
    for loss in (
        linear_cross_entropy(hidden, model.lm_head.weight, labels[:, 1:], backend=backend),
        cross_entropy(model(ids).logits[:, :-1], labels[:, 1:], backend=backend),
    ):
        found, ours = with_gradients(loss)
        assert found == pytest.approx(expected, rel=1e-5)
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
