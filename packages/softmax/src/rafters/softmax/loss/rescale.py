"""Applies the upstream gradient to gradients that the forward has computed."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rafters.core.arguments import i64
from rafters.core.backend import AUTO, TORCH, BaseProblem, family_of, gpu, kernel_row
from rafters.core.checks import check_beside
from rafters.core.device import gpu_of
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.operator import Operator, is_eager
from rafters.core.precision import accumulator_dtype
from rafters.core.symbolic import lift
from rafters.core.torch_private import is_graph_retained

_THREADS, _BLOCKS_PER_SM = 512, 16


@dataclass(frozen=True)
class Problem(BaseProblem):
    x: TensorSpec
    factor: TensorSpec


def cuda_or_torch(backend: str) -> str:
    """For a step of the loss that has no Triton kernel."""
    return AUTO if family_of(backend) in (AUTO, "cuda") else "torch"


def rescaled(x: Tensor, factor: Tensor, backend: str) -> Tensor:
    """In place, unless another backward may follow, or a compiler plans the memory."""
    is_plain = is_eager(x, factor) or (x.is_meta and type(x) is Tensor)
    if is_plain and not is_graph_retained() and not torch.is_grad_enabled():
        _RESCALE.call((factor, (x := x.detach().contiguous()).view(-1)), (), cuda_or_torch(backend))
        return x
    return torch.mul(x, factor.view(1)).to(x.dtype)


def _check(factor: Tensor, out: Tensor) -> tuple[()]:
    check_beside("factor", factor, (), [accumulator_dtype(out)], ("out", out))
    return ()


def _describe(factor: Tensor, out: Tensor) -> Problem:
    return Problem(
        TensorSpec.of("out", out),
        TensorSpec.of("factor", factor),
        device=out.device,
        gpu=gpu_of(out.device),
        inputs=["factor", "out"],
        results=[],
        dtypes=[out.dtype],
        empty=out.numel() == 0,
    )


def _refusal(problem: Problem) -> str | None:
    is_served = problem.x.strides == (1,) and problem.x.misalignment == 0
    return None if is_served else "it needs a contiguous, aligned vector"


def _launches(problem: Problem) -> list[CudaLaunch]:
    (count,), most = problem.x.shape, _BLOCKS_PER_SM * gpu(problem).sm_count
    launch = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("cuda") / "rescale.cu",
        "loss_rescale",
        {"T": problem.x.dtype},
        {"x": problem.x, "factor": problem.factor},
        i64(count=count),
        blocks=lift(min, ceil_div(count * problem.x.dtype.itemsize, 16 * _THREADS), most),
        threads=_THREADS,
    )
    return [launch]


def _in_torch(factor: Tensor, out: Tensor) -> None:
    out.mul_(factor.view(1))  # without an axis, the factor would be rounded to the dtype of `out`


_RESCALE = Operator(
    "rescale_gradient_out",
    "(Tensor factor, Tensor(a!) out, str backend) -> ()",
    table=(kernel_row("cuda.rescale", _launches, _refusal), TORCH),
    check=_check,
    describe=_describe,
    fake=lambda *_: None,
    reference=_in_torch,
)
