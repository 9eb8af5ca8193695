"""The operators behave as PyTorch's own do: autograd, `out=`, compilation, export and graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from hadamard_checks import (
    exact_rotation,
    exact_transform,
    random_base,
    random_signs,
)
from harness import (
    COMPILER,
    DEVICE,
    DTYPES,
    assert_accurate,
    assert_same_bits,
    each,
    each_family,
    normal,
    run_python,
)
from rafters.linalg import hadamard_quantize, hadamard_rotate, hadamard_transform
from rafters.linalg.hadamard import matrices, ops


def gradient(function, x, grad):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, grad.to(x.dtype))[0]


@pytest.mark.sweep
@each_family
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["padded", "forward", "inverse"])
def test_gradients(backend, dtype, kind):
    x, grad = normal(3, 480, dtype=dtype), normal(480, 3, dtype=dtype).T
    ours, exact, options = hadamard_transform, exact_transform, {"scale": 0.7}
    if kind != "padded":
        ours, exact = hadamard_rotate, exact_rotation
        options = {"block_size": 160, "signs": random_signs(480), "base": random_base(20)}
        options["inverse"] = kind == "inverse"
    found, plain = (
        gradient(partial(ours, **options, backend=b), x, grad) for b in (backend, "torch")
    )
    oracle = gradient(partial(exact, **options), x.double(), grad)
    assert_accurate(found, oracle, plain, gradient=True)


def test_higher_and_forward_derivatives():
    x, signs = normal(2, 12).double().requires_grad_(), random_signs(12)
    for function in (
        lambda x: hadamard_transform(x, 2) ** 2,
        lambda x: hadamard_rotate(x, signs=signs) ** 2,
    ):
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, x)


def test_function_transforms():
    x = normal(3, 44)
    torch.testing.assert_close(torch.vmap(hadamard_rotate)(x), hadamard_rotate(x))
    traced = torch.compile(torch.vmap(hadamard_rotate), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(traced(x), hadamard_rotate(x))
    jacobian = torch.func.jacrev(hadamard_rotate)(x[0])
    torch.testing.assert_close(jacobian.T, hadamard_rotate(torch.eye(44, device=DEVICE)))
    quantize = partial(hadamard_quantize, group_size=4, pow2_scale=True)
    assert torch.equal(torch.vmap(quantize)(x)[1], quantize(x)[1])


def test_a_compiled_transform_takes_a_second_width():
    traced = torch.compile(torch.vmap(hadamard_rotate), fullgraph=True, backend="aot_eager")
    for x in (normal(3, 12), normal(3, 20)):
        torch.testing.assert_close(traced(x), hadamard_rotate(x))


def test_a_default_base_can_be_built_inside_a_transform():
    x = normal(24)
    matrices.default_base.cache_clear()
    slopes = torch.func.grad(lambda x: hadamard_rotate(x).sum())(x)
    torch.testing.assert_close(slopes, hadamard_rotate(torch.ones_like(x), inverse=True))


@each_family
def test_quantisation_has_no_gradient(backend):
    x = normal(2, 128).requires_grad_()
    results = hadamard_quantize(x, backend=backend)
    results += ops.QUANTIZE.op(x, None, None, None, 128, torch.int8, False, backend)
    assert not any(result.requires_grad for result in results)


@each_family
@pytest.mark.parametrize("function", [hadamard_transform, hadamard_rotate])
def test_in_place_spoils_what_autograd_saved(backend, function):
    x, weight = normal(8), normal(8).requires_grad_()
    product = (x * weight).sum()
    assert function(x, out=x, backend=backend) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@each_family
def test_a_result_never_aliases_the_input(backend):
    def model(x):
        return hadamard_transform(x, backend=backend) + x

    torch.compiler.reset()
    x = torch.tensor([1.0, 0], device=DEVICE)
    assert torch.compile(model, fullgraph=True, backend=COMPILER)(x).tolist() == [2, 1]
    assert x.tolist() == [1, 0]
    assert hadamard_transform(x[:1], backend=backend).data_ptr() != x.data_ptr()


@each_family
def test_modes_keep_the_dtype(backend):
    x = normal(2, 96)
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        y = hadamard_rotate(x, backend=backend)
        hadamard_transform(y, out=y, backend=backend)
    assert_same_bits(y, hadamard_transform(hadamard_rotate(x, backend=backend), backend=backend))


@pytest.mark.sweep(by=(), most=1)
@each_family
def test_opcheck(backend):
    x, signs, base = normal(48, 3).T, random_signs(48), random_base(12)
    leaf, out = x.clone().requires_grad_(), torch.empty_like(x)
    torch.library.opcheck(ops.TRANSFORM.op, (leaf, 0.5, backend))
    torch.library.opcheck(ops.TRANSFORM_OUT.op, (x, out, 0.5, backend))
    torch.library.opcheck(ops.ROTATE.op, (leaf, signs, base, 24, True, backend))
    torch.library.opcheck(ops.ROTATE_OUT.op, (x, None, None, out, None, False, backend))
    torch.library.opcheck(ops.QUANTIZE.op, (x, signs, None, None, 16, torch.int8, False, backend))


class Model(torch.nn.Module):
    def forward(self, x, signs, state):
        hadamard_transform(state, 0.5, out=state)
        shifted = state + 1
        hadamard_rotate(shifted, block_size=16, out=shifted)
        codes, scales = hadamard_quantize(x, signs=signs, group_size=16)
        return hadamard_transform(hadamard_rotate(x, signs=signs)), shifted, codes.float(), scales


def model_inputs(rows, width):
    return normal(rows, width).requires_grad_(), random_signs(width), normal(rows, width)


def assert_same_model(model, inputs):
    x, signs, state = inputs
    twin = state.clone()
    results, expected = model(x, signs, state), Model()(x, signs, twin)
    assert all(map(torch.equal, (state, *results), (twin, *expected)))
    assert torch.equal(*(torch.autograd.grad(y[0].sum(), x)[0] for y in (results, expected)))


def test_compile_once_for_all_sizes():
    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend=COMPILER)
    for stance, sizes in (("default", (6, 96)), ("fail_on_recompile", (9, 256))):
        with torch.compiler.set_stance(stance):
            assert_same_model(compiled, model_inputs(*sizes))


def test_export():
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Model(), model_inputs(6, 96), dynamic_shapes=[rows, None, rows])
    assert "rafters.hadamard_rotate_out" in str(program.graph)
    assert_same_model(program.module(), model_inputs(11, 96))


FIRST_CALL_IN_A_GRAPH = """
import sys, torch
from rafters.linalg import hadamard_rotate
torch.ones(8, 8, device="cuda").double() @ torch.ones(8, 8, device="cuda").double()  # cuBLAS
x = torch.zeros(1200, 28_672, device="cuda", dtype=torch.bfloat16)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = hadamard_rotate(x, backend=sys.argv[1])
eager = hadamard_rotate(x.normal_(), backend=sys.argv[1])  # before the graph has ever run
for _ in range(2):
    y.zero_()
    graph.replay()
    print(torch.equal(y, eager), round(y.float().std().item(), 2))
"""


@pytest.mark.gpu
@each_family
def test_the_first_call_can_be_captured(backend):
    assert run_python("-c", FIRST_CALL_IN_A_GRAPH, backend) == "True 1.0\n" * 2


@pytest.mark.gpu
@each_family
def test_no_call_waits_for_the_gpu(backend):
    x = normal(2, 60 * 32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = hadamard_rotate(x, backend=backend), *hadamard_quantize(x, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.float().isfinite().all() for result in results)


@pytest.mark.gpu
@each(["cuda"])
@pytest.mark.parametrize("shape", [(1100, 32_768), (2, 2**20), (50, 36 * 64)])
def test_threads_and_streams_share_nothing(backend, shape):
    def is_right(x, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [hadamard_rotate(x, backend=backend) for _ in range(5)]
            return all(torch.equal(result, expected) for result in results)

    inputs = [normal(*shape, dtype=torch.bfloat16) for _ in range(4)]
    expected = [hadamard_rotate(x, backend=backend) for x in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, inputs, expected))
