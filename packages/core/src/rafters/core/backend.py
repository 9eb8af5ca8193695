"""Backend choice: from a `backend=` name and an operator's table to one implementation."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Generic, TypeVar

import torch

from rafters.core.device import Feature, Gpu
from rafters.core.launch import Launch
from rafters.core.layout import TensorSpec
from rafters.core.plan import Plan
from rafters.core.triton_launch import is_interpreting

AUTO = "auto"
FAMILIES = ("cuda", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True, kw_only=True)
class BaseProblem:
    """All that a plan depends on, but no data. Each operator's `Problem` adds its own fields."""

    device: torch.device
    gpu: Gpu | None
    inputs: Sequence[str]  # the names of the call's tensors, in order
    results: Sequence[TensorSpec]  # those that it allocates
    dtypes: Sequence[torch.dtype]  # that a kernel must support
    empty: bool  # whether there is nothing to compute


@dataclass(frozen=True, kw_only=True)
class LogitsProblem(BaseProblem):
    """Of an operator on rows of logits."""

    tensors: Mapping[str, TensorSpec]  # those that the call has, with their batch axes merged

    @property
    def logits(self) -> TensorSpec:
        return self.tensors["logits"]

    @property
    def rows(self) -> int:
        return prod(self.logits.batch_sizes)


P = TypeVar("P", bound=BaseProblem)


@dataclass(frozen=True)
class Backend(Generic[P]):
    """A row of a dispatch table."""

    name: str
    plan: Callable[[P], Plan | Callable[..., Any] | None]
    """None stands for the operator's `reference`. A function takes the call's tensors, and serves a
    whole size class."""
    refusal: Callable[[P], str | None] = lambda _: None
    """Why it cannot serve a problem, beyond its family's reasons; None if it can."""
    preferred: Callable[[P], bool] = lambda _: True
    """Whether it beats the rows below it."""


TORCH: Backend[Any] = Backend("torch", lambda _: None)


def kernel_row(
    name: str,
    launches: Callable[[P], Sequence[Launch]],
    *refusals: Callable[[P], str | None],
    preferred: Callable[[P], bool] = lambda _: True,
) -> Backend[P]:
    """Builds every `Plan`. The callbacks never see an empty problem; the first refusal counts."""

    def plan(p: P) -> Plan | None:
        return None if p.empty else Plan(p.device, p.inputs, p.results, launches(p))

    def first_refusal(p: P) -> str | None:
        return None if p.empty else next(filter(None, (refusal(p) for refusal in refusals)), None)

    return Backend(name, plan, first_refusal, lambda p: p.empty or preferred(p))


def imported_on_use(module: str, function: str) -> Callable[[BaseProblem], Any]:
    """A launcher or a refusal, for a table that must not import Triton until it is asked."""
    return lambda problem: getattr(importlib.import_module(module), function)(problem)


def gpu(problem: BaseProblem) -> Gpu:
    if problem.gpu is None:
        raise ValueError(f"CUDA kernels need an NVIDIA GPU, not {problem.device}")
    return problem.gpu


def missing_feature(problem: BaseProblem, *features: Feature) -> str | None:
    for feature in features:
        if not gpu(problem).has(feature):
            return f"it needs {feature.value}, which rafters does not use on {gpu(problem).arch}"
    return None


def too_many_rows(most: int) -> Callable[[Any], str | None]:
    """The refusal of a kernel whose grid grows with a problem's `rows`."""
    return lambda p: f"it takes up to {most} rows, not {p.rows}" if p.rows > most else None


def family_of(name: str) -> str:
    return name.partition(".")[0]


def _family_refusal(family: str, problem: BaseProblem) -> str | None:
    device, gpu = problem.device, problem.gpu
    if family == "torch":
        return None
    for dtype in problem.dtypes:
        if dtype not in KERNEL_DTYPES:
            return f"it takes float32, float16 and bfloat16, not {dtype}"
    if family == "triton" and importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    if gpu and gpu.capability >= _OLDEST_CAPABILITY:
        return None
    if family == "triton" and is_interpreting() and device.type in ("cpu", "cuda"):
        return None
    if gpu is None:
        or_else = " (or TRITON_INTERPRET=1)" if family == "triton" else ""
        return f"it needs tensors on an NVIDIA GPU{or_else}, not on {device}"
    return f"it needs sm_80 or newer, and this GPU is {gpu.arch}"


def refusal(row: Backend[P], problem: P) -> str | None:
    """Why a row cannot serve a problem; None if it can."""
    return _family_refusal(family_of(row.name), problem) or row.refusal(problem)


def candidates(table: Sequence[Backend[P]], name: object) -> list[Backend[P]]:
    """The rows that a `backend=` value stands for."""
    if not isinstance(name, str):
        raise TypeError(f"backend must be a string such as 'auto', got {name!r}")
    rows = [row for row in table if name in (AUTO, row.name, family_of(row.name))]
    if not rows:
        names = [row.name for row in table]
        known = dict.fromkeys([AUTO, *(f for f in FAMILIES if f in map(family_of, names)), *names])
        problem = "has no kernel for this operator" if name in FAMILIES else "is unknown"
        raise ValueError(f"backend={name!r} {problem}; use one of {', '.join(known)}")
    return rows


def choose(
    table: Sequence[Backend[P]], name: str, problem: P, passed_over: dict[str, str] | None = None
) -> Backend[P]:
    """Of the rows under `name` that serve the problem: the first preferred one, else the first.
    `passed_over` gets the reason against each other row that was considered."""
    reasons, serving = {} if passed_over is None else passed_over, []
    if name == AUTO and problem.gpu is None:
        name, reasons["every kernel"] = "torch", f"the tensors are on {problem.device}"
    for row in candidates(table, name):
        if reason := refusal(row, problem):
            reasons[row.name] = reason
        elif row.preferred(problem):
            return row
        else:
            reasons[row.name] = "another is expected to be faster on this input"
            serving.append(row)
    if serving:
        del reasons[serving[0].name]
        return serving[0]
    raise ValueError(
        f"backend={name!r} cannot serve this input: {'; '.join(dict.fromkeys(reasons.values()))}. "
        "backend='auto' serves it"
    )
