"""The operators on a linear layer, and their derivatives.

`linear_cross_entropy` and `linear_token_logprobs` return each row's statistics, from which their
functions compute the results. `linear_cross_entropy_fused` returns a sum or a mean, and with it
the gradients for an upstream gradient of 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rafters.core.autocast import without_autocast
from rafters.core.backend import AUTO, Backend, BaseProblem, choose
from rafters.core.device import gpu_of
from rafters.core.inspection import planned_gpu
from rafters.core.layout import TensorSpec
from rafters.core.operator import Operator, observers, tensor_names
from rafters.core.precision import accumulator_dtype
from rafters.core.symbolic import lift
from rafters.core.tracing import PLAIN_TYPES
from rafters.softmax.loss import checks, dispatch, reference
from rafters.softmax.loss.cuda import wgmma
from rafters.softmax.loss.linear import epilogue, products
from rafters.softmax.loss.linear.pieces import Sizes
from rafters.softmax.loss.options import LAYER_SCHEMA, SCHEMA, STATISTICS, Kind, Options
from rafters.softmax.loss.rescale import rescaled

_COUNT, _OPTIONS = 5, len(Options._fields)


@dataclass(frozen=True)
class Problem(BaseProblem):
    options: tuple[Any, ...]
    rows: int
    weight: TensorSpec


def _layer(backend: str, *arguments: Any) -> products.Layer:
    (x, weight, target, bias, class_weight), options = arguments[:_COUNT], arguments[_COUNT:]
    x = x.reshape(target.numel(), x.shape[-1])
    return products.Layer(
        x, weight, target.flatten(), bias, class_weight, Options(*options), backend
    )


def _with_rows_of(x: Tensor, flat: Tensor) -> Tensor:
    """No view, which a caller could not write to."""
    return flat.view(*x.shape[:-1], flat.shape[-1]).detach() if flat.ndim == 2 else flat


def _statistics(backend: str, *arguments: Any) -> Tensor:
    return _with_rows_of(arguments[0], products.statistics(_layer(backend, *arguments)))


def _gradients(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    rows, grad = (x.reshape(-1, STATISTICS) for x in arguments[_COUNT : _COUNT + 2])
    layer = _layer(backend, *arguments[:_COUNT], *arguments[_COUNT + 2 : -1])
    dx, *rest = products.gradients(layer, rows, grad, arguments[-1])
    return _with_rows_of(arguments[0], dx), *rest


def _fused(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    loss, dx, *rest = products.loss_and_gradients(_layer(backend, *arguments[:-1]), arguments[-1])
    return loss, _with_rows_of(arguments[0], dx), *rest


def _whole_statistics(
    x: Tensor, weight: Tensor, target: Tensor, *rest: Any, **given: Any
) -> Tensor:
    """The definition, which holds all the logits."""
    bias, class_weight, options = *rest[:2], Options(*rest[2:])
    x = torch.where(reference.is_counted(target, options)[..., None], x, 0)
    with without_autocast(x):
        return reference.statistics(linear(x, weight, bias), target, class_weight, options, **given)


def _whole_loss(x: Tensor, weight: Tensor, target: Tensor, *rest: Any) -> Tensor:
    rows, options = _whole_statistics(x, weight, target, *rest), Options(*rest[2:])
    losses = reference.row_results("cross_entropy", rows, target, rest[1], weight.shape[0], options)
    return reference.reduced(losses[0], target, rest[1], options)[0]


def _pull_back(
    function: Callable[..., Tensor], arguments: Sequence[Any], grad: Tensor, needs: Sequence[bool]
) -> tuple[Tensor, ...]:
    x, weight, target, bias, *rest = arguments

    def result(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return function(x, weight, target, bias, *rest)

    found = torch.func.vjp(result, x, weight, *[bias] * (bias is not None))[1](grad)
    return tuple([found[i] if need else x.new_empty(0) for i, need in enumerate(needs)])


def _whole_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    rows, grad, *options, needs = arguments[_COUNT:]
    function = partial(_whole_statistics, row_max=rows[..., 0].detach())
    return _pull_back(function, (*arguments[:_COUNT], *options), grad, needs)


def _whole_fused(*arguments: Any) -> tuple[Tensor, ...]:
    loss = _whole_loss(*arguments[:-1])
    return loss, *_pull_back(_whole_loss, arguments[:-1], torch.ones_like(loss), arguments[-1])


def _empty(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=accumulator_dtype(x))


def _empty_gradients(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), rest[-1], strict=True)
    return tuple([x.new_empty(shape if need else 0) for shape, need in shapes])


def _product_flops(x: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * x.numel() * weight.shape[0]


def _all_flops(*arguments: Any) -> int:
    return _product_flops(*arguments) * (1 + sum(map(bool, arguments[-1][:2])))


def _needs_no_copy(problem: Problem) -> bool:
    return wgmma.is_mappable(problem.weight)


def _needs_no_copy_or_chunks(problem: Problem) -> bool:
    """Chunks of rows, which go through cuBLAS, save a product."""
    (classes, features), dtype = problem.weight.shape, problem.weight.dtype
    sizes = Sizes(problem.rows, features, classes, dtype.itemsize)
    return _needs_no_copy(problem) and not lift(Sizes.has_chunks, sizes, problem.options[-1][1])


def _register(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    prefers_own_product: Callable[[Problem], bool] = _needs_no_copy,
    **rest: Any,
) -> Operator[Problem]:
    """Each row of its table runs the steps of products.py, with that row's kernels."""
    count = len(tensor_names(schema))

    def describe(x: Tensor, *others: Any) -> Problem:
        dtypes = [t.dtype for t in (x, others[3]) if t is not None]
        found = {"device": x.device, "gpu": gpu_of(x.device), "inputs": (), "results": ()}
        given = others[count - 1 :], others[1].numel(), TensorSpec.of("weight", others[0])
        return Problem(*given, dtypes=dtypes, empty=False, **found)  # type: ignore[arg-type]

    def plan(backend: str, problem: Problem) -> Callable[..., Any]:
        def call(*tensors: Any) -> Any:
            with without_autocast(tensors[0]), torch.no_grad():
                return run(backend, *tensors, *problem.options)

        return call

    def fake_or_planned(x: Tensor, *others: Any) -> Any:
        """`precompile` must see the calls on the pieces."""
        if not observers or type(x) not in PLAIN_TYPES:
            return fake(x, *others)
        problem = replace(describe(x, *others), gpu=planned_gpu(x))
        return run(choose(table, AUTO, problem).name, x, *others)

    table = [
        Backend(
            epilogue.KERNEL,
            partial(plan, epilogue.KERNEL),
            lambda problem: wgmma.refusal(problem, problem.weight),
            prefers_own_product,
        ),
        *(Backend(row.name, partial(plan, row.name)) for row in dispatch.TABLE),
    ]
    return Operator(name, schema, table=table, describe=describe, fake=fake_or_planned, **rest)


def needed(tensors: Sequence[Any]) -> tuple[bool, ...]:
    """Of what goes with each of the operators' inputs, that of x, the weight and the bias."""
    return tensors[0], tensors[1], tensors[3]


def _for_inputs(gradients: Sequence[Tensor], needs: Sequence[bool], others: int) -> tuple[Any, ...]:
    dx, dweight, dbias = (x if need else None for x, need in zip(gradients, needs, strict=True))
    return dx, dweight, None, dbias, *[None] * (_OPTIONS + others)


def _check_with_needs(*arguments: Any) -> tuple[Any, ...]:
    return *checks.check_linear("cross_entropy", *arguments[:-1]), tuple(arguments[-1])


def _check_backward(*arguments: Any) -> tuple[Any, ...]:
    checked = _check_with_needs(*arguments[:_COUNT], *arguments[_COUNT + 2 :])
    rows, grad = arguments[_COUNT : _COUNT + 2]
    checks.check_statistics(arguments[0], arguments[2], statistics=rows, grad=grad)
    return checked


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_COUNT], output)
    ctx.options, ctx.backend = inputs[_COUNT:-1], inputs[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (*inputs, rows), needs = ctx.saved_tensors, needed(ctx.needs_input_grad)
    found = _BACKWARD.call((*inputs, rows.detach(), grad), (*ctx.options, needs), ctx.backend)
    return _for_inputs(found, needs, others=2)


def _save_fused(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:_COUNT], *output[1:])
    ctx.set_materialize_grads(False)
    ctx.options, ctx.backend = inputs[_COUNT:-2], inputs[-1]


def _backward_fused(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    saved, needs = ctx.saved_tensors, needed(ctx.needs_input_grad)
    if grad is None:
        return _for_inputs(saved[_COUNT:], [False] * 3, others=3)
    if torch.is_grad_enabled():  # for a second derivative
        found = _pull_back(_whole_loss, (*saved[:_COUNT], *ctx.options), grad, needs)
    else:
        found = tuple([rescaled(x, grad, ctx.backend) for x in saved[_COUNT:]])
    return _for_inputs(found, needs, others=3)


_BACKWARD = _register(
    "linear_statistics_backward",
    f"({LAYER_SCHEMA}, Tensor statistics, Tensor grad, {SCHEMA}, bool[] needs, str backend) "
    "-> (Tensor, Tensor, Tensor)",
    _gradients,
    _empty_gradients,
    check=_check_backward,
    reference=_whole_gradients,
    flops=_all_flops,
)
_KINDS: tuple[Kind, ...] = ("cross_entropy", "token_logprobs")
FORWARD = {
    kind: _register(
        f"linear_{kind}",
        f"({LAYER_SCHEMA}, {SCHEMA}, str backend) -> Tensor",
        _statistics,
        lambda x, *_: _empty(x, *x.shape[:-1], STATISTICS),
        check=partial(checks.check_linear, kind),
        reference=_whole_statistics,
        flops=_product_flops,
        setup_context=_save,
        backward=_backward,
    )
    for kind in _KINDS
}
FUSED = _register(
    "linear_cross_entropy_fused",
    f"({LAYER_SCHEMA}, {SCHEMA}, bool[] needs, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
    _fused,
    lambda x, *rest: (_empty(x), *_empty_gradients(x, *rest)),
    _needs_no_copy_or_chunks,
    check=_check_with_needs,
    reference=_whole_fused,
    flops=_all_flops,
    setup_context=_save_fused,
    backward=_backward_fused,
)
