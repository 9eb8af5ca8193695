"""Symbolic sizes with guards, as in `torch.compile`'s dynamic shapes, at nanoseconds an operation.

Planning runs once on `Symbol`s, which record its arithmetic. Whatever it learns about a symbol's
value (a comparison, `int()`, an index) is recorded as a guard. The sizes that pass all guards form
a size class, and for those the recorded arithmetic gives exactly what planning would.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

_T = TypeVar("_T")

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_ARITHMETIC |= {"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|"}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NUMBERS: Any = (int, float)
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1, "<<": 0, ">>": 0}


class Symbol:
    """A value that differs within a size class. It is unhashable, so no cache can keep one."""

    __slots__ = ("equal", "expression", "index", "operands", "trace", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, trace: "Trace", value: Any, expression: str, operands: list["Symbol"]
    ) -> None:
        self.trace, self.value, self.expression, self.operands = trace, value, expression, operands
        self.index = len(trace.symbols)
        self.equal: Any = self  # an earlier symbol or a number, once a guard says so

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`, so that argument checks take it for its value."""
        return type(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __bool__(self) -> bool:
        return not self.__eq__(0)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __index__(self) -> int:
        return operator.index(specialized(self))

    def __float__(self) -> float:
        return float(specialized(self))

    def __neg__(self) -> Any:
        return self.trace.record("-{}", operator.neg, self)

    def __abs__(self) -> Any:
        return lift(abs, self)

    def __floor__(self) -> Any:
        return lift(math.floor, self)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __ceil__(self) -> Any:
        return lift(math.ceil, self)

    def bit_length(self) -> Any:
        return lift(int.bit_length, self)


def _known(x: Any) -> Any:
    while type(x) is Symbol and x.equal is not x:
        x = x.equal
    return x


def _define_operator(name: str, token: str) -> None:
    function, form = getattr(operator, f"__{name}__"), f"{{}} {token} {{}}"

    def apply(a: Any, b: Any) -> Any:
        a, b = _known(a), _known(b)
        if not (isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS)):
            return NotImplemented
        if type(a) is not Symbol and type(b) is not Symbol:
            return function(a, b)
        if a is b and name in _COMPARISONS and a.__class__ is int:
            return function(0, 0)
        if token in "+*" and type(a) is not Symbol:
            a, b = b, a
        if type(b) in (int, bool) and a.__class__ is int:
            if b == _IDENTITIES.get(token):
                return a
            if (token, b) in (("*", 0), ("%", 1)):
                return 0
        result = (a if type(a) is Symbol else b).trace.record(form, function, a, b)
        if name not in _COMPARISONS:
            return result
        if specialized(result) and token == "==" and a.__class__ is b.__class__ is int:
            by_age: list[Any] = sorted((a, b), key=lambda x: getattr(x, "index", -1))
            by_age[1].equal = by_age[0]
        return specialized(result)

    setattr(Symbol, f"__{name}__", apply)
    if name in _ARITHMETIC:
        setattr(Symbol, f"__r{name}__", lambda b, a: apply(a, b))


for _operator in (_ARITHMETIC | _COMPARISONS).items():
    _define_operator(*_operator)


def _first_symbol(branches: tuple[Any, ...]) -> Symbol | None:
    for x in branches:
        if type(x) is Symbol:
            return x
        if isinstance(x, tuple) and (symbol := _first_symbol(x)) is not None:
            return symbol
    return None


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Through nested tuples, which may be named."""
    if type(tree) is Symbol or not isinstance(tree, tuple):
        return function(tree)
    return getattr(tree, "_make", tuple)([map_leaves(function, branch) for branch in tree])


def lift(function: Callable[..., _T], *arguments: Any) -> _T:
    """`function(*arguments)`. If those hold symbols, in tuples too, the call is recorded as one
    operation: it sees plain values, adds no guard, and its result is a symbol."""
    if (symbol := _first_symbol(arguments)) is not None:
        form = f"{{}}({', '.join(['{}'] * len(arguments))})"
        result: _T = symbol.trace.record(form, operator.call, function, *arguments)
        return result
    return function(*arguments)


def unpacked(tree: _T) -> _T:
    """Nested tuples of symbols, from the symbol for nested tuples that `lift` has returned. Their
    lengths must not depend on any size."""
    x: Any = tree
    if type(x) is not Symbol or not isinstance(x.value, tuple):
        return tree
    items = (x.trace.record("{}[{}]", operator.getitem, x, i) for i in range(len(x.value)))
    make: Any = getattr(x.value, "_make", tuple)
    result: _T = make(map(unpacked, items))
    return result


def specialized(tree: _T) -> _T:
    """With each symbol replaced by its value, which a guard then holds."""

    def value_of(x: Any) -> Any:
        if type(x := _known(x)) is not Symbol:
            return x
        x.trace.guards.append(x)
        x.equal = x.value
        return x.value

    plain: _T = map_leaves(value_of, tree)
    return plain


def fastest(options: Sequence[_T], times: tuple[float, ...]) -> _T:
    """The first with the least time. Unlike `min`, it guards only which that is."""
    return options[lift(tuple.index, times, lift(min, times))]


class Trace:
    """The operations and guards of one run of a function."""

    def __init__(self, numbers: tuple[Any, ...]) -> None:
        self.symbols: dict[str, Symbol] = {}  # by expression, so that none is computed twice
        self.guards: list[Symbol] = []
        self._constants: dict[str, Any] = {}
        self.inputs = map_leaves(self._input, numbers)
        self._targets = self._source(self.inputs, [])

    def _input(self, value: Any) -> Symbol:
        name = f"s{len(self.symbols)}"
        self.symbols[name] = symbol = Symbol(self, value, "", [])
        return symbol

    def record(self, form: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """`form` is the Python source of `function`, with a `{}` for each argument."""
        operands: list[Symbol] = []
        expression = form.format(*[self._source(x, operands) for x in arguments])
        if expression not in self.symbols:
            value = function(*map_leaves(lambda x: x.value if type(x) is Symbol else x, arguments))
            if not operands:
                return value
            self.symbols[expression] = Symbol(self, value, expression, operands)
        return _known(self.symbols[expression])

    def _source(self, x: Any, operands: list[Symbol]) -> str:
        if type(x := _known(x)) is Symbol:
            operands.append(x)
            return f"s{x.index}"
        if type(x) is int or (type(x) is float and math.isfinite(x)):
            return f"({x!r})"
        if isinstance(x, tuple) and _first_symbol(x) is not None:
            items = f"({''.join([f'{self._source(item, operands)},' for item in x])})"
            return items if type(x) is tuple else f"{self._source(type(x), operands)}{items}"
        self._constants[name := f"c{id(x)}"] = x
        return name

    def compile(self, result: Any, first_guard: int) -> Any:
        """A function from other numbers, which have passed the guards before `first_guard`, to
        their result. If a guard fails, it returns that guard's index and what it found."""
        lines, done = [f"{self._targets} = numbers"], set()

        def define(symbols: list[Symbol]) -> None:
            for x in symbols:
                if x.expression and x.index not in done:
                    done.add(x.index)
                    define(x.operands)
                    lines.append(f"s{x.index} = {x.expression}")

        for i, x in list(enumerate(self.guards))[first_guard:]:
            define(x.operands)
            found = x.expression or f"s{x.index}"
            if type(x.value) is bool:
                lines.append(f"if {'not ' * x.value}({found}): return {i}, {not x.value}")
            else:
                lines.append(f"if (x := {found}) != {self._source(x.value, [])}: return {i}, x")
        operands: list[Symbol] = []
        returned = self._source(result, operands)
        define(operands)
        return function_from("repack", "numbers", [*lines, f"return {returned}"], self._constants)


def function_from(name: str, parameters: str, lines: list[str], names: dict[str, Any]) -> Any:
    """A Python function with this body, whose globals are `names`."""
    exec(_compiled("\n ".join([f"def {name}({parameters}):", *lines])), names)
    # CPython specialises bytecode for its globals, so functions must not share theirs.
    names[name].__code__ = names[name].__code__.replace()
    return names[name]


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<generated by rafters>", "exec")


class GuardTree:
    """Evaluates a pure function of nested tuples of numbers, and traces it once for each class.

    Two classes share their guards up to the first that tells them apart. There, the first one's
    code branches to the other's. The function must not return a tuple.
    """

    def __init__(self, function: Callable[[Any], Any], max_classes: int) -> None:
        self._function, self._max_classes = function, max_classes
        self._root: dict[tuple[int, Any], Any] = {}  # by failed guard: code, and such a dict
        self.classes = 0

    def __call__(self, numbers: tuple[Any, ...]) -> Any:
        branches, found = self._root, (-1, None)
        while type(found) is tuple:
            if found not in branches:
                trace = Trace(numbers)
                branches[found] = trace.compile(self._function(trace.inputs), found[0] + 1), {}
                self.classes += 1
                if self.classes > self._max_classes:
                    self._root, self.classes = {}, 0
            code, branches = branches[found]
            found = code(numbers)
        return found
