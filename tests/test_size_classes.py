"""A new size in a known class launches exactly what planning it afresh would, and plans nothing."""

import random
from functools import partial

import pytest
import torch

import mock_driver
from drawn_calls import DRAWS, F32, meta, with_backward
from harness import DEVICE, H100, assert_same_bits, each_family, few_or_all, normal
from rafters.attention import na1d, na2d
from rafters.core import operator, symbolic
from rafters.core.driver import TooFewSmsError
from rafters.core.launch import BoundLaunch, CudaLaunch
from rafters.linalg import hadamard_rotate, hadamard_transform, matmul
from rafters.selection import topk
from rafters.softmax import softmax


def recorded(monkeypatch, *functions):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(operator, "observers", [lambda *call: calls.append(call)])
        for function in functions:
            function()
    return calls


def cached_plan(op, *call):
    return op._dispatched_plans.find(*call) or op._dispatched_plans.add(*call)


@pytest.mark.parametrize(
    ("name", "backend"),
    [(x, y) for x in DRAWS for y in ("auto", "cuda", "triton") if x != "unfused" or y == "auto"],
)
def test_a_class_repacks_what_planning_would_pack(name, backend, monkeypatch):
    rng, draw = random.Random(name), DRAWS[name]
    calls = recorded(monkeypatch, *[partial(draw, rng, backend)] * few_or_all(60, 1000))
    launches, compared = mock_driver.install(monkeypatch, H100), 0

    def launches_of(bind, tensors):
        launches.clear()
        try:
            plan = bind()
        except ValueError as refusal:
            return str(refusal)
        if "guarded" in repr(plan):  # all meta tensors have one address, and would seem to overlap
            plan, *extents = plan.args
            launches.append(extents)
        if "run_plan" in repr(plan):  # and not plain PyTorch
            plan(*tensors)
        return [*launches]

    for op, *call in calls:
        expected = launches_of(partial(op._bind, *call), call[0])
        assert launches_of(partial(cached_plan, op, *call), call[0]) == expected, (op.name, call)
        compared += isinstance(expected, list) and expected != []
    assert compared >= 10


def test_a_cooperative_launch_that_is_too_large_is_planned_for_fewer_sms(monkeypatch):
    ((op, *call),) = recorded(monkeypatch, lambda: topk(meta(10**7, dtype=F32), 5000))
    mock_driver.install(monkeypatch, H100)
    tried = []

    def bind(launch):
        def run(blocks, _):
            tried.extend([blocks] * launch.cooperative)
            if launch.cooperative and blocks > 40:
                raise TooFewSmsError

        return BoundLaunch(run, launch.blocks)

    monkeypatch.setattr(CudaLaunch, "bind", bind)
    values, _ = cached_plan(op, *call)(*call[0])
    assert tried == [132, 66, 33]
    assert values.shape == (5000,)


def tokens(*shape):
    return [meta(*shape)] * 3


RAGGED = {  # each makes a call from a random number
    "softmax's rows": lambda n: with_backward(softmax(meta(n(1, 4096), 1024))),
    "softmax's width and scale": lambda n: softmax(meta(64, n(100, 20_000)), scale=n(1, 99) / 10),
    "softmax's strided axis": lambda n: with_backward(softmax(meta(n(5000, 50_000), 200), 0)),
    "top-k's rows": lambda n: topk(meta(n(1, 4096), 256), 8),
    "top-k's width and k": lambda n: topk(meta(8, n(1000, 60_000)), n(1, 100)),
    "top-k's long row": lambda n: topk(meta(n(10**7, 10**8)), n(10**4, 10**6), sorted=False),
    "top-k's short rows": lambda n: topk(meta(n(10**4, 10**6), n(4, 30)), 2),
    "Hadamard's tokens": lambda n: hadamard_rotate(meta(4, n(1, 1024), 14_336)),
    "Hadamard's width": lambda n: hadamard_transform(meta(64, n(100, 5000))),
    "matmul's rows": lambda n: matmul(
        meta(n(1, 4096), 1024, dtype=F32), meta(1024, 1024, dtype=F32)
    ),
    "matmul's sum": lambda n: matmul(meta(512, k := n(1, 4096)), meta(k, 512)),
    "a sequence": lambda n: with_backward(na1d(*tokens(2, n(512, 4096), 4, 32), 7)),
    "a long window": lambda n: with_backward(na1d(*tokens(2, n(1024, 8192), 8, 128), 255)),
    "an image": lambda n: na2d(*tokens(2, n(33, 96), n(33, 96), 4, 32), 7),
    "an image in Triton": lambda n: with_backward(na2d(*tokens(2, n(9, 99), n(9, 99), 4, 46), 7)),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_calls_fall_into_few_classes(name, monkeypatch):
    """One `int()`, `range()` or `math` function of a size would give each size its own."""
    calls = recorded(monkeypatch, *[partial(RAGGED[name], random.Random(0).randint)] * 150)
    mock_driver.install(monkeypatch, H100)
    traces, real = [], symbolic.Trace
    monkeypatch.setattr(symbolic, "Trace", lambda numbers: traces.append(0) or real(numbers))
    for call in calls:
        cached_plan(*call)
    assert 0 < len(traces) < len(calls) / 3


SIZED = {
    "softmax": (lambda n: [(n, 3 * n + 1)], softmax),
    "topk": (lambda n: [(n, 40 * n)], lambda x, backend: topk(x, len(x), backend=backend)[0]),
    "hadamard": (lambda n: [(n, 256)], hadamard_transform),
    "matmul": (lambda n: [(8 * n, 512 + n), (512 + n, 72)], matmul),
    "attention": (lambda n: [(2, n, 7, 1, 32)] * 3, partial(na2d, kernel_size=5)),
}


def test_a_scale_of_minus_zero_gives_the_same_bits_whatever_came_before():
    x = normal(3, 8)
    operator.forget_all_plans()
    first = hadamard_transform(x, -0.0)
    operator.forget_all_plans()
    hadamard_transform(x, 0.0)
    assert hadamard_transform(x, -0.0).signbit().equal(first.signbit())


@each_family
@pytest.mark.parametrize("name", SIZED)
def test_the_same_call_gives_the_same_bits_whatever_came_before(name, backend):
    shapes, function = SIZED[name]
    sizes = range(17, 49) if DEVICE == "cuda" else (6, 5)
    calls = [[normal(*shape).requires_grad_() for shape in shapes(n)] for n in sizes]

    def step(inputs):
        result = function(*inputs, backend=backend)
        return result.detach(), *torch.autograd.grad(result, inputs, result.detach().flip(0))

    operator.forget_all_plans()
    in_turn = [step(inputs) for inputs in calls]
    for inputs, expected in zip(calls, in_turn, strict=True):
        operator.forget_all_plans()
        for alone, after_others in zip(step(inputs), expected, strict=True):
            assert_same_bits(alone, after_others)
