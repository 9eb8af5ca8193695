"""What a call computes, in terms that all three functions share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rafters.core.integers import is_power_of_two, log2, next_power_of_two
from rafters.core.symbolic import lift
from rafters.linalg.hadamard.matrices import default_order, is_known

LEAST_AMAX = 1e-4
CODE_LIMITS = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
_LARGEST_BASE = 32_768
LARGEST_TENSOR_BASE = 192  # every GPU multiplies by it on the tensor cores
_ORDINARY_SCALES = (2.0**-80, 2.0**80)


@dataclass(frozen=True)
class Transform:
    """Each block of `size` columns becomes `scale * kron(base, Sylvester) @ (signs * block)`.

    A row that is shorter than its one block is padded with zeros, and cut back.
    """

    size: int
    scale: float
    order: int | None = None
    """Of the base, if there is one."""
    inverse: bool = False
    """The matrix is transposed, and the signs come last."""

    @property
    def bits(self) -> int:
        """Sylvester's matrix has order 2^bits."""
        return log2(self.size // (self.order or 1))

    @property
    def extreme(self) -> bool:
        """Whether its factors may lie beyond float32."""
        return self.scale != 0 and not _ORDINARY_SCALES[0] <= abs(self.scale) <= _ORDINARY_SCALES[1]

    def factors(self, dtype: torch.dtype) -> tuple[float, float]:
        """The scale as two factors: a power of two for before the sums, and the rest for after.

        Sums of float16 cannot overflow float32. bfloat16 leaves enough spare bits to be divided
        by the number of terms first, so neither can its sums. The wider types have none: their
        sums shrink only as the results do, and overflow only if some result of the block does.
        """
        if dtype == torch.float16:
            before = 1.0
        elif (dtype == torch.bfloat16 and not self.extreme) or self.scale == 0:
            before = 1 / next_power_of_two(self.size)
        else:
            before = min(math.ldexp(0.5, math.frexp(self.scale)[1]), 1.0)
            if self.order:  # its partial sums can be sqrt(order) times the largest result
                before /= next_power_of_two(math.ceil(self.order**0.5))
        return before, self.scale / before


@dataclass(frozen=True)
class Quantizer:
    group_size: int
    dtype: torch.dtype
    pow2_scale: bool

    @property
    def limit(self) -> float:
        return CODE_LIMITS[self.dtype]


class Call(NamedTuple):
    tensors: Mapping[str, Any]
    """In the order of the operator's arguments: x, and some of signs, base and out."""
    transform: Transform
    quantizer: Quantizer | None = None


def padded_transform(width: int, scale: float) -> Transform:
    return Transform(next_power_of_two(lift(int, width)), scale)


def rotation(width: int, block_size: int | None, base: Tensor | None, inverse: bool) -> Transform:
    """Raises if no matrix fits. It takes real sizes, so a traced call meets it when it runs."""
    if block_size is None and width == 0:
        return Transform(1, 1.0)
    size = int(width if block_size is None else block_size)
    subject = f"x has width {size}" if block_size is None else f"block_size={size}"
    if base is not None:
        order = int(base.shape[0])
        if order > _LARGEST_BASE:
            raise ValueError(f"base has order {order}; use one of up to {_LARGEST_BASE}")
        if order > 2 and order % 4:
            raise ValueError(f"base has order {order}; a Hadamard matrix has 1, 2 or 4 * k rows")
        if size % order or not is_power_of_two(size // order):
            fitting = default_order(size)
            or_else = f", or a base of order {fitting}" if size % fitting == 0 else ""
            raise ValueError(
                f"base has order {order}, and {subject}, which is not {order} times a power of "
                f"two; use a block_size that is{or_else}"
            )
        return Transform(size, size**-0.5, order, inverse)
    order = default_order(size)
    if not _has_matrix(size, _LARGEST_BASE):
        fault = "for which no Hadamard matrix is known; pass a base of your own, or"
        if order > _LARGEST_BASE and size % order == 0:
            fault = f"which needs a base of order {order}, over the limit of {_LARGEST_BASE}; pass"
        sizes = ", ".join(map(str, _cheap_block_sizes(int(width))))
        raise ValueError(f"{subject}, {fault} one of these as block_size: {sizes}")
    return Transform(size, size**-0.5, order if order > 1 else None, inverse)


def _has_matrix(size: int, largest_base: int) -> bool:
    order = default_order(size)
    return order <= largest_base and size % order == 0 and is_known(order)


def _cheap_block_sizes(width: int) -> list[int]:
    odd_parts = range(1, LARGEST_TENSOR_BASE // 4 + 1, 2)
    sizes = {odd << bits for odd in odd_parts for bits in range(width.bit_length())}
    return sorted(n for n in sizes if width % n == 0 and _has_matrix(n, LARGEST_TENSOR_BASE)) or [1]
