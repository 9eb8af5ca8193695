"""`cross_entropy` and `token_logprobs` against PyTorch's operators in float64."""

import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from harness import DEVICE, DTYPES, each_dtype, each_family, few_or_all, normal, peak_of
from loss_checks import check, plain_cross_entropy, plain_token_logprobs, step, targets
from rafters.softmax import cross_entropy, token_logprobs

pytestmark = pytest.mark.usefixtures("poisoned")
ON_GPU = DEVICE == "cuda"


def check_loss(logits, target, backend, inplace=False, **options):
    def ours(x):
        own = x.clone() if inplace else x
        return cross_entropy(own, target, **options, inplace_backward=inplace, backend=backend)

    check(ours, partial(plain_cross_entropy, target=target, **options), logits, slack=2)


def check_logprobs(logits, tokens, backend, **options):
    ours = partial(token_logprobs, tokens=tokens, **options, backend=backend)
    check(ours, partial(plain_token_logprobs, tokens=tokens, **options), logits, slack=2)


SHAPES = [
    (70, 2),  # a lane has a row
    (37, 21),  # a few lanes, without edges
    (9, 1000),  # a warp
    (9, 1001),  # a warp, with edges
    (5, 9003),  # a block
    (3, 50_257),  # a cluster
    *[(600, 50_257), (2, 3_000_001), (40_000, 5)] * ON_GPU,  # many chunks; two sums
]


@pytest.mark.sweep
@each_family
@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_width(shape, dtype, backend):
    logits, target = 3 * normal(*shape, dtype=dtype), targets(shape[:1], shape[1])
    check_loss(logits, target, backend, reduction="sum" if dtype == torch.float16 else "mean")
    check_logprobs(logits, target, backend, temperature=0.7)


def laid_out(x, rng):
    """As it is; shifted by a token; cut from a padded vocabulary; misaligned; or classes first."""
    pad = partial(torch.nn.functional.pad, x, value=torch.nan)
    return rng.choice(
        [
            x,
            pad((0, 0, 0, 1))[:, :-1],
            pad((0, -x.shape[-1] % 64))[..., : x.shape[-1]],
            pad((3, 5))[..., 3:-5],
            x.mT.contiguous().mT,
        ]
    )


@each_family
@pytest.mark.parametrize("seed", range(60 if ON_GPU else few_or_all(8, 60)))
def test_random_options(seed, backend):
    rng = random.Random(seed)
    classes = rng.randint(2, rng.choice([30, 3000, 70_000 if ON_GPU else 9000]))
    shape, ignore_index = (rng.randint(1, 3), rng.randint(2, 5)), rng.choice([-100, classes])
    logits = laid_out(4 * normal(*shape, classes, dtype=rng.choice(DTYPES)), rng)
    target = targets(shape, classes, 0.2, ignore_index).to(rng.choice([torch.int64, torch.int32]))
    options = {"ignore_index": ignore_index, "softcap": rng.choice([None, None, 5.0, 50.0])}
    if seed % 3 == 0:
        check_logprobs(logits, target, backend, temperature=rng.choice([1, 0.3, 2]), **options)
        return
    weight = (normal(2 * classes).abs() + 0.1).to(rng.choice(DTYPES))[::2]
    options |= {
        "weight": rng.choice([None, weight]),
        "reduction": rng.choice(["none", "sum", "mean"]),
        "label_smoothing": rng.choice([0.0, 0.1, 1.0]),
        "z_loss": rng.choice([0.0, 1e-2]),
    }
    check_loss(logits, target, backend, rng.random() < 0.3, **options)


@each_family
def test_pytorchs_own_samples(backend):
    """Those with class indices. Their classes are the second axis."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import sample_inputs_cross_entropy

    samples = sample_inputs_cross_entropy(None, DEVICE, torch.float32, requires_grad=False)
    fitting = [x for x in samples if not x.args[0].is_floating_point()]
    assert len(fitting) >= 10
    for sample in fitting:
        for smoothing in (0.0, 0.2):
            options = sample.kwargs | {"label_smoothing": smoothing}
            check_loss(sample.input.movedim(1, -1), sample.args[0], backend, **options)


@each_family
@pytest.mark.parametrize("used", range(3))
def test_each_result_alone_has_its_gradient(used, backend):
    logits, tokens = normal(4, 300), targets((4,), 300)
    ours = partial(token_logprobs, tokens=tokens, backend=backend)
    check(lambda x: ours(x)[used], lambda x: plain_token_logprobs(x, tokens)[used], logits, slack=2)


@each_family
def test_one_row_and_one_class(backend):
    check_loss(normal(7), torch.tensor(3, device=DEVICE), backend, reduction="none")
    loss, gradient = step(
        partial(cross_entropy, target=targets((3,), 1), backend=backend), normal(3, 1)
    )
    assert loss == 0
    assert gradient.abs().max() < 1e-7


@each_family
@pytest.mark.parametrize("function", [cross_entropy, token_logprobs])
@pytest.mark.parametrize("start", [0, 3])
def test_the_gradient_may_take_the_logits_place(function, start, backend):
    leaf, target = normal(5, 9100, dtype=torch.bfloat16).requires_grad_(), targets((5,), 9001)

    def gradient(inplace):
        whole = leaf.clone()
        logits = whole[:, start : start + 9001]
        results = function(logits, target, inplace_backward=inplace, backend=backend)
        assert whole.equal(leaf)
        (found,) = torch.autograd.grad(
            results if function is cross_entropy else sum(results).sum(), logits
        )
        assert (found.data_ptr() == logits.data_ptr()) == inplace == (logits._version > 0)
        assert whole[:, start + 9001 :].equal(leaf[:, start + 9001 :])
        assert whole[:, :start].equal(leaf[:, :start])
        return found

    assert gradient(True).equal(gradient(False))


def test_logits_that_share_memory_or_are_needed_again_are_not_overwritten():
    row, target = normal(1, 9).requires_grad_(), targets((4,), 9)
    before = row.detach().clone()
    for logits, create_graph in ((row.expand(4, 9), False), (row.repeat(4, 1), True)):
        loss = cross_entropy(logits, target, inplace_backward=True)
        (found,) = torch.autograd.grad(loss, row, create_graph=create_graph)
        assert logits.equal(before.expand(4, 9))
        expected = torch.autograd.grad(plain_cross_entropy(row.expand(4, 9), target), row)
        assert_close(found, expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("inplace", [False, True])
def test_it_holds_the_gradient_and_a_few_floats_for_each_row(inplace):
    logits, target = (
        normal(256, 50_257, dtype=torch.bfloat16).requires_grad_(),
        targets((256,), 50_257),
    )
    _, peak = peak_of(lambda: cross_entropy(logits, target, inplace_backward=inplace).backward())
    assert peak <= (not inplace) * logits.nbytes + 256 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": torch.zeros(4, 9)}, "target must be int64 or int32"),
        ({"logits": torch.zeros(4, 9, 2)}, "Classes, experts and features are the last axis"),
        ({"logits": torch.zeros(4, 0)}, "logits has no classes"),
        ({"weight": torch.ones(8)}, "one for each of 9 classes"),
        ({"weight": torch.ones(10)}, "one for each of 9 classes"),
        ({"weight": torch.ones(9, requires_grad=True)}, "class weights get none"),
        ({"ignore_index": 2**63}, "does not fit in int64"),
        ({"softcap": 0}, "softcap=0 is out of range"),
    ],
)
def test_errors(changes, message):
    arguments = {"logits": torch.zeros(4, 9), "target": torch.zeros(4, dtype=torch.int64)}
    with pytest.raises((TypeError, ValueError), match=message):
        cross_entropy(**arguments | changes)
