"""A large mean, whose forward writes the gradient."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from harness import A100, DEVICE, H100, each_family, normal, peak_of
from loss_checks import check, plain_cross_entropy, targets
from rafters.bench.kernels import calls_of
from rafters.softmax import cross_entropy
from rafters.softmax.loss import one_pass

pytestmark = pytest.mark.usefixtures("poisoned")
BF16 = torch.bfloat16


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(one_pass, "is_faster", lambda *_: True)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "gpu", "expected"),
    [
        ((4096, 50_257), BF16, {}, H100, True),
        ((4096, 32_000), BF16, {}, A100, True),
        ((4096, 50_257), BF16, {}, A100, False),  # without clusters, a block cannot hold it
        ((64, 2**20), BF16, {}, H100, False),
        ((64, 50_257), BF16, {}, H100, False),
        ((4096, 50_257), torch.float16, {}, H100, False),
        ((4096, 50_257), BF16, {"reduction": "sum"}, H100, False),
        ((4096, 50_257), BF16, {"softcap": 30.0}, H100, False),
        ((4096, 50_257), BF16, {"inplace_backward": True}, H100, False),
        ((4096, 50_257), BF16, {"backend": "triton"}, H100, False),
    ],
)
def test_which_calls_take_it(shape, dtype, options, gpu, expected):
    logits = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
    target = torch.empty(shape[0], dtype=torch.int64, device="meta")
    first, _ = calls_of(lambda: cross_entropy(logits, target, **options).backward(), gpu)
    assert (first.operator == "cross_entropy_fused_out") == expected
    assert not expected or first.launches()[0].settings["HOLDS_ROW"]


@pytest.mark.sweep
@each_family
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("classes", [21, 1001, 9000, 50_257, *[256_000] * (DEVICE == "cuda")])
def test_it_is_accurate(classes, dtype, backend, forced):
    logits, target = 3 * normal(2, 4, classes, dtype=dtype)[:, :3], targets((2, 3), classes)
    for weight, view in ((None, lambda x: x), (normal(classes).abs(), lambda x: x.transpose(0, 1))):
        options = {"target": view(target), "weight": weight}
        ours = partial(cross_entropy, **options, backend=backend)
        check(ours, partial(plain_cross_entropy, **options), view(logits), slack=2)


@each_family
def test_ignored_rows_and_several_backwards(backend, forced):
    logits, target = normal(4, 9001).requires_grad_(), targets((4,), 9001)
    target[1] = -100
    (expected,) = torch.autograd.grad(plain_cross_entropy(logits, target), logits)
    logits.data[1] = torch.nan
    loss = cross_entropy(logits, target, backend=backend)
    for factor, is_retained in ((1.0, True), (3.0, True), (-0.3, False)):
        (found,) = torch.autograd.grad(loss * factor, logits, retain_graph=is_retained)
        assert_close(found, expected * factor)
        found.zero_()
    loss = cross_entropy(logits, target.fill_(-100), backend=backend)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, logits)[0].any()


def test_its_second_derivative_needs_no_logits(forced):
    logits, target = normal(5, 4).double().requires_grad_(), targets((5,), 4)
    target[1] = -100
    loss = partial(cross_entropy, target=target, weight=normal(4).double().abs())
    assert torch.autograd.gradcheck(loss, logits)
    assert torch.autograd.gradgradcheck(lambda x: loss(x) ** 2, logits)


@pytest.mark.gpu
def test_it_keeps_the_gradient_in_place_of_the_logits():
    """These rows fit in one block, so that a GPU without clusters holds them too."""
    leaf, target = normal(800, 32_001, dtype=BF16).requires_grad_(), targets((800,), 32_001)
    before = torch.cuda.memory_allocated()
    loss = cross_entropy(leaf.clone(), target)
    assert torch.cuda.memory_allocated() - before < 1.1 * leaf.nbytes
    assert peak_of((loss / 3).backward)[1] < 2**20
