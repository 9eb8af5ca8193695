"""The loss on DTensors. Rows are independent. Where the classes are sharded, each process computes
the statistics of its own, and all gather those: five floats for each row."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Replicate

from rafters.core.axes import Axes, Labels, Sharding, batch_labels
from rafters.core.distributed import call_sharded
from rafters.core.operator import Operator
from rafters.softmax.loss import reference
from rafters.softmax.loss.options import Kind, Options

_OF_LOGITS = ("logits", "target", "class_weight")
_OF_A_LAYER = ("x", "weight", "target", "bias", "class_weight")


class _Gather(torch.autograd.Function):
    """Every process goes on to compute the same, so each one's gradient is already whole."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, sharding: Sharding) -> Tensor:
        ctx.sharding = sharding
        parts = own.new_empty((sharding.processes, *own.shape))
        dist.all_gather_into_tensor(parts, own[None].contiguous(), sharding.group)
        # Compiled, PyTorch 2.11 drops the gradient of a result that was written in place.
        return parts.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Select.apply(grad, ctx.sharding), None  # type: ignore[no-untyped-call]


class _Select(torch.autograd.Function):
    """The transpose of `_Gather`."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, sharding: Sharding) -> Tensor:
        ctx.sharding = sharding
        return parts[sharding.rank].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grad, ctx.sharding), None  # type: ignore[no-untyped-call]


def call(
    kind: Kind,
    results: Callable[..., tuple[Tensor, ...]],
    statistics: Operator[Any],
    inputs: tuple[Any, ...],
    checked: tuple[Any, ...],
    backend: str,
) -> tuple[Tensor, ...]:
    """`results` serves local tensors that have all the classes, and `statistics` a part of them."""
    names = _OF_LOGITS if len(inputs) == len(_OF_LOGITS) else _OF_A_LAYER
    options = Options(*checked)
    # The first one's sharding wins, and x is smaller to gather than the weight.
    order = ["weight"] * ("weight" in names) + [name for name in names if name != "weight"]
    tensors = {name: inputs[names.index(name)] for name in order}
    rows, per_row = batch_labels(tensors["target"].ndim), options._replace(reduction="none")
    labels: dict[str, Labels] = {"logits": [*rows, "classes"], "x": [*rows, None], "target": rows}
    labels |= {"weight": ["classes", None], "bias": ["classes"], "class_weight": [None]}
    count = 3 if kind == "token_logprobs" else 2 if options.reduction == "mean" else 1

    def run(own: tuple[Any, ...], shardings: dict[int, Sharding]) -> tuple[Tensor, ...]:
        local = tuple([own[order.index(name)] for name in names])
        target, weight = local[names.index("target")], local[-1]
        if shardings:
            sharding = shardings[0]
            of_part = per_row._replace(first_class=sharding.shard(sharding.rank)[0])
            part = statistics.call(local, (*of_part,), backend)
            whole = reference.merged(_Gather.apply(part, sharding), options)  # type: ignore[no-untyped-call]
            found = reference.row_results(kind, whole, target, weight, sharding.length, options)
        else:
            found = results(kind, local, (*per_row,), backend)
        if count == 2:
            return *found, reference.target_weights(target, weight, options, found[0].dtype)
        return found

    def fake(*_: Any) -> list[Tensor]:
        return [torch.empty(tensors["target"].shape, device="meta")] * count

    axes = Axes([labels[name] for name in tensors], [rows] * count, grid=["classes"])
    found = call_sharded(run, fake, [*tensors], [*tensors.values()], axes)
    if options.reduction == "none":
        return found  # type: ignore[no-any-return]
    replicated = [Replicate()] * found[0].device_mesh.ndim
    total, *denominators = [x.sum().redistribute(placements=replicated) for x in found]
    return (total / denominators[0] if denominators else total,)
