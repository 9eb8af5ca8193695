"""Holds every public operator to what docs/operators.md promises of PyTorch's tools: sizes that
depend on data, `torch.jit.trace`, `FlopCounterMode`, `decompositions()` and ONNX."""

import io
import runpy

import pytest
import torch
from torch.export import Dim, export
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from harness import COMPILER, DEVICE, ROOT, normal, rarely, run_python
from operators import CASES, MERGE, TRACED_LIKE_ANOTHER
from rafters.attention import NeighborhoodAttention2D, na1d
from rafters.core import decompositions
from rafters.linalg import hadamard_quantize, hadamard_rotate, linear, matmul
from rafters.selection import topk, topk_indices
from rafters.softmax import softmax

pytestmark = pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)


def each_case(usual=lambda case: str(case) not in TRACED_LIKE_ANOTHER):
    cases = [case if usual(case) else rarely(case) for case in (*CASES, MERGE)]
    return pytest.mark.parametrize("case", cases, ids=str)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def positional(case):
    return lambda *tensors: case(dict(zip(case.tensors, tensors, strict=True)), "auto")


def has_fixed_width(case):
    """Each width has its own matrix, and so its own decomposition."""
    return str(case).startswith("hadamard")


def exported(case):
    """With other inputs for it, of other sizes."""
    axes = "b" if has_fixed_width(case) else "bn"
    free = [{i: Dim.DYNAMIC for i, a in enumerate(case.axes(x)) if a in axes} for x in case.tensors]
    inputs = tuple(case.make(torch.float32).values())
    program = export(Model(positional(case)), inputs, dynamic_shapes=[tuple(free)])
    return program, case.make(torch.float32, b=3, n=case.lengths[not has_fixed_width(case)])


def assert_alike(found, expected):
    """As two float32 computations are. A rounding may move a quantised value by a step."""
    for ours, theirs in zip(found, expected, strict=True):
        atol = 5e-5 if ours.is_floating_point() else int(ours.dtype == torch.int8)
        assert_close(ours.cpu(), theirs.cpu(), atol=atol, rtol=1e-5 * ours.is_floating_point())


def on_some(case, axis):
    """Of a mask and the tensors: the call on what the mask keeps of that axis."""

    def call(keep, *tensors):
        kept = keep.nonzero()[:, 0]
        each = zip(map(case.axes, case.tensors), tensors, strict=True)
        return positional(case)(
            *[x.index_select(a.index(axis), kept) if axis in a else x for a, x in each]
        )

    return call


@each_case()
@pytest.mark.parametrize("tool", ["export", rarely("compile")])
def test_sizes_may_depend_on_data(case, tool):
    tensors = case.make(torch.float32, b=4, n=2 * case.lengths[0])
    for axis, size in (("b", 4), ("n", 2 * case.lengths[0]))[: 1 + (case is not MERGE)]:
        call, keep = on_some(case, axis), torch.arange(size, device=DEVICE) % 2 == 0
        if tool == "export":
            traced = export(Model(call), (keep, *tensors.values())).module()
        else:
            torch.compiler.reset()
            traced = torch.compile(call, fullgraph=True, backend=COMPILER)
        keep = keep.roll(1) | (axis == "b")
        found, expected = (
            case.step(tensors, "auto", lambda x, f=f, keep=keep: f(keep, *x.values()))
            for f in (traced, call)
        )
        assert_alike(found, expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, k: matmul(x[x[:, 0, 0] > 0], x[0].T), lambda x, k: x[x[:, 0, 0] > 0] @ x[0].T),
        (lambda x, k: topk(x, k.item()).values, lambda x, k: x.topk(k.item()).values),
        (lambda x, k: topk(x, k).values, lambda x, k: x.topk(k).values),
        (lambda x, k: topk(x[x > 0], 2).values, lambda x, k: x[x > 0].topk(2).values),
    ],
)
def test_as_with_pytorchs_operators(ours, theirs):
    inputs = normal(9, 4, 6), torch.tensor(2)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for function in (ours, export(Model(ours), inputs).module(), compiled):
        x, k = normal(9, 4, 6).requires_grad_(), torch.tensor(5)
        assert_close(found := function(x, k), expected := theirs(x, k))
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_a_check_that_must_wait_is_made_when_the_program_runs():
    program = export(Model(lambda x: topk(x[x > 0], 2)), (normal(9).abs(),)).module()
    with pytest.raises(ValueError, match="k=2 is out of range for axis 0 of x; use 0 to 0"):
        program(-normal(9).abs())


def test_k_as_a_tensor_is_read_on_every_call():
    x, k = normal(3, 20), torch.tensor(2)
    for count in (2, 7):
        assert topk_indices(x, k.fill_(count)).shape == topk(x, k).values.shape == (3, count)
    for bad in (torch.tensor(2.0), torch.tensor([2]), torch.tensor(True)):
        with pytest.raises(TypeError, match="k must be an int or a 0-d integer tensor"):
            topk(x, bad)


@each_case(lambda _: True)
def test_a_trace_is_saved_and_takes_other_sizes(case):
    file = io.BytesIO()
    torch.jit.save(
        torch.jit.trace(positional(case), tuple(case.make(torch.float32).values())), file
    )
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert ("rafters::" in str(traced.graph)) == (case is not MERGE)
    tensors = case.make(torch.float32, b=3, n=case.lengths[1])
    found = case.step(tensors, "auto", lambda leaves: traced(*leaves.values()))
    assert_alike(found, case.step(tensors, "auto"))


def test_a_trace_follows_options_that_come_from_sizes():
    def call(q, x):
        attended = na1d(q, q, q, (q.shape[1] // 3,), scale=q.shape[-1] ** -0.5)
        out = torch.empty_like(x)
        hadamard_rotate(x, block_size=x.shape[-1] // 2, out=out)
        return attended, topk(x, x.shape[-1] // 2).values, softmax(x, scale=x.shape[0]), out

    traced = torch.jit.trace(call, (normal(2, 9, 2, 8), normal(6, 32)))
    others = normal(2, 15, 2, 4), normal(3, 8)
    assert_close(traced(*others), call(*others))


@each_case(lambda _: True)
def test_flops_are_counted(case):
    tensors = case.make(torch.float32)
    with FlopCounterMode(display=False) as forward:
        case(tensors, "auto")
    with FlopCounterMode(display=False) as both:
        case.step(tensors, "auto")
    assert forward.get_total_flops() == 2 * case.multiply_adds(tensors)
    assert both.get_total_flops() == (1 + case.backward_share) * forward.get_total_flops()


def flops_of(function, *tensors):
    with FlopCounterMode(display=False) as counter:
        function(*tensors).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "shapes", [((3, 4), (4, 5)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (6, 4, 5))]
)
def test_products_count_as_pytorchs(shapes):
    a, b = (normal(*shape).requires_grad_() for shape in shapes)
    assert flops_of(matmul, a, b) == flops_of(torch.matmul, a, b) > 0
    weight = normal(5, 4).requires_grad_()
    assert flops_of(linear, a, weight) == flops_of(torch.nn.functional.linear, a, weight)


def test_the_counter_may_be_imported_after_us():
    code = """
import torch
from rafters.attention import na2d
from torch.utils.flop_counter import FlopCounterMode
from rafters.linalg import matmul

x = torch.randn(1, 8, 8, 2, 16)
for call in (lambda: na2d(x, x, x, 3), lambda: matmul(torch.ones(3, 4), torch.ones(4, 5))):
    with FlopCounterMode(display=False) as counter:
        call()
    print(counter.get_total_flops())
"""
    assert run_python("-c", code).split() == ["73728", "120"]


@each_case()
def test_it_decomposes_for_all_sizes(case):
    program, tensors = exported(case)
    program = program.run_decompositions(decompositions())
    assert not any("rafters" in str(node.target) for node in program.graph.nodes)
    found, expected = program.module()(*tensors.values()), case(tensors, "auto")
    assert_alike(found, expected)
    assert [x.stride() for x in found] == [x.stride() for x in expected]


def test_a_decomposition_keeps_ties_default_bases_and_rounded_scales():
    def call(x):
        return *topk(x, 9), hadamard_quantize(x, group_size=8, pow2_scale=True)[1]

    x = torch.randint(3, (5, 40), device=DEVICE).float()
    program = export(Model(call), (x,)).run_decompositions(decompositions())
    assert_alike(program.module()(x), call(x))


def in_onnx_runtime(model, *arguments, **options):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    proto = torch.onnx.export(model, *arguments, **options, verbose=False).model_proto
    session = runtime.InferenceSession(proto.SerializeToString())
    names = [x.name for x in session.get_inputs()]

    def call(*tensors):
        inputs = {name: x.cpu().numpy() for name, x in zip(names, tensors, strict=True)}
        return list(map(torch.from_numpy, session.run(None, inputs)))

    return call


@each_case(lambda case: str(case) == "topk")
def test_onnx_runtime_runs_its_decomposition(case):
    program, tensors = exported(case)
    call = in_onnx_runtime(program.run_decompositions(decompositions()))
    assert_alike(call(*tensors.values()), case(tensors, "auto"))


def test_the_dinat_example_gives_the_same_logits_in_onnx_runtime():
    example = runpy.run_path(ROOT / "examples/train_dinat.py")
    model, (images, _) = example["Classifier"]().to(DEVICE).eval(), example["batch"](8)
    for name, parameter in model.named_parameters():
        if name.endswith(("rpb", "qkv.weight")):  # so that attention is not flat
            torch.nn.init.normal_(parameter, std=0.3)
    assert_alike(in_onnx_runtime(model, (images,))(images), [model(images).detach()])


@pytest.mark.exhaustive
def test_onnx_takes_any_grid_and_calls_with_out():
    layer = NeighborhoodAttention2D(16, 2, (3, 4), stride=(1, 2), dilation=2, rel_pos_bias=True)
    layer.to(DEVICE).requires_grad_(False)

    def call(x):
        return hadamard_rotate(layer(x), out=torch.empty_like(x))

    model, free = Model(call), [(dict.fromkeys(range(3), Dim.DYNAMIC),)]
    model.layer = layer
    in_onnx = in_onnx_runtime(model.eval(), (normal(2, 11, 13, 16),), dynamic_shapes=free)
    for x in (normal(1, 6, 8, 16), normal(3, 25, 18, 16)):
        assert_alike(in_onnx(x), [call(x)])
