"""Autograd, autocast, compilation, export, streams and graphs."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attention_checks import oracle
from harness import COMPILER, DEVICE, EXHAUSTIVE, normal, on_backend, rarely
from rafters.attention import (
    NeighborhoodAttention1D,
    NeighborhoodAttention2D,
    merge_attentions,
    na1d,
    registration,
)
from rafters.core import decompositions


@pytest.fixture(params=["torch", "triton", on_backend("cuda")])
def backend(request):
    return request.param


# Tracing does not depend on the kernel, so it need not wait for Triton's interpreter.
each_traced = pytest.mark.parametrize(
    "backend",
    ["torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "cuda"))],
)


def leaves(length=12, batch=1, dim=32):
    return [normal(batch, length, 2, dim).requires_grad_() for _ in range(3)]


def test_second_derivative(backend):
    tensors = [*leaves(), normal(2, 5).requires_grad_()]

    def second(out):
        first = torch.autograd.grad(out.square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), tensors)

    ours = second(na1d(*tensors[:3], 3, rpb=tensors[3], backend=backend))
    assert_close(ours, second(oracle(*tensors[:3], 3, rpb=tensors[3])[0]), atol=1e-3, rtol=1e-4)


def test_only_the_lse_is_used(backend):
    q, k, v = leaves()
    ours = torch.autograd.grad(na1d(q, k, v, 3, return_lse=True, backend=backend)[1].sum(), (q, k))
    assert_close(ours, torch.autograd.grad(oracle(q, k, v, 3)[1].sum(), (q, k)))


@pytest.mark.parametrize("trained", ["value", "rpb"])
def test_only_one_input_is_trained(backend, trained):
    q, k, v = (x.detach() for x in leaves(dim=32 if backend == "cuda" else 16))
    arguments = {"query": q, "key": k, "value": v, "kernel_size": 3, "rpb": normal(2, 5)}
    leaf = arguments[trained].requires_grad_()
    ours, expected = na1d(**arguments, backend=backend), oracle(**arguments)[0]
    assert_close(*(torch.autograd.grad(out.square().sum(), leaf) for out in (ours, expected)))


def test_writing_to_the_output_is_noticed(backend):
    out = na1d(*leaves(), 3, backend=backend).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_reentrant_checkpointing(backend):
    tensors = leaves()
    expected = torch.autograd.grad(na1d(*tensors, 3, backend=backend).square().sum(), tensors)
    out = checkpoint(lambda *x: na1d(*x, 3, backend=backend), *tensors, use_reentrant=True)
    out.square().sum().backward()
    assert_close([x.grad for x in tensors], list(expected), atol=0, rtol=0)


def test_autocast_casts_all_but_the_bias(backend):
    (q, k, v), rpb = leaves(), normal(2, 5).requires_grad_()
    with torch.autocast(DEVICE, torch.float16):
        out, lse = na1d(q, k, v.half(), 3, rpb=rpb, return_lse=True, backend=backend)
        assert na1d(q.double(), k.double(), v.double(), 3).dtype == torch.float64
        out.sum().backward()
    assert torch.equal(out, na1d(q.half(), k.half(), v.half(), 3, rpb=rpb, backend=backend))
    assert {lse.dtype, q.grad.dtype, rpb.grad.dtype} == {torch.float32}


def test_one_tensor_three_times_finds_its_plan_again():
    x, plans = normal(1, 13, 1, 4), registration.FORWARD[1]._direct_plans
    na1d(x, x, x, [3])
    count = len(plans)
    na1d(x, x, x, [3])
    assert len(plans) == count
    mask = normal(1, 13) > 0
    assert_close(na1d(x, x, x, [3], key_mask=mask), oracle(x, x, x, 3, key_mask=mask)[0])


@pytest.mark.sweep(by=(), most=1)
@pytest.mark.parametrize("extras", [rarely(False), True])
@each_traced
def test_opcheck(backend, extras):
    more = [normal(*shape).requires_grad_() for shape in ((2, 5), (1, 2, 2, 32), (1, 2, 2, 32))]
    rest = (more[0], normal(1, 12) < 1, *more[1:]) if extras else (None,) * 4
    rest = (rest[0], None, None, None) if backend == "cuda" else rest
    tensors, window = (*leaves(), *rest), ([3], [1], [1], [False], None)
    reports = [
        torch.library.opcheck(torch.ops.rafters.na1d.default, (*tensors, *window, extras, backend))
    ]
    if EXHAUSTIVE:  # it traces the whole second derivative
        out, lse = (x.detach() for x in torch.ops.rafters.na1d(*tensors, *window, False, backend))
        arguments = (*tensors, out, lse, out + 1, lse + 1, *window, [extras] * 3, extras, backend)
        reports.append(torch.library.opcheck(torch.ops.rafters.na1d_backward.default, arguments))
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


@pytest.mark.exhaustive
@each_traced
def test_compiles_once_for_all_shapes(backend):
    def model(q, k, v, rpb):
        near = na1d(q + 1, k, v, 3, rpb=rpb, return_lse=True, backend=backend)
        far = na1d(q, k, v, [4], dilation=2, scale=0.5, return_lse=True, backend=backend)
        return merge_attentions([near[0], far[0]], [near[1], far[1]])[0]

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=COMPILER)
    for stance, shape in [("default", (11, 3)), ("fail_on_recompile", (9, 4))]:
        tensors = [*leaves(*shape), normal(2, 5).requires_grad_()]
        with torch.compiler.set_stance(stance):
            ours = compiled(*tensors)
        assert_close(ours, expected := model(*tensors))
        assert_close(
            *(torch.autograd.grad(out.square().sum(), tensors) for out in (ours, expected)),
            atol=1e-4,
            rtol=0,
        )


def test_a_module_compiles_under_autocast():
    layer = NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True).to(DEVICE)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for side in (5, 7):
        x = normal(2, side, 6, 32)
        with torch.autocast(DEVICE, torch.bfloat16):
            outs = compiled(x), layer(x)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.sum(), layer.rpb) for out in outs))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    layer = NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True).to(DEVICE)
    sides = {axis: torch.export.Dim(name) for axis, name in ((1, "height"), (2, "width"))}
    program = torch.export.export(
        layer, (normal(2, 5, 6, 32),), dynamic_shapes=[sides], strict=strict
    )
    assert torch.ops.rafters.na2d.default in [node.target for node in program.graph.nodes]
    for x in (normal(2, 9, 4, 32), normal(2, 2, 8, 32)):
        assert_close(program.module()(x), layer(x))


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_decomposition_takes_inputs_shorter_than_the_window(is_causal):
    layer = NeighborhoodAttention1D(8, 2, 5, dilation=2, is_causal=is_causal, rel_pos_bias=True)
    sizes = [{1: torch.export.Dim("length")}]
    program = torch.export.export(layer.to(DEVICE), (normal(2, 40, 8),), dynamic_shapes=sizes)
    standard = program.run_decompositions(decompositions()).module()
    for x in (normal(2, length, 8) for length in (1, 2, 3, 9, 10, 77)):
        assert_close(standard(x), layer(x))


def test_func_transforms():
    q, k, v = (x.detach()[..., :1, :2] for x in leaves(5))
    functions = (lambda k: na1d(q, k, v, 3), lambda k: oracle(q, k, v, 3)[0])
    assert_close(*(torch.func.vmap(f)(torch.stack([k, -k])) for f in functions))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(*(transform(f)(k) for f in functions))


def test_meta_tensors():
    q, v = torch.empty(2, 9, 4, 8, device="meta"), torch.empty(2, 9, 4, 5, device="meta")
    out, lse = na1d(q, q, v, 3, return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == (v.shape, (2, 9, 4), "meta")
