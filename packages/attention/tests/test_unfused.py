"""The unfused operators agree with their definition, and their chain with the fused call."""

import math

import pytest
import torch

from attention_checks import FUNCTIONS, ON_GPU, oracle
from harness import DTYPES, assert_accurate, assert_same_bits, each, few_or_all, normal
from rafters.attention import compat
from unfused_checks import check, on, random_step, results

each_backend = each(["triton", "torch"])


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("seed", range(few_or_all(12 if ON_GPU else 6, 54 if ON_GPU else 12)))
def test_any_mix_of_options(seed):
    check("triton", *random_step(seed))


@each_backend
def test_slots_run_from_the_first_key_and_spare_ones_come_last(backend):
    keys = torch.arange(5.0, device=normal(1).device).view(1, 1, 5, 1)
    ones, more = torch.ones_like(keys), keys[:, :, :1] + 9
    plain = compat.na1d_qk(ones, keys, 3, additional_keys=more, backend=backend)
    assert plain[0, 0, [0, 1, 2, 4]].tolist() == [[0, 1, 2, 9]] * 2 + [[1, 2, 3, 9], [2, 3, 4, 9]]
    causal = compat.na1d_qk(ones, keys, 2, 2, is_causal=True, backend=backend)
    assert causal[0, 0].tolist() == [[0, -math.inf], [1, -math.inf], [0, 2], [1, 3], [2, 4]]


@each_backend
def test_spare_slots_are_not_read(backend):
    attn, v = normal(1, 2, 5, 6, 9), normal(1, 2, 5, 6, 8)
    spare = compat.na2d_qk(v, v, 3, is_causal=True).isinf()
    outs = [
        compat.na2d_av(attn.masked_fill(spare, fill), v, 3, is_causal=True, backend=backend)
        for fill in (0, math.nan)
    ]
    assert_same_bits(*outs)
    assert outs[0].isfinite().all()


@pytest.mark.sweep(by=(), most=3 if ON_GPU else 1)
@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else DTYPES[1:2], ids=str)
@pytest.mark.parametrize(
    ("grid", "window"),
    [
        ((37,), {"kernel_size": 7, "dilation": 2, "is_causal": True}),
        ((8, 11), {"kernel_size": (3, 5), "dilation": (2, 1)}),
        ((3, 4, 5), {"kernel_size": (2, 3, 3), "is_causal": (True, False, False)}),
    ],
    ids=["1d", "2d", "3d"],
)
def test_the_chain_equals_the_fused_call(grid, window, dtype):
    qk, av = (getattr(compat, f"na{len(grid)}d_{step}") for step in ("qk", "av"))
    size = torch.tensor(window["kernel_size"]).view(-1)
    tensors = {name: normal(1, *grid, 2, 16, dtype=dtype) / 2 for name in ("query", "key", "value")}
    tensors |= {f"additional_{n}": normal(1, 3, 2, 16, dtype=dtype) / 2 for n in ("keys", "values")}
    tensors["rpb"] = normal(2, *(2 * size - 1).tolist(), dtype=dtype)

    def chain(rpb, backend, **tokens):
        q, k, v, more_k, more_v = (x.movedim(-2, 1) for x in tokens.values())
        weights = qk(q, k, additional_keys=more_k, rpb=rpb, **window, backend=backend).softmax(-1)
        return av(weights, v, additional_values=more_v, **window, backend=backend).movedim(1, -2)

    grad, whole = normal(1, *grid, 2, 16, dtype=dtype), {**tensors, **window, "scale": 1.0}
    exact = results(lambda **a: oracle(**a)[0], whole, grad, torch.float64)
    fused = results(FUNCTIONS[len(grid)], whole, grad)
    ours, plain = (results(chain, {**tensors, "backend": b}, grad) for b in ("triton", "torch"))
    for i, result in enumerate(ours):
        assert_accurate(result, exact[i], plain[i], gradient=i > 0)
        assert (result - fused[i]).abs().max() < 12 * torch.finfo(dtype).eps * exact[i].abs().max()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_oldest_names(rank):
    q, k, v = normal(3, 1, 2, *[6] * rank, 4)
    rpb = normal(2, *[5] * rank)
    old_qk, old_qkrpb, old_av, qk, av = (
        getattr(compat, name.format(rank))
        for name in ("natten{}dqk", "natten{}dqkrpb", "natten{}dav", "na{}d_qk", "na{}d_av")
    )
    attn = qk(q, k, 3, 2, rpb=rpb)
    assert torch.equal(old_qk(q, k, 3, None), qk(q, k, 3))
    assert torch.equal(old_qkrpb(q, k, rpb, 3, 2), attn)
    assert torch.equal(old_av(attn, v, 3, 2), av(attn, v, 3, 2))


def test_second_derivatives():
    def chain(q, k, v, rpb, more):
        weights = compat.na1d_qk(q, k, 3, 1, more, True, rpb).softmax(-1)
        return compat.na1d_av(weights, v, 3, 1, more, True)

    shapes = [*[(1, 1, 4, 2)] * 3, (1, 5), (1, 1, 2, 2)]
    assert torch.autograd.gradgradcheck(
        chain, [normal(*s).double().requires_grad_() for s in shapes]
    )


@pytest.mark.exhaustive
@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("step", ["qk", "av"])
def test_gradients_in_one_head_of_more_than_2_to_the_31_elements(step):
    length, names = 2**25 + 99, ("query", "key") if step == "qk" else ("attn", "value")
    *tensors, grad = (torch.randn(1, 1, length, 64, device="cuda", dtype=torch.half) for _ in "abc")
    found = on("triton", step, {**dict(zip(names, tensors, strict=True)), "kernel_size": 64}, grad)
    tail = {name: x[:, :, -300:] for name, x in zip(names, tensors, strict=True)}
    expected = on("torch", step, {**tail, "kernel_size": 64}, grad[:, :, -300:])
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[:, :, -150:], theirs[:, :, -150:], atol=0.02, rtol=0.01)


X = torch.zeros(1, 2, 6, 7, 8)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: compat.na1d_qk(X, X, 3), ValueError, "query .* na1d_qk takes 4 axes"),
        (lambda: compat.na2d_qk(X, X[:, :1], 3), ValueError, "key has 1 on axis 1"),
        (lambda: compat.na2d_qk(X, X.half(), 3), TypeError, "key is torch.float16"),
        (lambda: compat.na2d_qk(X, X, 5, 2), ValueError, "does not fit on axis 0"),
        (lambda: compat.na2d_qk(X, X, 3, rpb=X[0]), ValueError, "rpb has shape"),
        (lambda: compat.na2d_qk(X, X, 3, 1, X), ValueError, "additional_keys has shape"),
        (lambda: compat.na2d_av(X, X, 3), ValueError, "attn has 8 on axis 4"),
        (lambda: compat.na2d_av(X, X, 2, backend="cuda"), ValueError, "no kernel for this"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
