"""`linear`, `Linear` and `replace_linears` behave as PyTorch's, and `out_dtype` widens a result."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import (
    DEVICE,
    assert_same_bits,
    each,
    each_family,
    normal,
    on_backend,
)
from matmul_checks import KERNELS, MODES, SPLITTING, each_kernel_and_mode, operands, torch_rounding
from rafters.bench.accuracy import relative_error
from rafters.linalg import Linear, linear, matmul, replace_linears

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
BOUNDS = {"float32": 4e-7, "tf32": 1e-3, "float16": 6e-4, "bfloat16": 8e-3}


def exact(*tensors):
    return functional.linear(*(x.double() for x in tensors))


@each_kernel_and_mode
def test_the_bias_is_added(backend, mode):
    """Tall and wide, with a long sum and a small result, and with outliers to repair."""
    shapes = [(40, 35, 259)]
    if DEVICE == "cuda":
        shapes += [(24, 1500, 520), (1500, 72, 520), (130, 99, 9000), (1100, 1000, 520)]
    bound = BOUNDS[mode] * (8 if (backend, mode) == ("torch", "float32") else 1)
    for shape in shapes:
        x, b = operands(*shape, mode)
        x[3], b[:, 5] = x[3] * 3, b[:, 5] * 3
        bias = 30 * normal(shape[1], 2, dtype=x.dtype)[:, 1]
        found = linear(x, b.T, bias, precision=MODES[mode][1], backend=backend)
        assert found.dtype == x.dtype
        assert relative_error(found, exact(x, b.T, bias)) < bound


@each(KERNELS)
def test_a_bias_that_is_not_finite_stays_in_its_column(backend):
    x, weight, bias = normal(40, 264), normal(36, 264), normal(36)
    bias[1], bias[2], x[7, 7] = -torch.inf, torch.nan, torch.inf
    assert relative_error(linear(x, weight, bias, backend=backend), exact(x, weight, bias)) < 4e-7


SHAPES = [
    ((2, 5, 7), (6, 7), (6,)),
    ((7,), (6, 7), (6,)),
    ((5, 7), (6, 7), ()),
    ((5, 7), (6, 7), (1,)),
    ((2, 5, 7), (7,), ()),
    ((7,), (7,), (1,)),
    ((0, 7), (6, 7), (6,)),
    ((5, 0), (6, 0), (6,)),
]


@pytest.mark.sweep
@each_family
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_shapes_and_gradients(backend, precision, shapes):
    leaves = [normal(*shape).requires_grad_() for shape in shapes]
    x, weight, bias = (leaf.double() for leaf in leaves)
    expected = x @ weight.t() + (bias if weight.ndim == 2 else bias.sum())
    found, grad = linear(*leaves, precision=precision, backend=backend), normal(*expected.shape) + 1
    results = ([y, *torch.autograd.grad(y, leaves, grad)] for y in (found, expected))
    assert max(map(relative_error, *results)) < (2e-6 if precision == "fp32" else 1e-2)


@each_family
@pytest.mark.parametrize("transposed", ["", "x", "w", "xw"])
def test_gradients_have_the_strides_of_pytorchs(backend, transposed):
    leaves = [
        (normal(8, rows).T if name in transposed else normal(rows, 8)).requires_grad_()
        for name, rows in (("x", 5), ("w", 6))
    ]
    bias, grad = normal(6), normal(5, 6)
    found = torch.autograd.grad(linear(*leaves, bias, backend=backend), leaves, grad)
    expected = torch.autograd.grad(functional.linear(*leaves, bias), leaves, grad)
    torch.testing.assert_close(found, expected, check_stride=True)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", [*map(on_backend, (*SPLITTING, "cuda.tiled", "torch", "auto"))])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_float32_result_is_not_rounded_to_16_bits(backend, dtype):
    for shape in [(24, 40, 72), (9, 35, 67), *[(2100, 2304, 256)] * (DEVICE == "cuda")]:
        a, b = (x.to(dtype) for x in operands(*shape))
        a, bias, wide = a * 2000, 2000 * normal(shape[1]), {"out_dtype": F32, "backend": backend}
        out = torch.empty(*shape[1::-1], device=DEVICE).T
        with torch_rounding():
            results = [matmul(a, b, **wide), matmul(a, b, out=out, **wide)]
        for result in (*results, matmul(a, b, **wide)):
            assert result.dtype == F32
            assert relative_error(result, exact(a, b.T)) < 3e-6
        for each_bias in (bias, bias.to(dtype)):
            assert (
                relative_error(linear(a, b.T, each_bias, **wide), exact(a, b.T, each_bias)) < 3e-6
            )


@each_family
def test_gradients_of_a_float32_result_have_their_tensors_dtypes(backend):
    x, weight = (normal(*shape, dtype=BF16).requires_grad_() for shape in ((2, 5, 8), (6, 8)))
    bias, grad = normal(6).requires_grad_(), normal(2, 5, 6)
    expected = torch.autograd.grad(exact(x, weight, bias), (x, weight, bias), grad)
    wide = {"out_dtype": F32, "backend": backend}
    for y in (linear(x, weight, bias, **wide), matmul(x, weight.T, **wide) + bias):
        found = torch.autograd.grad(y, (x, weight, bias), grad)
        torch.testing.assert_close(found[:2], expected[:2], atol=0.05, rtol=0.02)
        torch.testing.assert_close(found[2], expected[2])


def test_out_dtype_compiles_and_exports():
    class Model(nn.Module):
        def forward(self, a, b):
            return matmul(a, b, out_dtype=F32), linear(a, b.T, out_dtype=F32)

    pair = operands(4, 5, 8, "bfloat16")
    compiled = torch.compile(Model(), fullgraph=True, backend="aot_eager")
    for model in (compiled, torch.export.export(Model(), pair).module()):
        for found, expected in zip(model(*pair), Model()(*pair), strict=True):
            assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x, w: linear(x, w.T), ValueError, r"weight must have \(N, 6\) or \(6,\)"),
        (lambda x, w: linear(x, w[None]), ValueError, r"weight has \(1, 5, 6\)"),
        (lambda x, w: linear(x[0, 0], w), ValueError, r"x has shape \(\)"),
        (lambda x, w: linear(x, w, x[0]), ValueError, r"bias has shape \(6,\), .* \(5,\)"),
        (lambda x, w: linear(x.half(), w.half(), w[:, 0]), TypeError, "bias must be float16"),
        (lambda x, w: linear(x, w, out_dtype=F16), TypeError, "out_dtype must be torch.float32"),
        (
            lambda x, w: matmul(x.half(), w.T.half(), out_dtype=BF16),
            TypeError,
            "float16 or float32",
        ),
        (lambda x, w: matmul(x.half(), w.T.half(), out=x @ w.T), TypeError, "out must be float16"),
        (lambda x, w: replace_linears([x]), TypeError, "model must be a torch.nn.Module"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call(normal(4, 6), normal(5, 6))


class Custom(nn.Linear):
    pass


class Quantised(torch.Tensor):
    pass


def test_replace_linears_keeps_all_but_the_class():
    shared, quantised, seen = nn.Linear(8, 8), nn.Linear(8, 8), []
    quantised.weight = nn.Parameter(quantised.weight.as_subclass(Quantised))
    model = nn.Sequential(shared, nn.Sequential(nn.Linear(8, 8, bias=False), shared), Custom(8, 8))
    shared.register_forward_hook(lambda *_: seen.append(0))
    x, parameters, keys = torch.randn(3, 8), [*model.parameters()], [*model.state_dict()]
    expected = model(x)

    assert (replace_linears(model), replace_linears(model), replace_linears(quantised)) == (2, 0, 0)
    assert [type(layer) for layer in (model[0], model[1][0], model[2])] == [Linear, Linear, Custom]
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == keys
    torch.testing.assert_close(model(x), expected)
    assert len(seen) == 4
    assert type(pickle.loads(pickle.dumps(model[1][0]))) is Linear


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_layer_takes_what_pytorchs_takes():
    layer, x = Linear(4, 3), torch.randn(2, 4)
    for kind in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([x, x[:1]], layout=kind)
        torch.testing.assert_close(layer(nested).unbind()[0], layer(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(x), layer(input=x))
    layer.backend = "fastest"
    with pytest.raises(ValueError, match="backend='fastest'"):
        layer(x)


def test_autocast_is_pytorchs():
    plain = nn.Linear(16, 8, device=DEVICE)
    ours, x = copy.deepcopy(plain), normal(2, 5, 16).requires_grad_()
    replace_linears(ours)
    results = []
    for layer in (ours, plain):
        with torch.autocast(DEVICE, BF16):
            y = layer(x)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])])
    tolerance = 0 if DEVICE == "cuda" else 0.02
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_stride=True)


def test_a_real_checkpoint_stays_close_to_float64():
    transformers = pytest.importorskip("transformers")
    try:
        plain = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        pytest.skip("the checkpoint cannot be downloaded")
    plain = plain.to(DEVICE)
    ours, oracle = copy.deepcopy(plain), copy.deepcopy(plain).double()
    assert replace_linears(ours) == 37
    tokens = torch.randint(1000, 2000, (16, 128) if DEVICE == "cuda" else (2, 16), device=DEVICE)
    with torch.inference_mode():
        found, theirs, expected = (
            model(tokens).last_hidden_state for model in (ours, plain, oracle)
        )
    assert (found - expected).norm() <= 1.02 * (theirs - expected).norm()
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("rows", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("columns", [(5,), ()], ids=str)
def test_an_activation_in_place_can_follow(backend, rows, columns):
    leaves = [normal(*s).requires_grad_() for s in ((*rows, 4), (*columns, 4), columns or (1,))]
    x, weight, bias = leaves
    found = torch.autograd.grad(linear(*leaves, backend=backend).relu_().sum(), leaves)
    expected = torch.autograd.grad((x @ weight.t() + bias).relu().sum(), leaves)
    torch.testing.assert_close(found, expected)
