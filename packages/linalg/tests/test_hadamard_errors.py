"""A bad argument raises before anything is written, with its name and what would work."""

import pytest
import torch

from harness import DEVICE, each_family, normal
from rafters.linalg import hadamard_matrix
from rafters.linalg import hadamard_quantize as quantize
from rafters.linalg import hadamard_rotate as rotate
from rafters.linalg import hadamard_transform as transform


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE, **options})


BAD_VALUES = [
    (lambda x: transform(x[0, 0]), "needs a last axis"),
    (lambda x: transform(x, torch.inf), "scale must be finite"),
    (lambda x: rotate(x, block_size=64), "block_size=64 does not divide .* divisor of 96"),
    (lambda x: rotate(x, block_size=0), "block_size=0"),
    (lambda x: rotate(x, block_size=6), "block_size=6, .* 1, 2, 4, 8, 12, 16, 24, 32, 48, 96$"),
    (lambda x: rotate(ones(12_032)), "width 12032, .* base of your own.* 64, 128, 256$"),
    (lambda x: rotate(ones(100_004)), "order 100004, over the limit of 32768.*: 1, 2, 4, 92$"),
    (lambda x: rotate(x, base=x[0, 0].expand(2**16, 2**16)), "order 65536; use one of up to 32768"),
    (lambda x: rotate(ones(7)), "width 7, .* block_size: 1$"),
    (lambda x: rotate(x, base=ones(20, 20)), "base has order 20, .* width 96.* order 12"),
    (lambda x: rotate(x, base=ones(8, 8)), "base has order 8, .* not 8 times a power of two"),
    (lambda x: rotate(x, base=ones(12, 12), block_size=8), "base has order 12, and block_size=8"),
    (lambda x: rotate(x, base=ones(3, 3)), "base has order 3"),
    (lambda x: rotate(x, base=ones(12, 8)), r"base has shape \(12, 8\)"),
    (lambda x: rotate(x, base=ones(0, 0)), r"base has shape \(0, 0\)"),
    (lambda x: rotate(x, base=ones(12, 12, device="meta")), "base is on meta"),
    (lambda x: rotate(x, base=ones(12, 12, requires_grad=True)), "base requires a gradient"),
    (lambda x: rotate(x, signs=ones(32), block_size=32), r"signs has shape \(32,\), .* \(96,\)"),
    (lambda x: rotate(x, signs=ones(1, 96)), r"signs has shape \(1, 96\)"),
    (lambda x: rotate(x, signs=ones(96, device="meta")), "signs is on meta"),
    (lambda x: rotate(x, signs=ones(96, requires_grad=True)), "signs requires a gradient"),
    (lambda x: quantize(x), "group_size=128 does not divide .* divisor of 96"),
    (lambda x: quantize(x, group_size=-32), "group_size=-32"),
    (lambda x: quantize(x, group_size=32, signs=ones(95)), "signs has shape"),
    (lambda x: quantize(x, group_size=32, base=ones(20, 20)), "base has order 20"),
    (lambda x: quantize(x, group_size=32, signs=ones(96, requires_grad=True)), "signs requires"),
    (lambda x: transform(x, out=ones(96)), r"out must have shape \(4, 96\)"),
    (lambda x: rotate(x, out=ones(96).expand(4, 96)), "may share memory"),
    (lambda x: rotate(x, out=ones(4, 96, requires_grad=True)), "out requires a gradient"),
    (lambda x: transform(x.requires_grad_(), out=x), "x requires a gradient"),
    (lambda x: transform(x.double(), backend="triton"), "not torch.float64"),
    (lambda x: transform(x, backend="cuda.fastest"), "is unknown"),
]
BAD_TYPES = [
    (lambda x: transform([1.0, 2.0]), "x must be a torch.Tensor"),
    (lambda x: transform(x.long()), "x must be float32"),
    (lambda x: transform(x, ones()), "scale must be a Python number"),
    (lambda x: transform(x, out=x.half()), "out must be float32"),
    (lambda x: rotate(x, out=[]), "out must be a torch.Tensor"),
    (lambda x: rotate(x, block_size=32.0), "block_size must be an int"),
    (lambda x: rotate(x, inverse=1), "inverse must be a bool"),
    (lambda x: rotate(x, signs=ones(96) > 0), "signs must be .* got torch.bool"),
    (lambda x: rotate(x, base=[[1]]), "base must be a torch.Tensor"),
    (lambda x: quantize(x, group_size=32, dtype=torch.uint8), "float8_e4m3fn or int8"),
    (lambda x: quantize(x, group_size=32, pow2_scale="yes"), "pow2_scale must be a bool"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [*((ValueError, *bad) for bad in BAD_VALUES), *((TypeError, *bad) for bad in BAD_TYPES)],
)
def test_bad_arguments(error, call, message):
    x = ones(4, 96)
    rotate(x, block_size=32, inverse=True)  # a plan in the cache must not admit its look-alikes
    with pytest.raises(error, match=message):
        call(x)
    assert x.eq(1).all()


@each_family
@pytest.mark.parametrize("function", [transform, rotate])
def test_out_may_be_x_but_not_overlap_it(backend, function):
    memory = normal(9, 8)
    x, before = memory[:8], memory.clone()
    function(x, out=torch.empty_like(x), backend=backend)
    for out in (memory[1:], memory.view(-1)[4:68].view(8, 8), x.T):
        with pytest.raises(ValueError, match=r"out overlaps x .* or x itself"):
            function(x, out=out, backend=backend)
    assert torch.equal(memory, before)
    function(x, out=memory[:8], backend=backend)
    assert torch.equal(x, function(before[:8], backend=backend))


@each_family
def test_out_may_not_overlap_signs_or_the_base(backend):
    x = hadamard_matrix(4, device=DEVICE)
    for name, tensor in {"signs": x[0], "base": x}.items():
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            rotate(x, **{name: tensor}, out=x, backend=backend)


def test_nothing_needs_a_gradient_under_no_grad():
    x, signs = ones(4, requires_grad=True), ones(4, requires_grad=True)
    with torch.no_grad():
        assert rotate(x, signs=signs, out=x).tolist() == [2, 0, 0, 0]
    with pytest.raises(ValueError, match="requires a gradient"):
        rotate(x, signs=signs, out=x)
