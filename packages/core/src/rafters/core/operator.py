"""`Operator`: one registration with PyTorch, and a short path around it for plain eager calls."""

import importlib
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic

import torch
from torch.compiler import is_compiling

import rafters
from rafters.core.backend import AUTO, Backend, P, Plan, candidates, choose, refusal
from rafters.core.torch_private import is_intercepted, is_transformed

MAX_PLANS = 1024
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_library = torch.library.Library("rafters", "FRAGMENT")
_operators: dict[str, "Operator[Any]"] = {}

Tensors = tuple[torch.Tensor, ...]
Options = tuple[Any, ...]


class Operator(Generic[P]):
    """`torch.ops.rafters.<name>`, whose schema lists tensors, then options, then `str backend`.

    Each callback takes the tensors and the options, without the backend:

    - `check` raises for bad arguments, and returns the options in the schema's types.
    - `describe` returns the problem that `table` is asked about.
    - `fake` returns empty results.
    - `reference` returns the results, in plain differentiable PyTorch.

    `setup_context` and `backward` are those of `torch.library.register_autograd`. An operator
    without them is differentiated through `reference`: that is how second derivatives work.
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
        setup_context: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.table = table
        self._check, self._describe, self._reference = check, describe, reference
        self._plans: dict[Hashable, Plan] = {}
        self._tensor_count = schema.partition("->")[0].count("Tensor")

        _library.define(name + schema)
        _library.impl(name, self._run_flat, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.rafters, name).default
        torch.library.register_fake(self.op, lambda *args: fake(*args[:-1]), lib=_library)
        if setup_context is None or backward is None:
            setup_context, backward = self._save_inputs, self._differentiate_reference
        torch.library.register_autograd(
            self.op, backward, setup_context=setup_context, lib=_library
        )
        self._record = _autograd_function(name, self._run_flat, setup_context, backward)
        _operators[name] = self

    def __call__(self, tensors: Tensors, options: Options, backend: str) -> Any:
        if is_transformed():
            return self._transformed(tensors, options, backend)
        if is_compiling() or is_intercepted() or (key := _key(tensors, options, backend)) is None:
            return self.op(*tensors, *self._checked(tensors, options, backend), backend)
        for tensor in tensors:
            if tensor.requires_grad and torch.is_grad_enabled():
                return self._record(*tensors, *self._checked(tensors, options, backend), backend)
        return self._run(key, tensors, options, backend)

    def select(self, tensors: Tensors, options: Options, backend: str) -> tuple[Backend[P], P]:
        """The row of the table that serves a call, and the problem it is given."""
        problem = self._describe(*tensors, *self._checked(tensors, options, backend))
        return choose(self.table, backend, problem), problem

    def refusals(self, tensors: Tensors, options: Options) -> dict[str, str | None]:
        """For each full name, why it cannot serve a call; None if it can."""
        problem = self._describe(*tensors, *self._check(*tensors, *options))
        return {row.name: refusal(row, problem) for row in self.table}

    def _checked(self, tensors: Tensors, options: Options, backend: str) -> Options:
        if not isinstance(backend, str) or backend != AUTO:
            candidates(self.table, backend)
        return self._check(*tensors, *options)

    def _run(self, key: Hashable, tensors: Tensors, options: Options, backend: str) -> Any:
        try:
            plan = self._plans[key]
        except (KeyError, TypeError):  # an unhashable option is for `check` to name
            plan = None
        if plan is None:
            row, problem = self.select(tensors, options, backend)
            plan = row.plan(problem)
            if key is not None:
                if len(self._plans) >= MAX_PLANS:
                    self._plans.clear()
                self._plans[key] = plan
        return plan(*tensors)

    def _run_flat(self, *args: Any) -> Any:
        tensors, options = args[: self._tensor_count], args[self._tensor_count : -1]
        return self._run(_key(tensors, options, args[-1]), tensors, options, args[-1])

    def _save_inputs(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[: self._tensor_count])
        ctx.options = inputs[self._tensor_count : -1]

    def _differentiate_reference(self, ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        _, pull_back, *_ = torch.func.vjp(
            lambda *tensors: self._reference(*tensors, *ctx.options), *ctx.saved_tensors
        )
        return (*pull_back(grad), *[None] * (len(ctx.options) + 1))

    def _transformed(self, tensors: Tensors, options: Options, backend: str) -> Any:
        """A registered operator would drop a tangent, so only plain PyTorch serves transforms."""
        options = self._checked(tensors, options, backend)
        if backend not in (AUTO, "torch"):
            raise ValueError(
                f"backend={backend!r} cannot run under torch.func or forward-mode "
                "differentiation. backend='auto' can"
            )
        return self._reference(*tensors, *options)


def _key(tensors: Tensors, options: Options, backend: str) -> Hashable:
    """What a plan depends on. None unless all tensors are plain, with their values in memory."""
    # The options' types are part of it because 1.0 == 1, and only one of them is a valid axis.
    key = (backend, options, *map(type, options))
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or x.is_neg():
            return None
        try:
            address = x.data_ptr()
            key += (x.shape, x.stride(), x.dtype, x.device, address % 16)
        except RuntimeError:  # sparse, nested or batched
            return None
        if not address:  # empty, meta, or autograd's lazy zeros
            return None
    return key


def _autograd_function(
    name: str,
    run: Callable[..., Any],
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """The operator's own derivative, recorded without a trip through the dispatcher."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"rafters_{name}", (torch.autograd.Function,), methods)
    return function.apply  # type: ignore[no-any-return]


def backends(operator: str) -> tuple[str, ...]:
    """The full `backend=` names of an operator, such as `"softmax"`."""
    if operator not in _operators:
        for package in pkgutil.iter_modules(rafters.__path__):
            if package.ispkg and package.name != "bench":
                importlib.import_module(f"rafters.{package.name}")
    if operator not in _operators:
        public = sorted(name for name in _operators if not name.endswith("_backward"))
        raise ValueError(f"operator={operator!r} is unknown; use one of {', '.join(public)}")
    return tuple(row.name for row in _operators[operator].table)
