"""Inputs that other libraries are known to get wrong, and their like."""

import math

import pytest
import torch
from torch.testing import assert_close

from attention_checks import LAYOUTS, check_huge_logits, each_kernel, laid_out, oracle, plain_call
from harness import DEVICE, DTYPES, each, each_family, normal, on_backend
from rafters.attention import na1d, na2d, na3d

pytestmark = pytest.mark.usefixtures("poisoned")
NAN = math.nan


def tensor(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def five(dim=1, value_dim=1, fill=0.0):
    """Five tokens with equal logits, whose values count from 0."""
    q = torch.full((1, 5, 1, dim), fill, device=DEVICE, requires_grad=True)
    v = tensor(0, 1, 2, 3, 4).view(1, 5, 1, 1).repeat(1, 1, 1, value_dim)
    return q, q, v.requires_grad_()


@pytest.mark.parametrize(
    ("backend", "dim", "value_dim", "fill"),
    [
        on_backend("cuda", 32, 32, 4.0),
        *(
            (backend, *case)
            for backend in ("torch", "triton")
            for case in ((1, 1, 0.0), (3, 5, 0.0), (32, 32, 4.0))
        ),
    ],
)
def test_the_window_shifts_at_the_borders(backend, dim, value_dim, fill):
    q, k, v = five(dim, value_dim, fill)
    for _ in range(4):  # leaves NaN in the free memory of a GPU
        torch.full_like(v, NAN)
    out = na1d(q, k, v, 3, scale=1.0, backend=backend)
    out.sum().backward()
    assert_close(out[0, :, 0].T, tensor(1, 1, 2, 3, 3).expand(value_dim, 5))
    expected = tensor(2, 3, 5, 3, 2).expand(value_dim, 5) / 3
    assert_close(v.grad[0, :, 0].T, expected, atol=0, rtol=2**-23 * (4 + dim * fill**2))
    assert q.grad.isfinite().all()


@each_family
def test_gradient_of_the_bias(backend):
    rpb = torch.zeros(1, 5, device=DEVICE, requires_grad=True)
    na1d(*five(32, 32), 3, rpb=rpb, backend=backend)[..., 0].sum().backward()
    assert_close(rpb.grad[0], tensor(-1, -3, 0, 3, 1) / 3)


@each_family
def test_a_hidden_key(backend):
    mask = tensor(1, 1, 1, 1, 0)[None].bool()
    out = na1d(*five(2, 2), 3, key_mask=mask, backend=backend)
    assert_close(out[..., 0].flatten(), tensor(1, 1, 2, 2.5, 2.5))


@each_family
def test_a_window_of_one_on_an_axis(backend):
    v = tensor(*range(6)).view(1, 2, 3, 1, 1).repeat(1, 1, 1, 1, 32)
    out = na2d(0 * v, 0 * v, v, (1, 3), backend=backend)
    assert_close(out[..., 0].flatten(), tensor(1, 1, 1, 4, 4, 4))


@pytest.mark.parametrize("filler", [NAN, math.inf])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [on_backend(name, torch.float32) for name in ("cuda.strip", "triton", "torch")]
    + [on_backend(name, torch.float16) for name in ("cuda.strip", "cuda.wgmma", "triton", "torch")],
    ids=str,
)
def test_hidden_keys_have_no_effect_at_all(backend, dtype, filler):
    call = plain_call((2, 20, 1, 32), 3, dtype)
    mask = call.arguments["key_mask"] = torch.rand(2, 20, device=DEVICE) < 0.7
    mask[0, 4:12] = False
    call.grads.append(normal(2, 20, 1))
    clean = call.on(backend)
    for name in ("key", "value"):
        call.arguments[name][~mask] = filler
    call.grads[1][0, 5:11] = NAN  # what log(0) upstream would send back
    for name, x in call.on(backend).items():
        assert torch.equal(x, clean[name])
    assert not clean["out"][0, 5:11].any()
    assert (clean["lse"][0, 5:11] == -math.inf).all()
    assert not clean["key"][~mask].any()
    assert not clean["value"][~mask].any()


@each_family
def test_a_bias_of_minus_infinity_masks(backend):
    call = plain_call((1, 20, 2, 32), 3, rpb=normal(2, 5))
    call.arguments["rpb"][0, 1:4] = -math.inf  # only the two end queries keep a key
    call.arguments["rpb"][1, 2] = -math.inf
    assert_close(
        call.on(backend), call.results(oracle, torch.float64), check_dtype=False, atol=1e-5, rtol=0
    )


@each_family
def test_the_lowest_finite_bias_masks_nothing_on_its_own(backend):
    """It swallows the dot products, which leaves equal weights."""
    q, v = (normal(1, 9, 10, 1, 32, dtype=torch.bfloat16) for _ in range(2))
    rpb = torch.full((1, 17, 17), torch.finfo(torch.float32).min, device=DEVICE)
    expected = oracle(0 * q.double(), q.double(), v.double(), 9)[0]
    assert_close(na2d(q, q, v, 9, rpb=rpb, backend=backend).double(), expected, atol=4e-3, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("filler", [NAN, math.inf])
@each_family
def test_nan_reaches_its_queries_and_no_other_head(backend, name, filler):
    call = plain_call((2, 20, 2, 32), 3)
    call.grads.clear()
    call.arguments[name][1, 7, 0] = filler
    bad = ~call.on(backend)["out"].isfinite()
    assert bad[1, slice(7, 8) if name == "query" else slice(6, 9), 0].all()
    assert not bad[0].any()
    assert not bad[:, :, 1].any()


@pytest.mark.parametrize("dim", [20, 72])
@each(["cuda.strip", "cuda.wgmma"])
def test_padding_takes_nothing_from_the_next_head(backend, dim):
    call = plain_call((2, 300, 3, dim), 9, torch.bfloat16)
    for x in (*call.grads, *(call.arguments[name] for name in ("query", "key", "value"))):
        x[:, :, 1] = NAN
    assert all(x[:, :, ::2].isfinite().all() for x in call.on(backend).values())


@each_family
def test_nan_stays_in_its_image(backend):
    """A block goes on from one image to the next, with the last one's rows still at hand."""
    call = plain_call((600 if DEVICE == "cuda" else 2, 11, 5, 1, 32), 5, torch.bfloat16)
    call.arguments["value"][::2] = call.arguments["query"][::2] = call.grads[0][::2] = NAN
    assert all(x[1::2].isfinite().all() for x in call.on(backend).values())


@pytest.mark.sweep
@pytest.mark.parametrize("scale", [1.3, 0.7, 0.25])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_family
def test_huge_logits_keep_their_gradients(backend, dtype, scale):
    check_huge_logits(backend, (1, 20, 1, 32), 5, dtype, scale)


@pytest.mark.parametrize("scale", [0.0, -2.0, 1e-30])
@each_family
def test_any_scale(backend, scale):
    plain_call((1, 20, 1, 32), 4, scale=scale).check(backend)


@pytest.mark.parametrize("layout", LAYOUTS)
@each_family
def test_views(backend, layout):
    call = plain_call((2, 20, 2, 32), 3, DTYPES[-1])
    call.arguments |= {n: laid_out(call.arguments[n], layout) for n in ("query", "key", "value")}
    call.check(backend)


@each_family
def test_broadcast_inputs(backend):
    call = plain_call((2, 20, 2, 32), 3)
    call.arguments["query"] = normal(32).expand(2, 20, 2, 32)
    call.grads[0] = normal(1).expand(2, 20, 2, 32)
    call.arguments["key_mask"] = (torch.arange(20, device=DEVICE) < 15).expand(2, 20)
    call.check(backend)


@pytest.mark.parametrize("shape", [(0, 6, 6, 2, 32), (2, 6, 6, 0, 32)])
@each_family
def test_empty_tensors(backend, shape):
    q = normal(*shape).requires_grad_()
    rpb = normal(shape[-2], 5, 5).requires_grad_()
    out, lse = na2d(q, q, q, 3, rpb=rpb, return_lse=True, backend=backend)
    out.sum().backward()
    assert (out.shape, lse.shape, q.grad.shape) == (shape, shape[:-1], shape)
    assert torch.equal(rpb.grad, torch.zeros_like(rpb))


@each_family
def test_no_additional_keys(backend):
    more = {"additional_keys": normal(1, 0, 1, 32), "additional_values": normal(1, 0, 1, 32)}
    plain_call((1, 20, 1, 32), 3, **more).check(backend)


@pytest.mark.gpu
@each_kernel
def test_more_than_65535_images_and_heads(backend):
    for shape in ((70_000, 4, 1, 32), (1, 4, 70_000, 32)):
        plain_call(shape, 3).check(backend)


@pytest.mark.exhaustive
@pytest.mark.gpu
@pytest.mark.large
@each(["cuda", "cuda.wgmma", "triton"])
def test_more_than_2_to_the_31_elements(backend):
    x = torch.randn(1, 573, 184, 320, 1, 64, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 2**31

    def last_frames(x):
        leaves = [x.detach().requires_grad_() for _ in range(3)]
        out = na3d(*leaves, 3, scale=0.01, backend=backend)
        return [y[:, -2:].clone() for y in (out.detach(), *torch.autograd.grad(out, leaves, x))]

    for whole, alone in zip(last_frames(x), last_frames(x[:, -9:].clone()), strict=True):
        assert whole.abs().max() > 0.01
        assert_close(whole, alone, atol=0.02 * alone.abs().max().item(), rtol=0)
