"""What a launcher knows about an unfused call.

Its operands are seen heads last, as the fused call's are, and are named by their role: `q` has a
row for each query, `k` and `extra_k` one for each key, and `attn` has each query's slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from rafters.attention import problem as fused
from rafters.attention.problem import base_fields, gradients_of, specs_of, windows_of
from rafters.attention.window import Window
from rafters.core.layout import TensorSpec

QK_INPUTS = ("q", "k", "rpb", "extra_k")
QK_BACKWARD_INPUTS = (*QK_INPUTS, "attn")
AV_INPUTS = ("attn", "k", "extra_k")
AV_BACKWARD_INPUTS = (*AV_INPUTS, "q")


@dataclass(frozen=True)
class Problem(fused.Problem):
    @property
    def heads(self) -> int:
        return self.key_heads

    @property
    def value_dim(self) -> int:
        return self.dim

    @property
    def slots(self) -> int:
        return prod(w.size for w in self.windows) + self.extra_keys


def unstrided_windows(
    grid: Sequence[int], size: Sequence[int], dilation: Sequence[int], causal: Sequence[bool]
) -> tuple[Window, ...]:
    return windows_of(grid, size, (1,) * len(grid), dilation, causal)


def _heads_last(x: Any) -> Any:
    if x is None or x.name.endswith("rpb"):
        return x
    shape, strides = ((b, *grid, h, d) for b, h, *grid, d in (x.shape, x.strides))
    return replace(x, shape=shape, strides=strides)


def describe(names: Sequence[str], *arguments: Any) -> Problem:
    """From the checked arguments of any of the four operators."""
    x, key, options = specs_of(names, arguments), arguments[1], arguments[len(names) :]
    windows = unstrided_windows(key.shape[2:-1], *options[:3])
    slots = prod(options[0]) + (x["extra_k"].shape[2] if x["extra_k"] else 0)
    is_scores = names in (QK_INPUTS, AV_BACKWARD_INPUTS)
    results = [
        TensorSpec.contiguous(
            "out", key.dtype, (*key.shape[:-1], slots if is_scores else key.shape[-1])
        )
    ]
    if names in (QK_BACKWARD_INPUTS, AV_BACKWARD_INPUTS):
        needs_drpb = names == QK_BACKWARD_INPUTS and options[3]
        results += gradients_of(x["k"], x["extra_k"], x["rpb"] if needs_drpb else None)
    operands = {name: _heads_last(spec) for name, spec in x.items()}
    outputs = {spec.name: _heads_last(spec) for spec in results}
    fields = base_fields(names, *arguments)
    return Problem(
        operands, outputs, windows, 1.0, results=results, empty=key.numel() == 0, **fields
    )
