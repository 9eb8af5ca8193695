"""`natten.flops`: handles for fvcore's counter, which reads a `torch.jit` trace.

fvcore counts multiply-adds, where `FlopCounterMode` counts two operations for each. Importing this
module makes the handles fvcore's defaults, since some callers list them under NATTEN's own nodes.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from math import prod
from typing import Any

from rafters.attention.checks import per_axis
from rafters.attention.compat.naming import RANKS
from rafters.attention.window import count_pairs
from rafters.core.imports import after_import

_Shape = Sequence[int]
_Values = Sequence[Any]  # of the trace's graph

has_fvcore = importlib.util.find_spec("fvcore") is not None


def qk_rpb_flop(inputs: _Values, outputs: _Values) -> int:
    return prod(_shape(outputs[0])) * _shape(inputs[0])[-1]


def av_flop(inputs: _Values, outputs: _Values) -> int:
    return prod(_shape(inputs[0])) * _shape(outputs[0])[-1]


def _fused_flop(inputs: _Values, outputs: _Values) -> int:
    """A dilation that comes from sizes counts as one with which the window fits."""
    q, _, v, _, _, extra_k, _, size, _, dilation, *_ = inputs
    batches, *grid, heads, dim = _shape(q)
    dilations = (step.toIValue() or 1 for step in dilation.node().inputs())
    pairs = prod(map(count_pairs, grid, map(_number, size.node().inputs()), dilations))
    pairs += 0 if extra_k.node().mustBeNone() else prod(grid) * _shape(extra_k)[1]
    return batches * heads * pairs * (dim + _shape(v)[-1])


def _shape(value: Any) -> list[int]:
    return list(value.type().sizes())


def _number(value: Any) -> int:
    if (number := value.toIValue()) is None:
        raise ValueError("fvcore cannot count a kernel_size that comes from a size; pass int(size)")
    return int(number)


_BY_SUFFIX = {"": _fused_flop, "_wrapped": _fused_flop, "_qk": qk_rpb_flop, "_av": av_flop}
_HANDLES = {f"rafters::na{rank}d{x}": handle for rank in RANKS for x, handle in _BY_SUFFIX.items()}
after_import("fvcore.nn.flop_count", lambda module: module._DEFAULT_SUPPORTED_OPS.update(_HANDLES))


def add_natten_handle(flop_ctr: Any) -> Any:
    return flop_ctr.set_op_handle(**_HANDLES)


def get_flops(model: Any, input: Any, disable_warnings: bool = False) -> Any:
    counter = importlib.import_module("fvcore.nn").FlopCountAnalysis(model, input)
    return add_natten_handle(counter).unsupported_ops_warnings(not disable_warnings).total()


def na_av_flop_count(
    a_shape: _Shape, v_shape: _Shape, kernel_size: Any, dilation: Any, is_causal: Any,
    is_heads_last: bool, return_macs: bool = False,
) -> int:  # fmt: skip
    keys: int = prod(per_axis("kernel_size", kernel_size, len(v_shape) - 3))
    return prod(v_shape) * keys * (1 if return_macs else 2)


def na_qk_flop_count(
    q_shape: _Shape, k_shape: _Shape, kernel_size: Any, dilation: Any, is_causal: Any,
    is_heads_last: bool, return_macs: bool = False,
) -> int:  # fmt: skip
    return na_av_flop_count((), q_shape, kernel_size, 1, False, is_heads_last, return_macs)


def fna_flop_count(
    q_shape: _Shape, k_shape: _Shape, v_shape: _Shape, kernel_size: Any, dilation: Any,
    is_causal: Any, is_heads_last: bool, return_macs: bool = False,
) -> int:  # fmt: skip
    rest = (kernel_size, dilation, is_causal, is_heads_last, return_macs)
    return na_qk_flop_count(q_shape, k_shape, *rest) + na_av_flop_count((), v_shape, *rest)
