"""What a launcher knows about an unfused call.

Its operands are seen heads last, as the fused call's are, and are named by their role: `q` has a
row for each query, `k` and `more_k` one for each key, and `attn` has each query's slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from rafters.attention import problem as fused
from rafters.attention.problem import Operand, windows_of
from rafters.attention.window import Window
from rafters.core.device import gpu_of

QK_INPUTS = ("q", "k", "rpb", "more_k")
QK_BACKWARD_INPUTS = (*QK_INPUTS, "attn")
AV_INPUTS = ("attn", "k", "more_k")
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
    def needs_drpb(self) -> bool:
        return bool(self.options[3])

    @property
    def slots(self) -> int:
        return prod(w.size for w in self.windows) + self.additional

    @property
    def empty(self) -> bool:
        return prod(self["k"].shape) == 0


def unstrided_windows(
    grid: Sequence[int], size: Sequence[int], dilation: Sequence[int], causal: Sequence[bool]
) -> tuple[Window, ...]:
    return windows_of(grid, size, (1,) * len(grid), dilation, causal)


def _heads_last(x: Operand) -> Operand:
    shape, strides = ((b, *grid, h, d) for b, h, *grid, d in (x.shape, x.strides))
    return replace(x, shape=shape, strides=strides)


def describe(names: Sequence[str], *arguments: Any) -> Problem:
    """From the checked arguments of any of the four operators."""
    operands = {
        name: None if x is None else Operand.of(x) if name == "rpb" else _heads_last(Operand.of(x))
        for name, x in zip(names, arguments, strict=False)
    }
    key, options = arguments[1], arguments[len(names) :]
    windows = unstrided_windows(key.shape[2:-1], *options[:3])
    return Problem(operands, options, windows, 1.0, key.device, gpu_of(key.device))
