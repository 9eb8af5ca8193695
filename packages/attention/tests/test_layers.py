"""What is built on the fused call: the modules, merging, and other libraries' calls."""

import math

import pytest
import torch
from torch.testing import assert_close

from attention_checks import oracle
from harness import DEVICE, each_family, normal
from rafters import attention
from rafters.attention import compat, merge_attentions, na1d


@pytest.mark.parametrize("grid", [(11,), (7, 9), (4, 6, 7)], ids=str)
def test_a_module_loads_nattens_parameters_and_trains(grid):
    rank, options = len(grid), {"dilation": (1,) * (len(grid) - 1) + (2,), "is_causal": True}
    kind = getattr(attention, f"NeighborhoodAttention{rank}D")
    layer = kind(24, 3, 3, **options, qk_scale=0.2, rel_pos_bias=True).to(DEVICE)
    shapes = {
        "rpb": (3, *[5] * rank),
        "qkv.weight": (72, 24),
        "qkv.bias": (72,),
        "proj.weight": (24, 24),
        "proj.bias": (24,),
    }
    saved = {name: (normal(*shape) / 4).requires_grad_() for name, shape in shapes.items()}
    layer.load_state_dict(saved)
    x, mask = normal(2, *grid, 24), normal(2, *grid) < 1

    qkv = (x @ saved["qkv.weight"].T + saved["qkv.bias"]).view(2, *grid, 3, 3, 8)
    heads = oracle(*qkv.unbind(-3), 3, **options, scale=0.2, rpb=saved["rpb"], key_mask=mask)[0]
    expected = heads.flatten(-2) @ saved["proj.weight"].T + saved["proj.bias"]
    assert_close(out := layer(x, mask), expected)
    (out.square().mean() + expected.square().mean()).backward()
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, saved[name].grad)


def test_a_modules_defaults():
    layer = attention.NeighborhoodAttention2D(8, 2, (3, 2), qkv_bias=False, proj_drop=1.0)
    assert list(layer.state_dict()) == ["qkv.weight", "proj.weight", "proj.bias"]
    assert layer.scale == 0.5
    assert "kernel_size=(3, 2)" in repr(layer)
    x = torch.randn(1, 4, 4, 8)
    assert not layer(x).any()
    assert layer.eval()(x).all()


@each_family
@pytest.mark.parametrize("grid", [(20,), (7, 8)], ids=str)
def test_compat_takes_heads_first_and_applies_no_scale(backend, grid):
    leaves = [normal(1, 2, *grid, 32).mul_(0.7).requires_grad_() for _ in range(3)]
    out = getattr(compat, f"natten{len(grid)}d")(*leaves, backend=backend)
    expected = oracle(*(x.double().movedim(1, -2) for x in leaves), 7, scale=1.0)[0].movedim(-2, 1)
    assert out.is_contiguous()
    assert_close(out, expected.float())
    grads = torch.autograd.grad(out, leaves, out.detach())
    assert all(grad.is_contiguous() for grad in grads)
    assert_close(
        grads, torch.autograd.grad(expected, leaves, out.detach().double()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_merging_two_keys_keeps_the_gradient_of_the_lse(backend):
    q, *values = (
        torch.full((1, 1, 1, 1), x, device=DEVICE, requires_grad=True) for x in (0.0, 0.0, 1.0)
    )
    branches = [
        na1d(q, v.detach(), v, 1, scale=1.0, return_lse=True, backend=backend) for v in values
    ]
    out, lse = merge_attentions(*zip(*branches, strict=True))
    out.sum().backward()
    found = [x.item() for x in (out, lse, q.grad, values[0].grad, values[1].grad)]
    assert found == pytest.approx([0.5, math.log(2), 0.25, 0.5, 0.5])


def test_merging_the_halves_of_a_mask_gives_the_whole():
    leaves = [normal(2, 12, 2, 4).double().requires_grad_() for _ in range(3)]
    shown, half = normal(2, 12) < 0, normal(2, 12) < 0
    shown[0, :4] = False

    def with_gradients(results):
        out, lse = results
        return out, lse, torch.autograd.grad(out.square().sum() + lse.exp().sum(), leaves)

    branches = [na1d(*leaves, 3, key_mask=shown & m, return_lse=True) for m in (half, ~half)]
    merged = with_gradients(merge_attentions(*zip(*branches, strict=True)))
    assert_close(merged, with_gradients(na1d(*leaves, 3, key_mask=shown, return_lse=True)))


def test_an_empty_branchs_output_is_ignored():
    out, lse = normal(3, 4).half().requires_grad_(), normal(3).requires_grad_()
    merged = merge_attentions([out, torch.full_like(out, math.nan)], [lse, lse.detach() - math.inf])
    assert_close(merged, (out, lse))
    (merged[0].sum() + merged[1].sum()).backward()
    assert_close((out.grad, lse.grad), (torch.ones_like(out), torch.ones_like(lse)))
