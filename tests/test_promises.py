"""Holds every public operator, on every backend, to the promises of docs/operators.md.

The oracle is the "torch" backend in float64, which each package's tests hold to the definition.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import COMPILER, DEVICE, ROOT, assert_accurate, assert_same_bits, on_backend
from operators import CASES, TRACED_LIKE_ANOTHER, weights_for
from rafters import attention, linalg, selection, softmax
from rafters.bench.accuracy import matmul_tolerance, relative_error, tolerance
from rafters.core import backends
from rafters.core.operator import _operators

ON_GPU = DEVICE == "cuda"
PRODUCTS, ONLY_FLOAT32 = (linalg.matmul, linalg.linear), (".double", ".fp16x3", ".bf16x6")
LINEAR_LOSSES = softmax.linear_cross_entropy, softmax.linear_token_logprobs


def each_call(cases=CASES, *, traced=False):
    """Without a GPU, what is `traced` is tried on one backend, and the rest on all that run.
    Attention is too slow in Triton's interpreter: its own tests pick their calls."""
    calls = []
    for case in cases:
        for name in ["auto", *case.backends]:
            is_slow = name in ("triton.halo", "triton.slots")
            on_cpu = name == "auto" if traced else name != "auto" and not is_slow
            marks = [*on_backend(name).marks, *([] if on_cpu else [pytest.mark.gpu])]
            marks += [pytest.mark.exhaustive] * (traced and str(case) in TRACED_LIKE_ANOTHER)
            calls.append(pytest.param(case, name, marks=marks, id=f"{case}-{name}"))
    return pytest.mark.parametrize(("case", "backend"), calls)


each_case = pytest.mark.parametrize("case", CASES, ids=str)
WITH_GRADIENTS = [case for case in CASES if case.differentiable]
WITH_OUT = [case for case in CASES if "out" in case.function.__kwdefaults__]


def make(case, backend, **sizes):
    return case.make(torch.float32 if backend.endswith(ONLY_FLOAT32) else torch.float16, **sizes)


def cast(tensors, dtype):
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


def assert_right(case, tensors, found):
    """`found` holds the results of a call, and perhaps its gradients."""
    count = len(plain := case(tensors, "torch"))
    run = case
    if len(found) > count:
        run, plain = case.step, case.step(tensors, "torch")
    exact = run(cast(tensors, torch.float64), "torch")
    if case.function is linalg.hadamard_quantize:
        found, plain = (
            [(q.unflatten(-1, (-1, 128)) * s[..., None]).flatten(-2)] for q, s in (found, plain)
        )
        exact = [linalg.hadamard_rotate(**cast(tensors, torch.float64))]
    for i, (ours, oracle, theirs) in enumerate(zip(found, exact, plain, strict=True)):
        if not ours.is_floating_point():
            assert torch.equal(ours, oracle)
        elif case.function in PRODUCTS:
            bound = matmul_tolerance(relative_error(theirs, oracle), ours.dtype, "fp32")
            assert relative_error(ours, oracle) <= bound
        elif case.function in LINEAR_LOSSES:
            bound = tolerance(relative_error(theirs, oracle), ours.dtype, gradient=i >= count)
            assert ours.dtype == theirs.dtype
            assert (
                relative_error(ours, oracle)
                <= max(bound, torch.finfo(tensors["x"].dtype).eps / 8)
                < 0.1
            )
        else:
            assert_accurate(ours, oracle, theirs, gradient=i >= count)


def assert_identical(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)


def test_the_table_lacks_no_operator():
    public = {name for name in _operators if not name.endswith(("_backward", "_out"))}
    packages = (attention, attention.compat, linalg, selection, softmax)
    exported = {name for package in packages for name in package.__all__}
    assert public & exported == {case.operator or case.function.__name__ for case in CASES}
    assert all("torch" in backends(name) for name in public & exported)


@each_call()
def test_it_is_accurate_and_repeats(case, backend, poisoned):
    tensors = make(case, backend)
    before = [x.clone() for x in tensors.values()]
    found = case.step(tensors, backend)
    assert_right(case, tensors, found)
    assert_identical(tensors.values(), before)
    torch.use_deterministic_algorithms(False)
    assert_identical(case.step(tensors, backend), case.step(tensors, backend))


def _reversed(x):
    axes = list(range(x.ndim))[::-1]
    return x.permute(axes).contiguous().permute(axes)


def _with_dense_rows(x):
    """The other axes are reversed."""
    axes = [*range(x.ndim - 2, -1, -1), x.ndim - 1]
    return x.permute(axes).contiguous().permute(axes)


def _misaligned(x):
    return torch.cat([x[..., :1], x, x[..., :2]], -1)[..., 1:-2]


def _stepped_and_expanded(x):
    return x[:1].repeat_interleave(2, -1)[..., 1::2].expand(x.shape)


@pytest.mark.sweep(by=("case", "backend"), most=1)
@each_call()
@pytest.mark.parametrize(
    "layout",
    [
        _reversed,
        *(pytest.param(f, marks=pytest.mark.gpu) for f in (_misaligned, _stepped_and_expanded)),
    ],
)
def test_any_strides_and_odd_widths(case, backend, layout):
    tensors = {name: layout(x) for name, x in make(case, backend, n=case.lengths[1]).items()}
    if backend == "cuda.wgmma" and "attention" in case.function.__module__:
        with pytest.raises(ValueError, match="need rows that are dense"):
            case(tensors, backend)
        tensors = {name: _with_dense_rows(x) for name, x in tensors.items()}
    assert_right(case, tensors, case.step(tensors, backend))


@each_call()
def test_an_empty_batch(case, backend, poisoned):
    tensors = make(case, backend, b=0)
    found = case.step(tensors, backend)
    assert found[0].shape[0] == 0
    assert not any(x.any() for x in found)  # a bias has a gradient of zeros
    assert_identical(found, case.step(tensors, "torch"))


@pytest.mark.parametrize(
    "case", [case for case in CASES if "rpb" in case.tensors or "attn" in case.tensors], ids=str
)
def test_the_torch_backend_takes_a_few_images_and_tiles_at_a_time(case, monkeypatch):
    tensors = case.make(torch.float64, b=5, n=37)
    at_once = case.step(tensors, "torch")
    for elements in (1, 2**11, 2**14):
        for name in ("_CPU_ELEMENTS", "_GPU_ELEMENTS"):
            monkeypatch.setattr(attention.tiles, name, elements)
        torch.testing.assert_close(case.step(tensors, "torch"), at_once)


@pytest.mark.parametrize("case", WITH_GRADIENTS, ids=str)
def test_the_torch_backends_results_can_be_written_to(case):
    """Autograd refuses that for a view that an operator returns."""
    leaves = {k: x.requires_grad_(x.is_floating_point()) for k, x in make(case, "torch").items()}
    result = case(leaves, "torch")[0]
    doubled = 2 * result
    assert torch.equal(result.mul_(2), doubled)


def repeated(case, tensors, times):
    """The tensors, with `times` copies of their batch."""
    return {
        name: x.repeat(times, *[1] * (x.ndim - 1)) if case.axes(name)[0] == "b" else x
        for name, x in tensors.items()
    }


def check_repeated(case, backend, count_of):
    tensors = make(case, backend, b=3, **{"r": 1} | case.sizes)
    many = repeated(case, tensors, count_of(next(iter(tensors.values()))))
    found = case(many, backend)
    for start in (0, len(found[0]) // 6 * 3, len(found[0]) - 3):
        assert_right(case, tensors, [x[start : start + 3] for x in found])


@pytest.mark.gpu
@each_call()
def test_more_than_65535_batches(case, backend):
    check_repeated(case, backend, lambda _: 22_000)


@pytest.mark.sweep(by=())
@pytest.mark.gpu
@pytest.mark.large
@each_call()
def test_more_than_2_to_the_31_elements(case, backend):
    check_repeated(case, backend, lambda first: 2**31 // first.numel() + 2)


@each_call()
def test_a_nan_comes_out_and_stays_in_its_batch(case, backend):
    tensors = make(case, backend)
    next(iter(tensors.values()))[0].flatten()[35] = torch.nan
    found, exact = case(tensors, backend), case(cast(tensors, torch.float64), "torch")
    for ours, oracle in zip(found, exact, strict=True):
        assert ours[oracle.isnan()].isnan().all()
    rest = {name: x[1:] if case.axes(name)[0] == "b" else x for name, x in tensors.items()}
    assert_right(case, rest, [x[1:] for x in found])


@each_call(WITH_OUT)
def test_out(case, backend):
    tensors = make(case, backend)
    (expected,), (first, x) = case(tensors, backend), next(iter(tensors.items()))
    out = torch.empty_like(expected)
    version = out._version
    assert case(tensors, backend, out=out)[0] is out
    assert out._version > version
    assert_right(case, tensors, [out])

    shared = torch.zeros(x.nbytes + out.nbytes, dtype=torch.uint8, device=DEVICE)
    inside = {first: shared[: x.nbytes].view(x.dtype).view(x.shape)}
    overlapping = shared[16:][: out.nbytes].view(out.dtype).view(out.shape)
    for bad in (out[:1], out.double(), out.to("meta"), overlapping):
        with pytest.raises((TypeError, ValueError), match=r"^out "):
            case(tensors | inside, backend, out=bad)
    if case.differentiable:
        with pytest.raises(ValueError, match="requires a gradient"):
            case(tensors | {first: x.requires_grad_()}, backend, out=out)


@each_call()
def test_autocast_and_inference_mode(case, backend):
    tensors = case.make(torch.float32) if case.autocast == "down" else make(case, backend)
    casts = {name: x for name, x in cast(tensors, torch.float16).items() if name != "rpb"}
    if case.autocast == "down" and backend.endswith(ONLY_FLOAT32):
        with torch.autocast(DEVICE), pytest.raises(ValueError, match="it takes float32"):
            case(tensors, backend)
        return
    with torch.autocast(DEVICE, torch.float16), torch.inference_mode():
        found = case(tensors, backend)
    assert found[0].is_inference()
    widened = {"dtype": torch.float32} if case.autocast == "softmax" and ON_GPU else {}
    assert_identical(found, case(tensors | casts, backend, **widened))


@each_call(WITH_GRADIENTS, traced=True)
def test_checkpointing(case, backend):
    tensors = make(case, backend)
    found = case.step(tensors, backend, lambda x: checkpoint(case, x, backend, use_reentrant=False))
    assert_identical(found, case.step(tensors, backend))


@each_call(WITH_GRADIENTS, traced=True)
def test_second_derivatives(case, backend):
    def second(tensors, name):
        leaves = [x.requires_grad_() for x in tensors.values() if x.is_floating_point()]
        y = case(tensors, name)[0]
        first = torch.autograd.grad(y, leaves, y * weights_for(y), create_graph=True)
        return torch.autograd.grad(first[0], leaves[0], weights_for(first[0]))[0]

    tensors = make(case, backend)
    exact = second(cast(tensors, torch.float64), "torch")
    assert relative_error(second(tensors, backend), exact) < 0.02


@pytest.mark.sweep(by=())
@each_call(traced=True)
def test_it_compiles_once_for_all_sizes(case, backend):
    torch.compiler.reset()
    compiler = COMPILER if backend == "auto" else "aot_eager"
    compiled = torch.compile(
        lambda tensors: case(tensors, backend), fullgraph=True, dynamic=True, backend=compiler
    )
    for stance, b, n in zip(("default", "fail_on_recompile"), (11, 10), case.lengths, strict=True):
        tensors = make(case, backend, b=b, n=n if n > 8 else n + 2)  # unlike every other size
        expected = case.step(tensors, backend)
        with torch.compiler.set_stance(stance):
            assert_identical(case.step(tensors, backend, compiled), expected)


@pytest.mark.sweep(by=())
@each_call(traced=True)
def test_it_exports(case, backend):
    class Model(torch.nn.Module):
        def forward(self, tensors):
            return case(tensors, backend)

    free = {
        name: {i: torch.export.Dim.DYNAMIC for i, a in enumerate(case.axes(name)) if a in "bn"}
        for name in case.tensors
    }
    program = torch.export.export(Model(), (make(case, backend),), dynamic_shapes=[free])
    assert any(str(node.target).startswith("rafters.") for node in program.graph.nodes)
    tensors = make(case, backend, b=3, n=case.lengths[1])
    assert_identical(program.module()(tensors), case(tensors, backend))


@pytest.mark.gpu
@each_call()
def test_a_graph_replays_on_new_data(case, backend):
    tensors = make(case, backend)
    case.step(tensors, backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a host synchronisation would raise here
        found = case.step(tensors, backend)
    for _ in range(2):
        for name, x in make(case, backend).items():
            tensors[name].copy_(x)
        graph.replay()
        assert_identical(found, case.step(tensors, backend))


@pytest.mark.gpu
@each_call()
def test_threads_and_their_streams(case, backend):
    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = {name: torch.zeros_like(x) for name, x in tensors.items()}
            torch.cuda._sleep(10_000_000)  # a kernel on any other stream would see the zeros
            for name, x in tensors.items():
                late[name].copy_(x)
            found = [case.step(late, backend) for _ in range(2)]
            torch.cuda.current_stream().synchronize()
            return found

    inputs = [make(case, backend) for _ in range(3)]
    expected = [case.step(tensors, backend) for tensors in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        for runs, wanted in zip(pool.map(work, inputs), expected, strict=True):
            for found in runs:
                assert_identical(found, wanted)


@each_case
def test_errors_name_the_argument(case):
    tensors = case.make(torch.float32)
    case(tensors, "auto")  # a plan for the good call must not serve a bad one
    for name, value in case.wrong.items():
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            case(tensors, "auto", **{name: value})
    for i, (name, x) in enumerate(tensors.items()):
        known_as = {"q": "query", "k": "key", "v": "value"}.get(name, name)
        elsewhere = [x.to("meta"), x.new_zeros(9, 9, *(n + 1 for n in x.shape))] if i else []
        for bad in (x.tolist(), x.to(torch.complex64), x.to_sparse(), *elsewhere):
            with pytest.raises((TypeError, ValueError), match=rf"\b({name}|{known_as})\b"):
                case(tensors | {name: bad}, "auto")


@each_case
def test_a_named_backend_never_falls_back(case):
    tensors = case.make(torch.float64)
    for name in case.backends:
        if name != "torch":
            with pytest.raises(ValueError, match=r"cannot serve this input.*float64"):
                case(tensors, name)
    with pytest.raises(ValueError, match="backend='fastest' is unknown; use one of auto"):
        case(tensors, "fastest")


def test_released_schemas_stay():
    """Exported programs hold them. Once an operator is released, add its line to the file."""
    for line in (ROOT / "tests/operator_schemas.txt").read_text().splitlines():
        name = line.removeprefix("rafters::").partition("(")[0]
        assert str(getattr(torch.ops.rafters, name).default._schema) == line
