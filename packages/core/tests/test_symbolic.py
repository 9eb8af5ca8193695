"""A traced function gives what the function itself would, for any numbers."""

import math
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rafters.core.integers import alignment, bucket, ceil_div, clamp, next_power_of_two
from rafters.core.symbolic import GuardTree, fastest, lift, specialized


class Pair(NamedTuple):
    first: int
    second: int


def listed(*values):
    return lift(list, values)


FUNCTIONS = [
    lambda a, b, x: listed(a + 0, 0 - a, a * 1, 1 * b, a * 0, a % 1, 1 // (b or 1), x * 1, x * 0),
    lambda a, b, x: listed(a**2, 2 ** abs(b), -a, a & b, a | 4, a << 1, 9 >> abs(a), a * True),
    lambda a, b, x: listed(a - b, a) if a == b else listed(b, min(a, b, 3), clamp(a, -1, b)),
    lambda a, b, x: listed(a * b, a + 1) if a * b == a + 1 else listed(a == 2, a * b, a != a),
    lambda a, b, x: listed(*range(a), [1, 2, 3][b % 3], "ab" * b, a, b),
    lambda a, b, x: listed(divmod(a, b), divmod(7, b), ceil_div(a, b), a / b) if b else listed(),
    lambda a, b, x: listed(math.floor(x), math.ceil(a * x), x < a, x == a, a * math.inf > 0, x),
    lambda a, b, x: listed(math.hypot(a, x), lift(math.hypot, b, x), isinstance(x, float)),
    lambda a, b, x: listed(next_power_of_two(a), alignment(4, a, b), bucket(abs(a) * 9, 2)),
    lambda a, b, x: listed(Pair(a, (b, None)), specialized(Pair(b, 1)), fastest("abc", (a, b, x))),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@given(st.lists(st.tuples(*[st.integers(-4, 6)] * 2, st.sampled_from([-1.5, 0.25, 2.0]))))
def test_any_order_of_calls_gives_the_plain_results(function, calls):
    tree = GuardTree(lambda numbers: function(*numbers), 20)
    assert [repr(tree(numbers)) for numbers in calls] == [repr(function(*x)) for x in calls]


def test_only_what_is_asked_of_a_value_splits_classes():
    tree = GuardTree(lambda n: listed(n[0] * 3, n[0] > 500, int(n[0] % 4), lift(max, n[0], 7)), 99)
    assert [tree((n,))[0] for n in range(1000)] == list(range(0, 3000, 3))
    assert tree.classes == 8


def test_classes_are_bounded():
    tree = GuardTree(lambda n: listed(int(n[0])), 10)
    assert [tree((n,)) for n in range(25)] == [[n] for n in range(25)]
    assert tree.classes <= 10


def test_an_error_shows_plain_values_and_spoils_nothing():
    def positive(numbers):
        if numbers[0] <= 0:
            raise ValueError(f"got {numbers[0]} in {numbers}")
        return listed(*numbers)

    tree = GuardTree(positive, 10)
    assert tree((1,)) == [1]
    with pytest.raises(ValueError, match=r"got -2 in \(-2,\)"):
        tree((-2,))
    assert tree((5,)) == [5]


def test_no_cache_can_keep_a_symbol():
    with pytest.raises(TypeError, match="unhashable"):
        GuardTree(hash, 1)((3,))
