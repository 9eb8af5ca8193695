"""`explain` lists what ran, and why."""

import pytest
import torch

from drawn_calls import meta
from harness import COMPILER, DEVICE, H100, assert_same_bits, normal
from operators import CASES
from rafters.bench.kernels import calls_of
from rafters.core import explain
from rafters.linalg import matmul
from rafters.softmax import softmax


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_names_the_kernel_that_gives_the_same_bits(case):
    tensors = case.make(torch.bfloat16)
    usual = case(tensors, "auto")
    with explain() as calls:
        explained = case(tensors, "auto")
    call, *of_pieces = calls
    assert bool(of_pieces) == str(case).startswith("linear_")
    for results in (explained, case(tensors, call.kernel)):
        for found, expected in zip(results, usual, strict=True):
            assert_same_bits(found.float(), expected.float())


def test_it_sees_backwards_and_nothing_after_its_block():
    x = normal(4, 10).requires_grad_()
    with explain() as outer, explain() as inner:
        softmax(x).sum().backward()
    with pytest.raises(ValueError, match="dim"), explain() as failed:
        softmax(x, 5)
    softmax(x)
    assert [call.operator for call in inner] == ["softmax", "softmax_backward"]
    assert (outer, failed) == (inner, [])


def test_it_sees_compiled_and_transformed_calls():
    x, compiled = normal(4, 10), torch.compile(softmax, fullgraph=True, backend=COMPILER)
    with explain() as calls:
        compiled(x)
        torch.vmap(softmax)(x)
    assert [call.kernel for call in calls] == [
        "cuda.warp" if DEVICE == "cuda" else "torch",
        "torch",
    ]
    assert "torch.func" in str(calls)


def test_the_table_says_why_each_earlier_row_was_passed_over():
    calls = calls_of(lambda: [softmax(meta(64, 50_000)) for _ in range(3)], H100)
    assert [" ".join(line.split()) for line in str(calls).splitlines()] == [
        "calls operator inputs kernel passed over",
        "3 softmax bfloat16[64, 50000] cuda.cluster "
        "cuda.tile: it takes rows of up to 256, not 50000",
        "cuda.box: another is expected to be faster on this input",
        "cuda.columns: another is expected to be faster on this input",
        "cuda.warp: a warp's registers cannot hold a row of 50000",
        "cuda.block: another is expected to be faster on this input",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shapes", [[(9, 64), (64, 8)], [(3, 9, 64), (64, 8)], [(3, 9, 8), (3, 8, 8)]]
)
def test_a_small_product_under_autocast_is_torchs(shapes):
    a, b = (normal(*shape).requires_grad_() for shape in shapes)
    with torch.autocast("cuda", torch.bfloat16):
        with explain() as calls:
            found = matmul(a, b)
        expected = a @ b
        assert torch.ops.rafters.matmul(a.bfloat16(), b.bfloat16(), "fp32", "auto").equal(expected)
        with pytest.raises(ValueError, match="precision"):
            matmul(a, b, precision="fp8")
        with pytest.raises(ValueError, match="axis -2 of b"):
            matmul(a, b[..., 1:, :])
    assert [(call.kernel, call.inputs[:8]) for call in calls] == [("torch", "bfloat16")]
    assert found.equal(expected)
    assert all(map(torch.equal, *(torch.autograd.grad(y.sum(), (a, b)) for y in (found, expected))))
