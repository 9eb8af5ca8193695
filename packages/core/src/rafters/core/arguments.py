"""The host's side of a CUDA kernel's `Arguments` struct, and the compiler's check of it.

A launcher lists the fields in the struct's order, as in `i64(rows=8, sizes=(2, 4)) + f32(scale=1)`.
A tuple is an array of numbers, a dict a nested struct, and a list an array of structs.
"""

import functools
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

from rafters.core.symbolic import lift

_TYPES = {"i": "int", "I": "u32", "q": "i64", "Q": "u64", "f": "float", "d": "double"}


Field = tuple[str, str, tuple[Any, ...]]
"""Its path in C++ ("strides[1].batch"), its `struct` format ("3q"), and its values."""


def _fields(code: str, **named: Any) -> list[Field]:
    fields: list[Field] = []

    def add(path: str, value: Any) -> None:
        if isinstance(value, tuple):
            fields.append((path, f"{len(value)}{code}", value))
        elif isinstance(value, dict):
            for name, member in value.items():
                add(f"{path}.{name}", member)
        elif isinstance(value, list):
            for i, element in enumerate(value):
                add(f"{path}[{i}]", element)
        else:
            fields.append((path, code, (value,)))

    for name, value in named.items():
        add(name, value)
    return fields


i32, u32, i64, u64, f32, f64 = (functools.partial(_fields, code) for code in _TYPES)


def pack(fields: Sequence[Field]) -> bytes:
    _, codes, values = zip(*fields, strict=True)
    return lift(struct.Struct(_padded("".join(codes))).pack, *chain.from_iterable(values))


def _padded(layout: str) -> str:
    """A struct's size is a multiple of its widest member's."""
    return layout + "0q" * any(code in layout for code in "qQd")


@functools.cache
def static_asserts(
    kernel: str, pointers: tuple[str, ...], fields: tuple[tuple[str, str], ...], maps: int
) -> str:
    """C++ that compiles only if the kernel takes what the host passes. NVRTC has no `offsetof`, so
    this uses the builtin behind it."""
    parameters = ", ".join(["Tensors", "Arguments", *["TensorMap"] * maps])
    facts = [f"is_same<decltype({kernel}), void({parameters})>"]
    facts += [f"__INTADDR__(&((Tensors*)0)->{name}) == {8 * i}" for i, name in enumerate(pointers)]
    layout = ""
    for path, code in fields:
        member = f"((Arguments*)0)->{path}"
        kind = _TYPES[code[-1]] + f"[{code[:-1]}]" * (len(code) > 1)
        offset = struct.calcsize(f"{layout}0{code[-1]}")
        facts.append(f"__INTADDR__(&{member}) == {offset} && is_same<decltype({member}), {kind}>")
        layout += code
    facts.append(f"sizeof(Tensors) == {8 * len(pointers)}")
    facts.append(f"sizeof(Arguments) == {struct.calcsize(_padded(layout))}")
    # A member that fills padding changes no offset, but it takes an initializer.
    zeros = "0," * (1 + len(struct.unpack(layout, bytes(struct.calcsize(layout)))))
    code = f"template <class A> concept has_more_members = requires {{ A{{{zeros}}}; }};\n"
    facts.append("!has_more_members<Arguments>")
    return code + "".join(f'static_assert({x}, "the host passes something else");\n' for x in facts)
