"""The kernels' structured arguments. On the device, each field is a Triton value."""

from typing import Any, NamedTuple

from rafters.attention.window import Window
from rafters.core.integers import ceil_div
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import Constant, Integer

_NARROW_SPAN = 2**30  # leaves room for a step past the end


class Divisor(NamedTuple):
    """`x // number == x * multiplier >> shift` for 0 <= x < 2^31 (Granlund and Montgomery)."""

    number: Any
    multiplier: Any
    shift: Any


class Axis(NamedTuple):
    length: Any
    size: Any
    stride: Divisor
    dilation: Divisor
    causal: Any
    wrap: Any
    is_clipped: Any
    tile_count: Divisor
    """Tiles along the axis, in all of its groups."""


class Heads(NamedTuple):
    """A program's index is read as (batch, outer head, tile along each axis, inner head)."""

    outer: Divisor
    inner: Divisor
    gqa_group: Divisor
    """Query heads per key head."""


class Layout(NamedTuple):
    """Strides, in elements."""

    batch: Any
    axes: tuple[Any, ...]
    head: Any
    channel: Any


def divisor(number: int) -> Divisor:
    shift = 31 + (number - 1).bit_length()
    return Divisor(Integer(number), ceil_div(1 << shift, number), Integer(shift))


def option_divisor(number: int) -> Divisor:
    """For what is mostly 1 and does not follow the grid's size: 1 gets a variant of its own."""
    return Divisor(Constant(1), Constant(1), Constant(0)) if number == 1 else divisor(number)


def tile_count(window: Window, tile: int) -> int:
    return window.dilation * window.tiles(tile)


def axis(window: Window, tile: int) -> Axis:
    return Axis(
        length=Integer(window.length),
        size=Integer(window.size),
        stride=option_divisor(window.stride),
        dilation=option_divisor(window.dilation),
        causal=Constant(int(window.causal)),
        wrap=Constant(int(window.wrap)),
        is_clipped=Constant(int(window.is_clipped)),
        tile_count=divisor(tile_count(window, tile)),
    )


def layout(operand: TensorSpec | None) -> Layout | None:
    """Of `[B, *grid, H, D]`. Offsets within one head of one image take 32 bits if they fit."""
    if operand is None:
        return None
    batch, *axes, head, channel = operand.steps
    *grid, _, width = operand.shape[1:]
    span = sum(size * stride for size, stride in zip([*grid, width], [*axes, channel], strict=True))
    bits = 32 if span < _NARROW_SPAN else 64
    pack = 16 // operand.dtype.itemsize if operand.has_packed_rows else 1
    return Layout(
        batch=Integer(batch, 64, pack),
        axes=tuple(Integer(stride, bits, pack) for stride in axes),
        head=Integer(head, 64, pack),
        channel=Constant(1) if channel == 1 or width == 1 else Integer(channel, bits),
    )
