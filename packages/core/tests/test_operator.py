"""Backend choice and plan caching, on a toy operator that needs no plumbing of its own."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from harness import H100
from rafters.core import backends
from rafters.core.backend import Backend, choose
from rafters.core.operator import Operator
from rafters.core.plan_cache import MAX_PLANS, PlanCache
from rafters.core.symbolic import lift


@dataclass(frozen=True)
class Problem:
    size: int
    power: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    gpu: object = None
    dtypes: tuple = (torch.float32,)


planned = []


def plan(problem):
    planned.append(problem.size % 3 == 0)
    return lambda x: x**problem.power


TABLE = [
    Backend("cuda.small", plan, lambda p: "too large" if p.size > 10 else None),
    Backend("cuda.even", plan, preferred=lambda p: p.size % 2 == 0),
    Backend("triton.any", plan),
    Backend("torch", plan),
]

POWER = Operator(
    "toy_power",
    "(Tensor x, int power, str backend) -> Tensor",
    table=TABLE,
    check=lambda x, power: (power,),
    describe=lambda x, power: Problem(x.numel(), power),
    fake=lambda x, power: torch.empty_like(x),
    reference=lambda x, power: x**power,
)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("auto", 5, "cuda.small"),
        ("auto", 12, "cuda.even"),
        ("auto", 13, "triton.any"),
        ("cuda", 13, "cuda.even"),  # not preferred, but the only one of its family that serves
        ("triton", 5, "triton.any"),
        ("torch", 5, "torch"),
    ],
)
def test_choice(name, size, expected):
    problem = Problem(size, device=torch.device("cuda"), gpu=H100)
    assert choose(TABLE, name, problem).name == expected


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("cuda.small", {"size": 11}, "too large"),
        ("cuda", {"dtypes": (torch.float64,)}, "not torch.float64"),
        (
            "cuda",
            {"gpu": replace(H100, capability=(7, 5))},
            "sm_80 or newer, and this GPU is sm_75",
        ),
    ],
)
def test_a_named_backend_never_falls_back(name, changes, reason):
    problem = replace(Problem(5, device=torch.device("cuda"), gpu=H100), **changes)
    with pytest.raises(ValueError, match=reason):
        choose(TABLE, name, problem)
    assert choose(TABLE, "auto", problem).name != name


def test_auto_is_torch_off_cuda():
    assert choose(TABLE, "auto", Problem(5)).name == "torch"


def test_listing():
    assert backends("toy_power") == tuple(row.name for row in TABLE)
    with pytest.raises(ValueError, match=r"operator='sofmax' is unknown; use one of .*softmax"):
        backends("sofmax")


def test_planning_runs_once_for_each_class_of_each_signature():
    planned.clear()
    for size in range(1, 50):
        for dtype in (torch.float32, torch.float64):
            assert POWER.call((torch.full((size,), 2, dtype=dtype),), (7,), "auto").eq(128).all()
    assert planned == [False, False, True, True]


def test_a_full_cache_drops_its_oldest_plans():
    cache = PlanCache(lambda tensors, *_: lift(partial, int, tensors[0].shape[0]), [], None)
    calls = [((torch.ones(size),), (), "auto") for size in range(MAX_PLANS + 10)]
    plans = [cache.find(*call) or cache.add(*call) for call in calls]
    assert [plan() for plan in plans] == list(range(len(calls)))
    assert len(cache) == MAX_PLANS
    kept = [cache.find(*call) is plan for call, plan in zip(calls[::-1], plans[::-1], strict=True)]
    assert kept == [True] * MAX_PLANS + [False] * 10


def test_a_repeated_call_hides_no_other():
    def planner(tensors, options, backend):
        return lift(partial, list, (tensors[0].shape, tensors[0].stride(), tensors[0].data_ptr()))

    cache, memory = PlanCache(planner, [False, True], None), torch.ones(5, 8)
    x, options = memory[:4, :4], ((1, 2), 0.5)
    others = [((y,), options, "auto") for y in (memory[:3, :4], x.T, memory[:4, 1:5], x.double())]
    others += [((x,), own, "auto") for own in (((1,), 0.5), ((1, 2.0), 0.5), ((1, 2), 0.7), (1, 1))]
    first = cache.add((x,), options, "auto")
    for other in [*others, ((x,), options, "cuda"), ((None,), options, "auto")]:
        assert all(cache.find((x,), options, "auto") is first for _ in range(3))
        assert cache._repeated is not None
        assert cache.find(*other) is not first


def test_signatures_are_bounded():
    cache, x = PlanCache(lambda *_: int, [False], None), torch.ones(1)
    for option in range(MAX_PLANS + 1):
        cache.add((x,), (option,), "auto")
    assert cache.find((x,), (0,), "auto") is None
    assert cache.find((x,), (MAX_PLANS - 1,), "auto") is int


def test_derivatives_come_from_the_reference():
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: POWER.call((x,), (3,), "auto"), x)
    assert torch.autograd.gradgradcheck(lambda x: torch.ops.rafters.toy_power(x, 3, "auto"), x)


def test_a_cached_plan_follows_the_gradient_mode():
    x = torch.ones(3)
    assert not POWER.call((x,), (5,), "auto").requires_grad
    x.requires_grad_()
    with torch.no_grad():
        assert not POWER.call((x,), (5,), "auto").requires_grad
    POWER.call((x,), (5,), "auto").sum().backward()
    assert x.grad.tolist() == [5, 5, 5]


def test_a_cached_plan_does_not_hide_the_call():
    def cube(x):
        return POWER.call((x,), (3,), "auto")

    class Subclass(torch.Tensor):
        pass

    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is POWER.op else result

    x = torch.full((3,), 2.0)
    assert cube(x).tolist() == [8, 8, 8]
    assert "rafters.toy_power" in make_fx(cube)(x).code
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert "rafters::toy_power" in str(torch.jit.trace(cube, x).graph)
    assert type(cube(x.as_subclass(Subclass))) is Subclass
    with Doubling():
        assert cube(x).tolist() == [16, 16, 16]
    with FakeTensorMode() as mode:
        assert cube(mode.from_tensor(x)).shape == (3,)
    with forward_ad.dual_level():
        dual = cube(forward_ad.make_dual(x, torch.ones(3)))
        assert forward_ad.unpack_dual(dual).tangent.tolist() == [12, 12, 12]


def test_a_family_without_kernels_is_named():
    with pytest.raises(ValueError, match=r"has no kernel for this operator; use one of auto, tri"):
        choose(TABLE[2:], "cuda", Problem(1))


def test_plans_tell_apart_absent_and_repeated_tensors():
    def planner(tensors, *_):
        return lift(partial, list, tuple(x and x.shape[0] for x in tensors))

    cache, x, y = PlanCache(planner, [False], None), torch.ones(3), torch.ones(4)
    for tensors in ((x, x, None), (x, None, y)):
        assert cache.find(tensors, ((1, 2),), "auto") is None
        cache.add(tensors, ((1, 2),), "auto")
    assert cache.find((x, y, None), ((1, 2),), "auto")() == [3, 4, None]
    assert cache.find((y, None, y), ((1, 2),), "auto")() == [4, None, 4]
    assert cache.find((x, x, None), ((1, 2.0),), "auto") is None
