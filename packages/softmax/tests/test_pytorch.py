"""Autograd, autocast, compilation, export, streams and graphs."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from harness import DEVICE, DTYPES, assert_accurate, on_backend, peak_of
from rafters.softmax import log_softmax, softmax
from softmax_checks import FORWARD, oracle

each_function = pytest.mark.parametrize("function", [softmax, log_softmax])


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def gradient(y, x, grad):
    return torch.autograd.grad(y, x, grad.to(y.dtype))[0]


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
        metafunc.parametrize("kernel", FORWARD)
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize(
            "backend", [on_backend(b) for b in ("auto", "cuda", "triton", "torch")]
        )


@pytest.mark.sweep(by=("kernel",), most=2)
@each_function
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradient(kernel, function, dtype):
    x, grad = leaf(5, 200, dtype=dtype), torch.randn(5, 200, device=DEVICE).to(dtype)
    exact = x.detach().double().requires_grad_()
    ours, plain = (gradient(function(x, scale=-0.7, backend=b), x, grad) for b in (kernel, "torch"))
    expected = gradient(oracle(exact, -1, -0.7, function is log_softmax), exact, grad)
    assert_accurate(ours, expected, plain, gradient=True)


def test_gradient_of_a_sum_is_a_broadcast(backend):
    x = leaf(4, 100)
    log_softmax(x, backend=backend).sum().backward()
    torch.testing.assert_close(x.grad, 1 - 100 * torch.softmax(x, -1))


def test_gradient_has_the_inputs_dtype(backend):
    x, grad = leaf(4, 100, dtype=torch.bfloat16), torch.randn(4, 100, device=DEVICE)
    ours = gradient(softmax(x, dtype=torch.float32, backend=backend), x, grad)
    torch.testing.assert_close(ours, gradient(torch.softmax(x, -1, torch.float32), x, grad))


@each_function
def test_float64_passes_gradcheck(function):
    x = leaf(3, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: function(x, 0, scale=0.3), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x, 0, scale=0.3), x)


@each_function
def test_second_derivative(backend, function):
    x, weights = leaf(3, 40), torch.randn(3, 40, device=DEVICE)

    def second(y):
        (first,) = torch.autograd.grad((y * y * weights).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    expected = second(oracle(x, scale=0.5, log=function is log_softmax))
    ours = second(function(x, scale=0.5, backend=backend))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())


def test_writing_to_the_result_is_noticed(backend):
    y = softmax(leaf(2, 8), backend=backend)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_reentrant_checkpointing(backend):
    x, grad = leaf(4, 100), torch.randn(4, 100, device=DEVICE)
    checkpoint(lambda x: softmax(x, backend=backend), x, use_reentrant=True).backward(grad)
    assert torch.equal(x.grad, gradient(softmax(x, backend=backend), x, grad))


@each_function
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_autocast_follows_torch(function, dtype):
    x = leaf(4, 100, dtype=dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(function(x), getattr(torch, function.__name__)(x, -1))
        assert function(x, dtype=torch.float16).dtype == torch.float16


@pytest.mark.sweep(by=("name",), most=1)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_opcheck(backend, name):
    x, grad = leaf(6, 40).T, leaf(40, 6)
    options = (1, 0.5, torch.float32, backend)
    forward = torch.library.opcheck(getattr(torch.ops.rafters, name).default, (x, *options))
    backward = torch.library.opcheck(
        getattr(torch.ops.rafters, f"{name}_backward").default, (grad, x, *options)
    )
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


def test_compiles_with_a_scale_that_changes():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, t: softmax(x, scale=t) + softmax(x, scale=x.shape[-1] ** -0.5),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for width, scale in [(10, 0.5), (20, 2.0), (30, -3.0)]:
        x = leaf(3, width)
        expected = oracle(x, scale=scale) + oracle(x, scale=width**-0.5)
        torch.testing.assert_close(compiled(x, scale), expected.float())


def test_strict_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return softmax(x, scale=2.0)

    shapes = {"x": {0: torch.export.Dim("rows"), 1: torch.export.Dim("width")}}
    program = torch.export.export(Model(), (leaf(4, 10),), dynamic_shapes=shapes, strict=True)
    assert torch.ops.rafters.softmax.default in [node.target for node in program.graph.nodes]
    x = leaf(7, 300)
    torch.testing.assert_close(program.module()(x), torch.softmax(2 * x, -1))


def test_func_transforms():
    x = leaf(3, 6)
    for transform in (torch.func.vmap, torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(softmax)(x), transform(lambda x: x.softmax(-1))(x))
    with pytest.raises(ValueError, match=r"cannot run under torch\.func"):
        torch.func.vmap(lambda x: softmax(x, backend="triton"))(x)


def test_modes_see_the_operator():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.randn(2, 8, device=DEVICE)
    softmax(x)
    with Recorder():
        softmax(x)
    assert seen == [torch.ops.rafters.softmax.default]


def test_meta_tensors():
    y = softmax(torch.empty(3, 4, device="meta"), dtype=torch.float16)
    assert (y.shape, y.dtype, y.device.type) == ((3, 4), torch.float16, "meta")


def test_lazily_negated_views(backend):
    x = torch.randn(3, 20, dtype=torch.complex64, device=DEVICE).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(softmax(x, backend=backend), torch.softmax(x, -1))


@pytest.mark.gpu
def test_graph_capture_replays_on_new_data(kernel):
    x = torch.randn(3, 250 if kernel in ("cuda.warp", "cuda.tile") else 16_000, device="cuda")
    softmax(x, backend=kernel)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host synchronisation would raise here
        y = softmax(x, backend=kernel)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_accurate(y, oracle(x), torch.softmax(x, -1))


@pytest.mark.gpu
def test_a_kernel_can_compile_during_capture(backend):
    x = torch.randn(3, 777, device="cuda").half()
    options = {"scale": -1e-40, "dtype": torch.bfloat16}  # a variant that no other test loads
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = log_softmax(x, **options, backend=backend)
    graph.replay()
    torch.testing.assert_close(y, torch.full_like(y, -math.log(777)))


@pytest.mark.gpu
def test_each_call_waits_for_the_one_before(kernel):
    x = torch.randn(4000, 250, device="cuda")
    y, expected = x, x
    torch.cuda._sleep(50_000_000)  # so that the launches queue up
    for _ in range(20):
        y = log_softmax(y, scale=-1.0, backend=kernel)
    for _ in range(20):
        expected = oracle(expected, scale=-1.0, log=True)
    torch.testing.assert_close(y, expected.float(), rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(backend):
    x = torch.randn(8, 1000, device="cuda:1")
    torch.testing.assert_close(softmax(x, backend=backend), torch.softmax(x, -1))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 131_072), (16, 2**20), (1, 2**25), (999, 50_257)], ids=str)
def test_extra_memory_is_under_one_percent(shape):
    x, grad = leaf(*shape, dtype=torch.bfloat16), torch.ones(shape, device="cuda").bfloat16()
    _, peak = peak_of(lambda: gradient(softmax(x), x, grad))
    assert 0 <= peak - 2 * x.nbytes < x.nbytes / 100
