"""What a call allocates."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attention_checks import each_kernel, laid_out
from harness import normal, peak_of
from rafters.attention import na2d, reference


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "extras"),
    [("contiguous", False), ("heads first", False), ("packed", False), ("contiguous", True)],
)
@each_kernel
def test_the_kernels_allocate_little_but_their_results(backend, layout, extras):
    def leaf(*shape):
        return laid_out(normal(*shape, dtype=torch.bfloat16), layout).requires_grad_()

    tensors = {name: leaf(16, 56, 56, 2, 32) for name in ("query", "key", "value")}
    if extras and backend != "cuda":
        tensors |= {name: leaf(16, 4, 2, 32) for name in ("additional_keys", "additional_values")}
    if extras:
        tensors["rpb"] = normal(2, 13, 13).requires_grad_()
    (out, lse), peak = peak_of(
        lambda: na2d(**tensors, kernel_size=7, return_lse=True, backend=backend)
    )
    assert peak == out.nbytes + lse.nbytes

    grad = torch.randn_like(out)
    _, peak = peak_of(lambda: out.backward(grad))
    assert 1 <= peak / sum(x.grad.nbytes for x in tensors.values()) < 1.1


def test_the_torch_backends_scores_do_not_grow_with_the_grid():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes = (x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            self.elements = max([self.elements, *sizes])
            return result

    def largest(side):
        x, window = torch.randn(1, side, side, 1, 4), ((7, 7), (1, 1), (1, 1), (False, False), None)
        tensors = (x, x, x, torch.randn(1, 13, 13), None, None, None)
        with Largest() as mode:
            out, lse = reference.forward(*tensors, *window, False)
            reference.backward(*tensors, out, lse, x, None, *window, [False] * 3, True)
        return mode.elements

    assert largest(200) == largest(300) < 300 * 300 * 49


@pytest.mark.parametrize("dilation", [1, 1024])
def test_the_torch_backend_takes_few_products_and_wastes_little_of_them(dilation):
    class Products(TorchDispatchMode):
        count = multiply_adds = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bmm.default:
                self.count += 1
                self.multiply_adds += args[0].numel() * args[1].shape[-1]
            return func(*args, **(kwargs or {}))

    x, window = torch.randn(4, 12_000, 2, 12), ((5,), (1,), (dilation,), (False,), None)
    with Products() as products:
        reference.forward(x, x, x, None, None, None, None, *window, False)
    assert 2 <= products.count <= 10
    assert products.multiply_adds <= 4 * (2 * x.numel() * 5)


def test_the_torch_backend_saves_no_scores():
    x, saved = torch.randn(1, 20, 20, 1, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda _: x):
        na2d(x, x, x, 7)
    assert saved == [x.numel()] * 4 + [20 * 20]
