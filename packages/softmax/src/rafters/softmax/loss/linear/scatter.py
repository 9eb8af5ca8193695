"""Adds multiples of the rows of `x` to the rows of the weight's gradient for their classes."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rafters.core.arguments import i64
from rafters.core.backend import TORCH, BaseProblem, gpu, kernel_row
from rafters.core.checks import check_beside
from rafters.core.device import gpu_of
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.operator import Operator
from rafters.softmax.loss.linear.pieces import Sizes
from rafters.softmax.loss.rescale import cuda_or_torch

_INPUTS = ("x", "factors", "classes", "order", "out")
_THREADS, _COLUMNS = 128, 8  # of a block, and of a thread


@dataclass(frozen=True)
class Problem(BaseProblem):
    tensors: dict[str, TensorSpec]


def scatter_add(out: Tensor, classes: Tensor, factors: Tensor, x: Tensor, backend: str) -> None:
    """`out[classes[i]] += factors[i] * x[i]`, summed in float32 in a fixed order, and rounded once.
    The classes are in range. A factor of 0 adds nothing, whatever its row holds."""
    _SCATTER.call((x, factors, *classes.sort(stable=True), out), (), cuda_or_torch(backend))


def _check(x: Tensor, factors: Tensor, classes: Tensor, order: Tensor, out: Tensor) -> tuple[()]:
    for name, own, shape, dtype in (
        ("factors", factors, x.shape[:1], x.dtype),
        ("classes", classes, x.shape[:1], torch.int64),
        ("order", order, x.shape[:1], torch.int64),
        ("out", out, (out.shape[0], x.shape[1]), x.dtype),
    ):
        check_beside(name, own, shape, [dtype], ("x", x))
    return ()


def _describe(x: Tensor, *others: Tensor) -> Problem:
    return Problem(
        {name: TensorSpec.of(name, t) for name, t in zip(_INPUTS, (x, *others), strict=True)},
        device=x.device,
        gpu=gpu_of(x.device),
        inputs=_INPUTS,
        results=[],
        dtypes=[x.dtype],
        empty=x.numel() == 0,
    )


def _refusal(problem: Problem) -> str | None:
    is_served = all(problem.tensors[name].is_contiguous for name in _INPUTS[1:])
    return None if is_served else "it needs all but x contiguous"


def _launches(problem: Problem) -> list[CudaLaunch]:
    x = problem.tensors["x"]
    rows, features = x.shape
    launch = CudaLaunch(
        gpu(problem),
        Path(__file__).parents[1] / "cuda" / "scatter.cu",
        "loss_scatter",
        {"T": x.dtype, "THREADS": _THREADS, "COLUMNS": _COLUMNS},
        problem.tensors,
        i64(rows=rows, features=features, x_strides=x.strides),
        blocks=rows * ceil_div(features, _THREADS * _COLUMNS),
        threads=_THREADS,
    )
    return [launch]


def _in_torch(x: Tensor, factors: Tensor, classes: Tensor, order: Tensor, out: Tensor) -> None:
    # A bag for each row, of which the last of each class holds all of that class.
    starts = torch.searchsorted(classes, classes)
    own_bag, weights = torch.searchsorted(classes, classes, right=True) - 1, factors[order].float()
    for span in Sizes(x.shape[0], x.shape[1], len(out), x.itemsize).feature_spans():
        counted = x[:, span].float().masked_fill(factors[:, None] == 0, 0)
        sums = embedding_bag(order, counted, starts, mode="sum", per_sample_weights=weights)
        out[classes, span] = out[classes, span].add_(sums[own_bag])


_SCATTER = Operator(
    "scatter_gradient_out",
    "(Tensor x, Tensor factors, Tensor classes, Tensor order, Tensor(a!) out, str backend) -> ()",
    table=(kernel_row("cuda.scatter", _launches, _refusal), TORCH),
    check=_check,
    describe=_describe,
    fake=lambda *_: None,
    reference=_in_torch,
)
