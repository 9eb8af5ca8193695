"""`Operator`: one registration with PyTorch, and a short path around it for plain eager calls."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic

import torch
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

import rafters
from rafters.core import jit_trace
from rafters.core.axes import Axes, Sharding
from rafters.core.backend import AUTO, Backend, P, candidates, choose, gpu, refusal
from rafters.core.driver import TooFewSmsError
from rafters.core.imports import after_import
from rafters.core.out import writing_out
from rafters.core.plan import Plan
from rafters.core.plan_cache import Options, PlanCache, Tensors
from rafters.core.symbolic import lift
from rafters.core.torch_private import (
    escapes_guards,
    is_intercepted,
    is_transformed,
    plain_function,
)
from rafters.core.tracing import PLAIN_TYPES, is_jit_tracing

_library = torch.library.Library("rafters", "FRAGMENT")
_operators: dict[str, "Operator[Any]"] = {}

observers: list[Callable[["Operator[Any]", Tensors, Options, str], None]] = []
"""Each is told of every call, on any thread, whose tensors are real or meta tensors."""


class Operator(Generic[P]):
    """`torch.ops.rafters.<name>`, whose schema lists tensors, then options, then `str backend`.

    Tensors after the first may be optional. Each callback takes the tensors and the options,
    without the backend:

    - `check` raises for bad arguments, and returns the options in the schema's types.
    - `describe` returns the problem that `table` is asked about.
    - `fake` returns empty results.
    - `reference` returns the results, in plain differentiable PyTorch. Traced, it is the operator's
      decomposition, so a forward's must not work in place.
    - `flops` counts those of its matrix products, if it has any, for `FlopCounterMode`.
    - `axes` says how a call on DTensors can be split. A backward needs none: it sees local tensors.
    - `with_halos` runs a call whose `Axes.grid` is split. It takes a function of local tensors and
      options, then those two, and the shardings.

    `check`, `describe` and the table see symbols for sizes, and for the `varying` options. They are
    traced, so they must depend on nothing but their arguments and what `setting` reads. In `check`,
    `fake` and `reference` a size may also depend on data: branch on one through `guard_or_false`.

    `setup_context` and `backward` are those of `torch.library.register_autograd`. An operator
    without them is differentiated through `reference`: that is how second derivatives work.
    One that is not `differentiable` has no derivative at all.

    If the last tensors are mutable, as in `Tensor(a!) out`, the operator writes them and returns
    nothing. Each call then checks that they overlap no other tensor, and bumps their version
    counters. With `in_place`, the last may also be the first tensor itself.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        table: Sequence[Backend[P]],
        check: Callable[..., Options],
        describe: Callable[..., P],
        fake: Callable[..., Any],
        reference: Callable[..., Any],
        flops: Callable[..., int] | None = None,
        axes: Callable[..., Axes] | None = None,
        with_halos: Callable[..., Any] | None = None,
        setup_context: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        differentiable: bool = True,
        in_place: bool = False,
        varying: Sequence[str] = (),
        setting: Callable[[], Hashable] | None = None,
    ) -> None:
        self.name, self.table, self._in_place = name, table, in_place
        self._check, self._describe, self._reference = check, describe, reference
        self._fake, self._axes, self._with_halos, self._setting = fake, axes, with_halos, setting
        self._tensor_names = tensor_names(schema)
        self._tensor_count = len(self._tensor_names)
        self._written = range(self._tensor_count - schema.count("!)"), self._tensor_count)
        options = re.findall(r"(\w+), ", schema.partition("->")[0])[self._tensor_count :]
        self._varying = [option in varying for option in options]
        self.forget_plans()

        _library.define(name + schema)
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.rafters, name).default
        torch.library.register_fake(self.op, self._run_fake, lib=_library)
        self._record = None
        if differentiable and not self._written:
            if setup_context is None or backward is None:
                setup_context, backward = self._save_inputs, self._differentiate_reference
            torch.library.register_autograd(
                self.op, backward, setup_context=setup_context, lib=_library
            )
            self._record = _autograd_function(name, setup_context, backward)
        elif not self._written:  # by default, results of a float type would ask for a gradient
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        if flops is not None:  # importing the counter would import Triton
            after_import("torch.utils.flop_counter", partial(self._register_flops, flops))
        _operators[name] = self

    def call(self, tensors: Tensors, options: Options, backend: str) -> Any:
        if is_dynamo_compiling() or observers or escapes_guards():
            return self._dispatch(tensors, options, backend)
        if (function := self._direct_plans.find(tensors, options, backend)) is None:
            if is_intercepted() or not all(map(_is_plain, tensors)):
                return self._dispatch(tensors, options, backend)
            self._checked(tensors, options, backend)
            function = self._direct_plans.add(tensors, options, backend)
        return function(*tensors)

    def describe(self, tensors: Tensors, options: Options, backend: str) -> P:
        return self._describe(*tensors, *self._checked(tensors, options, backend))

    def select(self, tensors: Tensors, options: Options, backend: str) -> tuple[Backend[P], P]:
        """The row of the table that serves a call, and the problem it is given."""
        problem = self.describe(tensors, options, backend)
        return choose(self.table, backend, problem), problem

    def refusals(self, tensors: Tensors, options: Options) -> dict[str, str | None]:
        """For each full name, why it cannot serve a call; None if it can."""
        problem = self._describe(*tensors, *self._check(*tensors, *options))
        return {row.name: refusal(row, problem) for row in self.table}

    def decomposition(self) -> Callable[..., Any] | None:
        """The reference, on the schema's arguments. A decomposition cannot work in place, which
        rules out an operator with `out`, and the sums of a backward."""
        if self._written or self.name.endswith("_backward"):
            return None
        return lambda *args: self._reference(*args[:-1])

    def forget_plans(self) -> None:
        self._direct_plans = PlanCache(self._bind_with_autograd, self._varying, self._setting)
        self._dispatched_plans = PlanCache(self._bind, self._varying, self._setting)
        self._plans_by_sms: dict[int, PlanCache] = {}

    def _register_flops(self, flops: Callable[..., int], counter: Any) -> None:
        register = counter.register_flop_formula(self.op.overloadpacket, get_raw=True)
        register(lambda *args, out_val: flops(*args[:-1]))

    def _checked(self, tensors: Tensors, options: Options, backend: str) -> Options:
        if not isinstance(backend, str) or backend != AUTO:
            candidates(self.table, backend)
        return self._check(*tensors, *options)

    def _bind(
        self, tensors: Tensors, options: Options, backend: str, sms: int = 0
    ) -> Callable[..., Any]:
        problem = self.describe(tensors, options, backend)
        if sms:
            problem = replace(problem, gpu=replace(gpu(problem), sm_count=sms))
        row = choose(self.table, backend, problem)
        if (plan := row.plan(problem)) is None:
            checked = self._check(*tensors, *options)
            plan = lift(partial, _run_reference, self._reference, checked)
        run = plan.bind() if isinstance(plan, Plan) else plan
        if isinstance(plan, Plan) and plan.needs_many_sms and (half := gpu(problem).sm_count // 2):
            run = lift(partial, self._run_or_replan, run, half, options, backend)
        for i in self._written:
            in_place = self._in_place and i == self._written[-1]
            run = writing_out(run, self._tensor_names, tensors, i, in_place=in_place)
        return run

    def _run_or_replan(
        self, run: Callable[..., Any], sms: int, options: Options, backend: str, *tensors: Any
    ) -> Any:
        """A green context has only some of the SMs. Asking for them would slow every call."""
        try:
            return run(*tensors)
        except TooFewSmsError:
            if sms not in self._plans_by_sms:
                bind = partial(self._bind, sms=sms)
                self._plans_by_sms[sms] = PlanCache(bind, self._varying, self._setting)
        plans, call = self._plans_by_sms[sms], (tensors, options, backend)
        return (plans.find(*call) or plans.add(*call))(*tensors)

    def _bind_with_autograd(
        self, tensors: Tensors, options: Options, backend: str
    ) -> Callable[..., Any]:
        run = self._bind(tensors, options, backend)
        needs_grad = any(x is not None and x.requires_grad for x in tensors)
        if not (self._record and needs_grad and torch.is_grad_enabled()):
            return run
        rest = (*self._checked(tensors, options, backend), backend)
        return lift(partial, _with_autograd, self._record, (run, rest))

    def _run(self, *args: Any) -> Any:
        """What the dispatcher calls."""
        call = self.observed(args)
        plans = self._dispatched_plans
        if (function := plans.find(*call)) is None:
            self._checked(*call)
            function = plans.add(*call)
        return function(*call[0])

    def _run_fake(self, *args: Any) -> Any:
        if type(args[0]) in PLAIN_TYPES:  # a meta tensor, and no tracer's
            self.observed(args)
        return self._fake(*args[:-1])

    def observed(self, args: tuple[Any, ...]) -> tuple[Tensors, Options, str]:
        """Tells the observers of a call with the schema's arguments, and returns it in parts."""
        options = tuple(tuple(o) if type(o) is list else o for o in args[self._tensor_count : -1])
        call = args[: self._tensor_count], options, args[-1]
        for observe in observers:
            observe(self, *call)
        return call

    def _save_inputs(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[: self._tensor_count])
        ctx.options = inputs[self._tensor_count : -1]

    def _differentiate_reference(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = dict(enumerate(ctx.saved_tensors))
        varied = {i: x for i, x in saved.items() if x is not None and x.is_floating_point()}
        results, pull_back, *_ = torch.func.vjp(
            lambda tensors: self._reference(*(saved | tensors).values(), *ctx.options), varied
        )
        if isinstance(grads[0], list):  # how the dispatcher passes those of a `Tensor[]`
            grads = tuple(grads[0])
        (found,) = pull_back(grads if isinstance(results, tuple) else grads[0])
        return (*map(found.get, saved), *[None] * (len(ctx.options) + 1))

    def _dispatch(self, tensors: Tensors, options: Options, backend: str) -> Any:
        if is_jit_tracing():
            return jit_trace.record(self.op, self._checked, tensors, options, backend)
        options = self._checked(tensors, options, backend)
        if is_exporting() and torch.onnx.is_in_onnx_export():
            return self._reference(*tensors, *options)
        if self._axes is not None and any(map(is_distributed, tensors)):
            from rafters.core.distributed import call_sharded

            return call_sharded(
                partial(self._call_on_shards, options, backend),
                lambda *whole: self._fake(*whole, *options),
                self._tensor_names,
                tensors,
                self._axes(*tensors, *options),
            )
        if not is_transformed():
            return self.op(*tensors, *options, backend)
        # A registered operator would drop a tangent, so only plain PyTorch serves transforms.
        if backend not in (AUTO, "torch"):
            raise ValueError(
                f"backend={backend!r} cannot run under torch.func or forward-mode "
                "differentiation. backend='auto' can"
            )
        if not is_compiling():
            self.observed((*tensors, *options, backend))
        return self._reference(*tensors, *options)

    def _call_on_shards(
        self, options: Options, backend: str, local: Tensors, shardings: dict[int, Sharding]
    ) -> Any:
        if self._with_halos is None or not shardings:
            return self.call(local, options, backend)
        return self._with_halos(partial(self.call, backend=backend), local, options, shardings)


def _run_reference(reference: Callable[..., Any], options: Options, *tensors: Any) -> Any:
    """Its results may be views, and autograd refuses a write to a view that an operator returns."""
    results = reference(*tensors, *options)
    if isinstance(results, (tuple, list)):
        return (list if type(results) is list else tuple)(x.detach() for x in results)
    return None if results is None else results.detach()


def _with_autograd(record: Callable[..., Any], pair: Any, *tensors: Any) -> Any:
    return record(*tensors, pair)


def tensor_names(schema: str) -> list[str]:
    return re.findall(r"Tensor\S* (\w+)", schema.partition("->")[0])


def _is_plain(x: torch.Tensor | None) -> bool:
    """Whether it is absent, or an ordinary tensor whose values lie in memory."""
    if x is None:
        return True
    if type(x) not in PLAIN_TYPES or x.is_neg() or x.is_nested or x.is_meta:
        return False
    try:
        return x.data_ptr() != 0  # not empty, or autograd's lazy zeros
    except RuntimeError:  # sparse or batched
        return False


def is_eager(a: Any, b: Any) -> bool:
    """Whether nothing but PyTorch's kernels and autograd would see a call on two such arguments."""
    return not (is_compiling() or is_intercepted()) and _is_plain(a) and _is_plain(b)


def is_distributed(x: torch.Tensor | None) -> bool:
    """Whether it is a DTensor, told without the import."""
    return hasattr(x, "device_mesh")


def _autograd_function(
    name: str, setup_context: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Records the operator's derivative without a trip through the dispatcher.

    It takes the tensors, then a pair: the bound plan, and the operator's other arguments. Autograd
    ignores the surplus Nones that `backward` returns for those.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        tensors, (run, rest) = inputs[:-1], inputs[-1]
        output = run(*tensors)
        setup_context(ctx, tensors + rest, output)
        return output

    return plain_function(f"rafters_{name}", forward, backward)


def forget_all_plans() -> None:
    """For whoever changes what plans depend on, such as a tuning record."""
    for operator in _operators.values():
        operator.forget_plans()


def all_operators() -> dict[str, Operator[Any]]:
    """By name. It imports every kernel package."""
    for package in pkgutil.iter_modules(rafters.__path__):
        if package.ispkg and package.name != "bench":
            importlib.import_module(f"rafters.{package.name}")
    return _operators


def backends(operator: str) -> tuple[str, ...]:
    """The full `backend=` names of an operator, such as `"softmax"`."""
    if operator not in _operators and operator not in all_operators():
        internal = ("_backward", "_out", "_dtype", "_mapped", "_wrapped", "_fused", "_statistics")
        public = sorted(name for name in _operators if not name.endswith(internal))
        raise ValueError(f"operator={operator!r} is unknown; use one of {', '.join(public)}")
    return tuple(row.name for row in _operators[operator].table)
