"""`nn.Linear` on our kernels."""

import torch
from torch import Tensor, nn

from rafters.core.backend import AUTO
from rafters.core.checks import FLOAT_DTYPES
from rafters.core.operator import is_distributed
from rafters.linalg.matmul.linear import linear


class Linear(nn.Linear):
    """An `nn.Linear` that calls `linear`. Its attributes `precision` and `backend` are that
    function's arguments, and can be set on a layer or on the class."""

    precision = "fp32"
    backend = AUTO

    def forward(self, input: Tensor) -> Tensor:
        if not _is_dense_float(input):
            return super().forward(input)
        return linear(input, self.weight, self.bias, precision=self.precision, backend=self.backend)


def replace_linears(model: nn.Module) -> int:
    """Makes each `nn.Linear` in `model` a `Linear`, in place, and returns how many there were.

    The layers stay the same objects, with their parameters, hooks and state-dict keys. Subclasses
    of `nn.Linear` are left alone, and so are layers whose weight has its own `F.linear`, as
    quantised tensors do.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [x for x in model.modules() if type(x) is nn.Linear and _is_ordinary(x.weight)]
    for layer in layers:
        layer.__class__ = Linear
    return len(layers)


def _is_dense_float(x: object) -> bool:
    """`nn.Linear` also takes nested, sparse and complex tensors, and `torch.fx`'s proxies."""
    if not isinstance(x, Tensor):
        return False
    return x.dtype in FLOAT_DTYPES and not x.is_nested and x.layout == torch.strided


def _is_ordinary(weight: Tensor) -> bool:
    is_known = type(weight) in (nn.Parameter, Tensor) or is_distributed(weight)
    return is_known and _is_dense_float(weight)
