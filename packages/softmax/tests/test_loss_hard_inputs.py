"""Inputs on which fused losses often fail. Padding with -inf takes each to every kind of split."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from harness import DEVICE, each_family, normal
from loss_checks import check, plain_cross_entropy, plain_token_logprobs, step, targets
from rafters.bench.accuracy import relative_error
from rafters.softmax import cross_entropy, token_logprobs

pytestmark = pytest.mark.usefixtures("poisoned")
each_width = pytest.mark.parametrize("width", [3, 1001, 40_000])


def row(values, width, dtype=torch.float32):
    """They come last."""
    padded = [-math.inf] * (width - len(values)) + values
    return torch.tensor([padded], dtype=dtype, device=DEVICE, requires_grad=True)


def index(*values):
    return torch.tensor(values, device=DEVICE)


def assert_ends_with(gradient, values, rtol=1e-4):
    assert gradient[0, -len(values) :].tolist() == pytest.approx(values, rel=rtol)
    assert not gradient[0, : -len(values)].any()


@each_family
@each_width
def test_a_row_that_starts_with_minus_infinity(width, backend):
    logits = row([0, 0], width)
    loss = cross_entropy(logits, index(width - 1), backend=backend)
    assert loss.item() == pytest.approx(math.log(2))
    assert_ends_with(torch.autograd.grad(loss, logits)[0], [0.5, -0.5])


@each_family
@each_width
def test_a_confident_row_keeps_its_targets_gradient(width, backend):
    logits = row([8, 0], width, torch.bfloat16)
    cross_entropy(logits, index(width - 2), backend=backend).backward()
    assert_ends_with(logits.grad, [-3.354e-4, 3.354e-4], rtol=5e-3)


@each_family
def test_logits_that_another_operator_saved(backend):
    u = row([0, math.log(3)], 2)
    loss = cross_entropy(u.softmax(-1), index(0), backend=backend)
    assert loss.item() == pytest.approx(0.97408, rel=1e-5)
    assert_ends_with(torch.autograd.grad(loss, u)[0], [-0.23342, 0.23342])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(u.softmax(-1), index(0), inplace_backward=True, backend=backend).backward()


@each_family
@each_width
def test_the_only_target_is_ignored(width, backend):
    logits = row([math.nan, math.inf], width)
    loss = partial(cross_entropy, logits, index(-100), z_loss=0.1, softcap=9.0, backend=backend)
    total, mean = loss(reduction="sum"), loss()
    rest = token_logprobs(logits, index(-100), backend=backend)
    assert [x.item() for x in (total, *rest)] == [0] * 4
    assert mean.isnan()
    assert not any(torch.autograd.grad(x, logits)[0].any() for x in (total, mean, sum(rest)))


@each_family
@each_width
def test_the_entropy_of_a_masked_row(width, backend):
    logits = row([0, math.log(3), -math.inf], width)
    entropy = token_logprobs(logits, index(width - 2), backend=backend).entropy
    assert entropy.item() == pytest.approx(0.56234, rel=1e-4)
    assert_ends_with(torch.autograd.grad(entropy * 4, logits)[0] / 4, [0.20599, -0.20599, 0])


@each_family
@each_width
def test_a_target_that_is_no_class_makes_its_row_nan(width, backend):
    logits, weight = normal(5, width).requires_grad_(), normal(width).abs()
    target = index(1, width, -1, 2**40 + 1, -(2**63))
    loss = cross_entropy(logits, target, weight=weight, reduction="none", backend=backend)
    for result in (loss, *token_logprobs(logits, target, backend=backend)):
        (gradient,) = torch.autograd.grad(result.sum(), logits, retain_graph=True)
        assert all(x[0].isfinite().all() and x[1:].isnan().all() for x in (result, gradient))


@each_family
@each_width
@pytest.mark.parametrize("offset", [1e4, -3e6])
def test_an_offset_costs_no_accuracy(width, offset, backend):
    logits, target = normal(3, width) + offset, targets((3,), width)
    for ours, plain, options in (
        (cross_entropy, plain_cross_entropy, {"target": target, "label_smoothing": 0.3}),
        (token_logprobs, plain_token_logprobs, {"tokens": target}),
    ):
        found = step(partial(ours, **options, backend=backend), logits)
        exact = step(partial(plain, **options), logits.double())
        assert max(map(relative_error, found, exact)) < 3e-6


@each_family
@each_width
def test_the_extremes_of_the_dtype(width, backend):
    """Masks are often the lowest finite number."""
    most = torch.finfo(torch.float32).max
    logits = row([-most, most, most], width)
    logprob, entropy, lse = token_logprobs(logits, index(width - 1), temperature=2, backend=backend)
    assert_close(
        torch.cat([logprob, entropy, lse]).cpu(), torch.tensor([-0.693147, 0.693147, most / 2])
    )
    assert_ends_with(torch.autograd.grad(logprob + 9 * entropy, logits)[0], [0, -0.25, 0.25])


@each_family
@each_width
def test_infinities_are_where_pytorch_has_them(width, backend):
    rows = [0, -math.inf], [0, math.inf], [-math.inf] * 2, [-math.inf, 0], [math.nan, 0]
    logits = torch.cat([row(x, width) for x in rows])
    for smoothing in (0.0, 0.1):
        options = {
            "target": index(*[width - 1] * 5),
            "reduction": "none",
            "label_smoothing": smoothing,
        }
        ours = partial(cross_entropy, **options, backend=backend)
        check(ours, partial(plain_cross_entropy, **options), logits)
