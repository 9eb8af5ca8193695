"""Backend choice and plan caching, on a toy operator that needs no plumbing of its own."""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Problem:
    size: int
    power: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    gpu: object = None
    dtypes: tuple = (torch.float32,)


planned = []


def plan(problem):
    planned.append(problem)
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


def test_a_plan_is_reused_only_for_the_same_layout():
    x = torch.ones(4, 9)
    views = [x[:, :4], x[:, 1:5], x[:, :4].T, x[:, :4].contiguous(), x[:, :4].double()]
    planned.clear()
    for view in 2 * views:
        POWER.call((view,), (7,), "auto")
    assert len(planned) == len(views)


def test_plans_are_bounded():
    for size in range(1, MAX_PLANS + 10):
        POWER.call((torch.ones(size),), (2,), "auto")
    assert 0 < len(POWER._direct_plans) <= MAX_PLANS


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
    cache, x, y = PlanCache(), torch.ones(3), torch.ones(3)
    calls = {"twice": (x, x, None), "last": (x, None, y), "wider": (x, torch.ones(4), None)}
    for name, tensors in calls.items():
        assert cache.find(tensors, ((1, 2),), "auto") is None
        cache.add(tensors, ((1, 2),), "auto", name)
    assert [cache.find(tensors, ((1, 2),), "auto") for tensors in calls.values()] == list(calls)
    assert cache.find(calls["twice"], ((1, 2.0),), "auto") is None
