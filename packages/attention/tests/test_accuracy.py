"""Outputs and all gradients against the dense float64 oracle, and against NATTEN.

A new seed may fail by a little: on a few dozen tokens, float32 gradients reach 1.16 times their
bound (the worst of 40 random draws, in Triton's interpreter).
"""

from functools import partial

import pytest
import torch

from attention_checks import ON_GPU, oracle, plain_call, random_call
from harness import DEVICE, DTYPES, each_family, few_or_all, has, normal
from rafters.attention import na2d
from rafters.bench.accuracy import relative_error
from rafters.core.device import Feature

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("seed", range(few_or_all(18, 45)))
def test_random_options_in_torch(seed):
    random_call(seed, roomy=seed % 5 == 0).check("torch")


@pytest.mark.parametrize(
    "seed", few_or_all(range(18) if ON_GPU else [0, 4, 8], range(180 if ON_GPU else 9))
)
def test_random_options_in_triton(seed):
    random_call(seed).check("triton")


@pytest.mark.sweep(by=())
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [16, 32, 64, 96, 128, 256])
@pytest.mark.parametrize(
    ("grid", "window"),
    [
        ((23, 27), 5),
        ((14, 14), 7),
        ((37, 45), 13),
        ((45, 51), 40),
        ((3000,), 1500),
        ((9, 14, 19), 7),
    ],
    ids=str,
)
def test_each_tile_of_plain_layers(grid, window, dim, dtype):
    plain_call((2, *grid, 2, dim), window, dtype).check("triton")


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_shared_gradients_from_several_parts(backend, monkeypatch):
    """Small inputs afford only one partial sum, so more are allowed here."""
    monkeypatch.setattr("rafters.attention.triton.launch._SCRATCH_RATIO", 1)
    call = plain_call((3, 35, 1, 17), 6)
    call.arguments |= {
        "rpb": normal(1, 11),
        "additional_keys": normal(3, 2, 1, 17),
        "additional_values": normal(3, 2, 1, 17),
    }
    call.check(backend)


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 300), (512, 8)])
def test_wide_heads_with_every_option(dim, value_dim):
    """Values are taken in pieces."""
    call = plain_call((1, 19, 1, dim), 5, rpb=normal(1, 9), key_mask=normal(1, 19) < 1)
    call.arguments |= {
        "value": normal(1, 19, 1, value_dim),
        "additional_keys": normal(1, 2, 1, dim),
        "additional_values": normal(1, 2, 1, value_dim),
    }
    call.grads = [normal(1, 19, 1, value_dim), normal(1, 19, 1)]
    call.check("triton")


def test_offsets_of_64_bits(monkeypatch):
    monkeypatch.setattr("rafters.attention.triton.arguments._NARROW_SPAN", 0)
    more = {"additional_keys": normal(1, 3, 1, 19), "additional_values": normal(1, 3, 1, 19)}
    mask = normal(1, 5, 6) < 1
    plain_call((1, 5, 6, 1, 19), 3, rpb=normal(1, 5, 5), key_mask=mask, **more).check("triton")


@pytest.mark.sweep(most=1)
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dim"),
    [("triton", 64), ("triton", 128), ("triton", 256), ("cuda", 64), ("cuda", 128)],
)
def test_float32_logits_are_not_shrunk(backend, dim):
    """Tensor cores truncate their sums. With one key, the lse is the logit."""
    call = plain_call((4, 1000, 1, dim), 1)
    call.check(backend)
    exact, ours = call.results(oracle, torch.float64)["lse"], call.on(backend)["lse"]
    assert abs(ours.double().abs().sum() / exact.abs().sum() - 1) < 4 * 2**-23


@pytest.mark.sweep(most=1)
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("backend", "dim"), [("triton", 256), ("cuda", 32), ("cuda", 128)])
def test_a_single_key_takes_all_the_weight(backend, dim, dtype):
    """So the logits have no gradient: grad . v and delta must cancel exactly."""
    call = plain_call((1, 40, 1, dim), 1, dtype)
    results = call.on(backend)
    assert not results["query"].any()
    assert not results["key"].any()
    call.grads.append(normal(1, 40, 1))
    call.check(backend)


@each_family
def test_float32_ignores_the_tf32_switch(backend):
    call = plain_call((1, 40, 1, 64), 9, scale=1.0)
    torch.set_float32_matmul_precision("medium")
    try:
        errors = call.errors(backend)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert max(error for error, _ in errors.values()) < 2e-5


@pytest.mark.sweep(most=1)
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_family
def test_the_backward_repeats_bit_for_bit(backend, dtype):
    call = plain_call((8, 40, 40, 4, 32), 7, dtype)
    call.arguments |= {
        "key": normal(8, 40, 40, 2, 32, dtype=dtype),
        "value": normal(8, 40, 40, 2, 32, dtype=dtype),
        "rpb": normal(4, 13, 13),
    }
    for name in ("additional_keys", "additional_values"):
        call.arguments[name] = normal(8, 9, 2, 32, dtype=dtype)
    call.check(backend)
    torch.use_deterministic_algorithms(False)
    first, *others = (call.on(backend) for _ in range(5))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


@pytest.mark.sweep(by=(), most=3)
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grid", "options", "dtype"),
    [
        *(
            ((30, 37), options, dtype)
            for dtype in (torch.float32, torch.bfloat16)
            for options in (
                {"kernel_size": 7},
                {"kernel_size": (4, 9), "dilation": (3, 2)},
                {"kernel_size": (8, 5), "stride": (4, 2), "dilation": (1, 3)},
            )
        ),
        ((500,), {"kernel_size": 64, "stride": 3, "dilation": 2}, torch.bfloat16),
        (
            (9, 14, 19),
            {"kernel_size": (3, 6, 7), "stride": (1, 2, 3), "dilation": (2, 1, 1)},
            torch.bfloat16,
        ),
    ],
    ids=str,
)
def test_natten_agrees(grid, options, dtype):
    pytest.importorskip("natten.libnatten")
    function = getattr(pytest.importorskip("natten"), f"na{len(grid)}d")
    call = plain_call((2, *grid, 2, 64), dtype=dtype, **options)
    torch.use_deterministic_algorithms(False)  # `poisoned` set it, and hopper-fna refuses it
    if len(grid) != 2 and torch.cuda.get_device_capability() == (9, 0):
        # A build of NATTEN that is cut down to save hours has only this backend.
        function = partial(function, backend="hopper-fna")
    theirs = call.results(lambda **a: function(**a, return_lse=True))
    bound = 2e-5 if dtype == torch.float32 else 2e-2
    has_wgmma = dtype == torch.bfloat16 and has(Feature.WGMMA)
    for backend in ("triton", "auto", *["cuda.wgmma"] * has_wgmma):
        errors = {n: relative_error(x, theirs[n].double()) for n, x in call.on(backend).items()}
        assert all(error <= bound for error in errors.values()), (backend, errors)


def test_float64_passes_gradcheck():
    shapes = [
        (1, 3, 4, 2, 2),
        (1, 3, 4, 1, 2),
        (1, 3, 4, 1, 3),
        (2, 3, 5),
        (1, 2, 1, 2),
        (1, 2, 1, 3),
    ]
    leaves = [normal(*shape).double().requires_grad_() for shape in shapes]
    mask = torch.rand(1, 3, 4, device=DEVICE) < 0.7

    def function(q, k, v, rpb, keys, values):
        more = {"additional_keys": keys, "additional_values": values}
        return na2d(q, k, v, (2, 3), rpb=rpb, key_mask=mask, **more, return_lse=True)

    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
