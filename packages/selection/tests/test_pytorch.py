"""The operators behave as PyTorch's own do: autograd, `out=`, compilation, export and graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import COMPILER, DEVICE, each_family
from rafters.selection import ops, topk, topk_indices
from rafters.selection.compat import TopkSelectorOp, fast_topk_transform_ragged_fused, fast_topk_v2
from selection_checks import each_backend, each_kernel, k_for, width_for


def distinct(*shape):
    return torch.randperm(torch.Size(shape).numel(), device=DEVICE).view(shape).float()


@each_family
@pytest.mark.parametrize("dim", [0, 1])
def test_gradient_is_pytorchs(backend, dim):
    x = distinct(9, 40).requires_grad_()
    ours, theirs = topk(x, 5, dim, backend=backend), x.topk(5, dim)
    assert not ours.indices.requires_grad
    grad = torch.randn_like(theirs.values)
    assert torch.equal(*(torch.autograd.grad(y.values, x, grad)[0] for y in (ours, theirs)))


def test_higher_and_forward_derivatives():
    x = distinct(3, 7).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: topk(x, 2).values ** 2, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: topk(x, 2).values ** 2, x)
    scalar = x[0, 0]
    assert torch.autograd.grad(topk(scalar, 1).values, scalar)[0].tolist() == 1


def test_vmap():
    x, ends = distinct(4, 3, 9), torch.tensor([1, 5, 7, 9], device=DEVICE)
    assert torch.equal(torch.vmap(lambda x: topk(x, 2).indices)(x), x.topk(2).indices)
    mapped = torch.vmap(lambda x, end: topk_indices(x, 2, ends=end, sort_indices=True))(x, ends)
    assert torch.equal(mapped, topk_indices(x, 2, ends=ends[:, None], sort_indices=True))


@each_backend
def test_out(backend):
    scores = distinct(4, 300).requires_grad_()
    memory = torch.full((12, 5), -7, dtype=torch.int32, device=DEVICE)
    out = memory[1::2, 1:].T
    assert topk_indices(scores, 6, sort_indices=True, out=out, backend=backend) is out
    assert torch.equal(out.long(), scores.topk(6).indices.sort().values)
    assert (memory == -7).sum() == memory.numel() - out.numel()


@each_family
def test_out_spoils_what_autograd_saved(backend):
    x, out = distinct(9).requires_grad_(), torch.zeros(2, dtype=torch.int32, device=DEVICE)
    for write in (
        lambda: topk_indices(x, 2, out=out, backend=backend),
        lambda: ops.TOPK_INDICES_OUT.op(x, None, None, None, out, 2, 0, False, 1, False, backend),
    ):
        picked = x.index_select(0, out)
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            picked.sum().backward()


@each_family
def test_modes_keep_the_dtype(backend):
    x = distinct(2, 50).half()
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        values = topk(x, 3, backend=backend).values
        out = torch.empty(2, 1, dtype=torch.int32, device=DEVICE)
        topk_indices(x, 1, out=out, backend=backend)
    assert torch.equal(values, x.topk(3).values)
    assert out[:, 0].tolist() == x.argmax(1).tolist()


@each_backend
def test_deterministic_mode_sorts_for_checkpoints(backend, poisoned):
    x = distinct(3, width_for(backend, 5000)).requires_grad_()
    k = k_for(backend, 200)
    weights = torch.randn(3, k, device=DEVICE)

    def pick(x):
        return x.gather(1, topk_indices(x, k, backend=backend).long())

    checkpoint(pick, x, use_reentrant=False).backward(weights)
    assert torch.equal(x.grad.gather(1, x.topk(k).indices.sort().values), weights)


@pytest.mark.sweep(by=(), most=1)
@each_family
def test_opcheck(backend):
    x, ends = distinct(5, 33), torch.tensor([20], device=DEVICE)
    table = torch.arange(9, dtype=torch.int32, device=DEVICE)
    out = torch.empty(5, 4, dtype=torch.int32, device=DEVICE)
    options = (4, 1, True, 4, False, backend)
    torch.library.opcheck(ops.TOPK_INDICES.op, (x, None, ends, table, *options))
    torch.library.opcheck(ops.TOPK_INDICES_OUT.op, (x, ends - 9, None, None, out, *options))
    mapping = (table[None], ends * 0, ends, out, 4, 1, True, 4, True, False, backend)
    torch.library.opcheck(ops.TOPK_MAPPED_OUT.op, (x, ends - 9, ends, *mapping))
    torch.library.opcheck(ops.TOPK.op, (x.T.requires_grad_(), 4, 0, True, True, backend))


class Model(torch.nn.Module):
    def forward(self, x, ends):
        out = ends.new_zeros(x.shape[0], 5)
        topk_indices(-x, 5, ends=ends, sort_indices=True, out=out)
        best = topk(x, x.shape[1] // 8)
        relative = fast_topk_v2(x, ends, 3, ends // 2).sort().values
        shifted = fast_topk_transform_ragged_fused(x, ends, ends, 3).sort().values
        return best.values * 2, best.indices, out + 1, relative, shifted


def model_inputs(rows, width):
    ends = torch.randint(width, (rows,), dtype=torch.int32, device=DEVICE)
    return distinct(rows, width).requires_grad_(), ends


def test_compile_once_for_all_sizes():
    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend=COMPILER)
    for stance, sizes in (("default", (6, 40)), ("fail_on_recompile", (9, 700))):
        x, ends = model_inputs(*sizes)
        with torch.compiler.set_stance(stance):
            results = compiled(x, ends)
        expected = Model()(x, ends)
        assert all(map(torch.equal, results, expected))
        assert torch.equal(*(torch.autograd.grad(y[0].sum(), x)[0] for y in (results, expected)))


def test_compile_the_selector():
    op = TopkSelectorOp(1, 4, 50, 2, 3, torch.float32, torch.int32)
    inputs = distinct(1, 4, 50, 2), *torch.tensor([[[0, 9, 9, 3]], [[50, 9, 30, 5]]], device=DEVICE)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs).sort().values, op(*inputs).sort().values)


def test_export():
    rows = torch.export.Dim("rows")
    program = torch.export.export(Model(), model_inputs(6, 40), dynamic_shapes=[{0: rows}] * 2)
    inputs = model_inputs(11, 40)
    assert "rafters.topk_indices_out" in str(program.graph)
    assert all(map(torch.equal, program.module()(*inputs), Model()(*inputs)))


@pytest.mark.gpu
@each_kernel
def test_a_graph_follows_its_windows(backend):
    x = distinct(3, width_for(backend, 50_000))
    ends = torch.full((3,), 10, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = topk_indices(x, 20, ends=ends, sort_indices=True, backend=backend)
    for end in (x.shape[1], 300):
        ends.fill_(end)
        graph.replay()
        assert torch.equal(found.long(), x[:, :end].topk(20).indices.sort().values)


@pytest.mark.gpu
def test_windows_that_the_previous_kernel_writes():
    """`cuda.resident` guesses its window while that kernel still runs."""
    x, wide = distinct(8, 8192), distinct(8, 8192)
    ends = torch.zeros(8, 1, dtype=torch.int32, device=DEVICE)
    best = wide.argmax(1)
    choices = [(wide.roll(shift, 1), (best + shift) % 8192) for shift in range(0, 8000, 1000)]

    def step():
        for scores, _ in choices:
            topk_indices(scores, 1, out=ends, backend="cuda.resident")
            yield topk_indices(x, 40, ends=ends[:, 0], backend="cuda.resident")

    list(step())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = list(step())
    graph.replay()
    for found, (_, end) in zip(results, choices, strict=True):
        expected = topk_indices(x, 40, ends=end, backend="torch")
        assert torch.equal(found.sort().values, expected.sort().values)
