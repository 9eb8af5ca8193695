"""`matmul` behaves as PyTorch's own does: autograd, autocast, compilation, export and graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from harness import COMPILER, DEVICE, assert_same_bits, each, each_family, normal, run_python
from matmul_checks import MODES, operands, torch_rounding
from rafters.bench.accuracy import relative_error
from rafters.linalg import matmul
from rafters.linalg.matmul import ops

SHAPES = [
    ((9, 264), (264, 258)),
    ((3, 50, 7), (7, 6)),
    ((5, 7), (3, 7, 6)),
    ((2, 1, 5, 7), (3, 7, 6)),
    ((2, 1, 3, 5, 7), (1, 2, 1, 7, 6)),
    ((7,), (2, 7, 6)),
    ((2, 5, 7), (7,)),
    ((7,), (7,)),
    ((0, 5, 7), (7, 6)),
]


def gradients(function, a, b, grad):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    return torch.autograd.grad(function(a, b), (a, b), grad.to(a.dtype))


@pytest.mark.sweep
@each_family
@pytest.mark.parametrize(("mode", "bound"), [("float32", 5e-7), ("tf32", 2e-3), ("bfloat16", 8e-3)])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_gradients(backend, mode, bound, shapes):
    dtype, precision = MODES[mode]
    a, b = (normal(*shape, dtype=dtype) for shape in shapes)
    grad = normal(*(a @ b).shape, dtype=dtype)
    found = gradients(partial(matmul, precision=precision, backend=backend), a, b, grad)
    exact = gradients(torch.matmul, a.double(), b.double(), grad)
    assert max(map(relative_error, found, exact)) <= bound * (2 if backend == "torch" else 1)


@pytest.mark.parametrize("needy", [0, 1])
def test_only_what_the_gradient_needs_is_saved(needy):
    pair, saved = list(operands(4, 5, 6)), []
    pair[needy].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        matmul(*pair).sum().backward()
    assert [x.shape for x in saved] == [pair[1 - needy].shape]
    expected = gradients(torch.matmul, *pair, torch.ones(4, 5, device=DEVICE))[needy]
    torch.testing.assert_close(pair[needy].grad, expected)


def test_higher_and_forward_derivatives():
    pair = [normal(*shape).double().requires_grad_() for shape in ((2, 1, 2, 3), (2, 3, 2))]
    assert torch.autograd.gradcheck(matmul, pair, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(matmul, pair)


@each_family
def test_second_derivatives_of_a_kernel(backend):
    def curvature(product, x):
        (slope,) = torch.autograd.grad(product(x, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    x = normal(6, 6).requires_grad_()
    found = curvature(partial(matmul, backend=backend), x)
    assert relative_error(found, curvature(torch.matmul, x.double())) < 1e-6


def test_function_transforms():
    a, b = normal(3, 4, 5), normal(5, 6)
    torch.testing.assert_close(torch.vmap(matmul, (0, None))(a, b), a @ b)
    torch.testing.assert_close(torch.func.jacrev(matmul)(a[0, 0], b), b.T)
    traced = torch.compile(torch.vmap(matmul, (0, None)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(traced(a, b), a @ b)


@each_family
def test_out_spoils_what_autograd_saved(backend):
    out, weight = normal(4, 5), normal(4, 5).requires_grad_()
    loss = (out * weight).sum()
    matmul(*operands(4, 5, 6), out=out, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_family
def test_autocast_casts_down_unless_there_is_an_out(backend):
    a, b = operands(8, 16, 24)
    plain = matmul(a, b, backend=backend)
    with torch.autocast(DEVICE, torch.bfloat16):
        low = matmul(a.requires_grad_(), b.half().float(), backend=backend)
        with torch.inference_mode():
            out = matmul(a, b, out=torch.empty_like(plain), backend=backend)
    assert_same_bits(low, matmul(a.bfloat16(), b.half().bfloat16(), backend=backend))
    assert_same_bits(out, plain)
    assert torch.autograd.grad(low.sum(), a)[0].dtype == torch.float32


@pytest.mark.sweep(by=(), most=1)
@each_family
def test_opcheck(backend):
    a, b = normal(2, 260, 3).mT, normal(260, 4)
    leaves = (x.clone().requires_grad_() for x in (a, b))
    torch.library.opcheck(ops.MATMUL.op, (*leaves, "fp32", backend))
    torch.library.opcheck(ops.MATMUL_OUT.op, (a, b, normal(2, 3, 4), "tf32", backend))


class Model(torch.nn.Module):
    def forward(self, x, weight, state):
        matmul(x.detach(), weight.detach(), precision="tf32", out=state)
        return matmul(x, weight), state + 1


def model_inputs(batch, rows, k, columns):
    x, weight = normal(batch, rows, k), normal(k, columns)
    return x.requires_grad_(), weight.requires_grad_(), normal(batch, rows, columns)


def assert_same_model(model, inputs):
    x, weight, state = inputs
    twin = state.clone()
    results, expected = model(x, weight, state), Model()(x, weight, twin)
    assert all(map(torch.equal, (state, *results), (twin, *expected)))
    found, wanted = (torch.autograd.grad(y[0].sum(), (x, weight)) for y in (results, expected))
    torch.testing.assert_close(found, wanted)


def test_compile_once_for_all_sizes():
    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend=COMPILER)
    for stance, sizes in (("default", (2, 6, 40, 9)), ("fail_on_recompile", (3, 11, 200, 32))):
        with torch.compiler.set_stance(stance):
            assert_same_model(compiled, model_inputs(*sizes))


def test_a_compiled_product_ignores_the_global_switch():
    torch.compiler.reset()
    a, b = operands(64, 64, 256)
    compiled = torch.compile(matmul, fullgraph=True, backend="aot_eager")
    compiled(a, b)
    with torch_rounding():
        assert relative_error(compiled(a, b), a.double() @ b.double()) < 1e-6


def test_export():
    rows = {1: torch.export.Dim("rows")}
    inputs = model_inputs(2, 6, 40, 9)
    program = torch.export.export(Model(), inputs, dynamic_shapes=[rows, None, rows])
    assert "rafters.matmul_out" in str(program.graph)
    assert_same_model(program.module(), model_inputs(2, 11, 40, 9))


FIRST_CALL_IN_A_GRAPH = """
import sys, torch
from rafters.linalg import matmul
a, b = torch.zeros(2, 1024, 1024, device="cuda")
a @ b  # cuBLAS makes its handle
def both():
    return [matmul(a, b, precision=p, backend=sys.argv[1]) for p in ("fp32", "tf32")]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = both()
for special in (1, torch.inf, 2):
    a.normal_(), b.normal_()
    a[3, 4] = special
    eager = both()
    graph.replay()
    print(all(map(torch.equal, results, eager)), results[0].isinf().sum().item())
"""


@pytest.mark.gpu
@each_family
def test_the_first_call_can_be_captured(backend):
    """Whether to repair is decided on the device, at each replay."""
    assert run_python("-c", FIRST_CALL_IN_A_GRAPH, backend) == "True 0\nTrue 1024\nTrue 0\n"


@pytest.mark.gpu
@each_family
def test_no_call_waits_for_the_gpu(backend):
    a, b = operands(700, 700, 700)
    a[0] = torch.inf
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [matmul(a, b, precision=p, backend=backend) for p in ("fp32", "tf32")]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result[1:].isfinite().all() for result in results)


@pytest.mark.gpu
@each(["cuda", "torch"])
@pytest.mark.parametrize("mode", ["float32", "tf32", "bfloat16"])
def test_threads_and_streams_share_nothing(backend, mode):
    product = partial(matmul, precision=MODES[mode][1], backend=backend)

    def is_right(pair, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [product(*pair) for _ in range(20)]
            return all(torch.equal(result, expected) for result in results)

    pairs = [operands(1100, 904, 800, mode) for _ in range(4)]
    expected = [product(*pair) for pair in pairs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, pairs, expected))


@each(["cuda.wgmma", "cuda.fp16x3", "cuda.bf16x6", "cuda.double"])
@pytest.mark.parametrize("mode", ["float32", "tf32"])
def test_a_chain_of_products_in_a_graph(backend, mode):
    """Each starts before the one that writes its operand has ended."""

    def chain(x, step):
        for _ in range(12):
            x = matmul(x, weight, precision=MODES[mode][1], backend=backend)
            step()
        return x

    x, weight = normal(520, 512), normal(512, 512) / 512**0.5
    expected, graph = chain(x, torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(x, lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(result, expected)
