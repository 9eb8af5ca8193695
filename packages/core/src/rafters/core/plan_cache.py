"""From a call to its bound plan: by signature, then by sizes, and failing that by size class."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from operator import itemgetter
from typing import Any

import torch

from rafters.core.symbolic import GuardTree, function_from
from rafters.core.torch_private import tensor_guard

MAX_PLANS = 1024
"""Of a cache. It also bounds its signatures, and the size classes of each."""

Tensors = tuple[Any, ...]
"""The first is a tensor. An optional one may be None."""
Options = tuple[Any, ...]
"""Hashable: a list of the schema is a tuple here."""
Planner = Callable[[Tensors, Options, str], Callable[..., Any]]
"""From a call and its backend to a function of its tensors."""


_Setting = Callable[[], Hashable] | None


@dataclass(slots=True)
class _Entry:
    plan: Callable[..., Any]
    is_same_call: Any = None  # made when the plan is first used twice in a row


_Plans = dict[Any, _Entry]  # by sizes


class SymbolicTensor:
    """What checks and `describe` may ask of a tensor, with symbols for its layout."""

    __class__ = torch.Tensor  # type: ignore[assignment]
    layout, is_nested = torch.strided, False

    def __init__(self, kind: Sequence[Any], shape: Any, strides: Any, misalignment: Any) -> None:
        self.dtype, self.device, self.requires_grad = kind
        self.shape, self.ndim = shape, len(shape)
        self.stride, self.data_ptr = lambda: strides, lambda: misalignment

    def numel(self) -> Any:
        return prod(self.shape)


class PlanCache:
    """A signature is all of a call but its sizes: the backend, the options, the gradient mode, and
    each tensor's dtype, rank, device and dispatch keys. Its sizes are shapes, strides, alignments
    and varying options."""

    def __init__(self, planner: Planner, varying: Sequence[bool], setting: _Setting) -> None:
        """`varying` has a flag for each option. `setting` reads a global that plans depend on."""
        self._planner, self._varying, self._setting = planner, varying, setting
        fixed = [i for i, varies in enumerate(varying) if not varies]
        self._fixed = itemgetter(*fixed) if fixed else len
        self._signatures: dict[Hashable, tuple[tuple[Any, _Plans, GuardTree], ...]] = {}
        self._ages: deque[tuple[_Plans, Any]] = deque()  # of the plans, oldest first
        self._previous: _Entry | None = None
        self._repeated: _Entry | None = None  # the previous one, if it came twice in a row

    def __len__(self) -> int:
        return len(self._ages)

    def find(self, tensors: Tensors, options: Options, backend: str) -> Callable[..., Any] | None:
        """None for a new signature. The arguments are unchecked, and may be anything."""
        # An inline cache. Around a backward the CPU's caches are cold, and there the lookup below
        # costs twice this test.
        if (entry := self._repeated) and entry.is_same_call(tensors, options, backend):
            return entry.plan
        try:
            signatures = self._signatures[backend, self._fixed(options), tensors[0].dtype]
        except (KeyError, TypeError, AttributeError):
            return None
        for sizes_of, plans, classes in signatures:
            if (sizes := sizes_of(tensors, options)) is not None:
                entry = plans.get(sizes) or self._new_entry(plans, classes, sizes)
                if (repeats := entry is self._previous) and entry.is_same_call is None:
                    entry.is_same_call = _same_call(tensors, options, backend, self._setting)
                self._previous, self._repeated = entry, entry if repeats else None
                return entry.plan
        return None

    def _new_entry(self, plans: _Plans, classes: GuardTree, sizes: Any) -> _Entry:
        plans[sizes] = entry = _Entry(classes(sizes))
        self._ages.append((plans, sizes))
        if len(self._ages) > MAX_PLANS:
            plans, sizes = self._ages.popleft()
            plans.pop(sizes, None)
        return entry

    def add(self, tensors: Tensors, options: Options, backend: str) -> Callable[..., Any]:
        """Adds the signature of a call whose arguments are valid, and returns the call's plan."""
        kinds = [None if x is None else (x.dtype, x.device, x.requires_grad) for x in tensors]
        varying = [v and x is not None for v, x in zip(self._varying, options, strict=True)]

        def plan(sizes: tuple[Any, ...]) -> Callable[..., Any]:
            take = iter(sizes).__next__
            symbolic = [kind and SymbolicTensor(kind, take(), take(), take()) for kind in kinds]
            own = [take() if varies else x for varies, x in zip(varying, options, strict=True)]
            return self._planner(tuple(symbolic), tuple(own), backend)

        sizes_of = _reader(tensors, options, varying, self._setting)
        classes = GuardTree(plan, MAX_PLANS)
        plans: _Plans = {}
        if len(self._signatures) >= MAX_PLANS:
            self._signatures = dict([*self._signatures.items()][MAX_PLANS // 4 :])
        key = backend, self._fixed(options), tensors[0].dtype
        others = self._signatures.get(key, ())[-MAX_PLANS:]
        self._signatures[key] = (*others, (sizes_of, plans, classes))
        return self._new_entry(plans, classes, sizes_of(tensors, options)).plan


def _reader(tensors: Tensors, options: Options, varying: list[bool], setting: _Setting) -> Any:
    """A function from a call to its sizes, or to None if it has another signature than this one."""
    lines, tests, names = _signature_tests(tensors, options, setting, exact=False)
    present = [f"t{i}" for i, x in enumerate(tensors) if x is not None]
    sizes = [f"{t}.shape, {t}.stride(), {t}.data_ptr() % 16" for t in present]
    sizes += [f"o{i}" for i, varies in enumerate(varying) if varies]
    lines.append(f"if {' and '.join(tests)}: return {', '.join(sizes)}")
    return function_from("sizes_of", "tensors, options", lines, names)


def _same_call(tensors: Tensors, options: Options, backend: str, setting: _Setting) -> Any:
    """A function that tells whether a call has this one's signature and sizes."""
    lines, tests, names = _signature_tests(tensors, options, setting, exact=True)
    names |= {"known_options": options, "known_backend": backend}
    tests += ["options == known_options", "type(backend) is str and backend == known_backend"]
    present = [(i, x) for i, x in enumerate(tensors) if x is not None]
    tests += [f"t{i}.data_ptr() % 16 == {x.data_ptr() % 16}" for i, x in present]
    lines.append(f"return {' and '.join(tests)}")
    return function_from("is_same_call", "tensors, options, backend", lines, names)


def _signature_tests(
    tensors: Tensors, options: Options, setting: _Setting, *, exact: bool
) -> tuple[list[str], list[str], dict[str, Any]]:
    """Source that unpacks a call, conditions on it, and the globals of both. Every call runs them,
    so they are generated without loops. The options' values are left to the caller."""
    names: dict[str, Any] = {"setting": setting, "value": setting and setting()}
    tests = ["setting() == value"] * bool(setting)
    for i, x in enumerate(tensors):
        names[f"guard{i}"] = x is None or tensor_guard(x, exact=exact)
        tests.append(f"t{i} is None" if x is None else f"guard{i}(t{i})")
    if any(x is not None and x.requires_grad for x in tensors):
        names["is_grad_enabled"] = torch.is_grad_enabled
        tests.append(f"is_grad_enabled() is {torch.is_grad_enabled()}")

    def test_type(source: str, x: object) -> None:  # 1.0 == 1, but only one is a valid axis
        tests.append(f"type({source}) is type{len(names)}")
        names[f"type{len(names)}"] = type(x)
        if type(x) is tuple:
            tests.extend([f"len({source}) == {len(x)}"] * exact)
            for j, item in enumerate(x):
                test_type(f"{source}[{j}]", item)

    for i, option in enumerate(options):
        test_type(f"o{i}", option)
    lines = [
        f"[{', '.join(f't{i}' for i in range(len(tensors)))}] = tensors",
        f"[{', '.join(f'o{i}' for i in range(len(options)))}] = options",
    ]
    return lines, tests, names
