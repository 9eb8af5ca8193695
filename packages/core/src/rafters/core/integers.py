"""Integer arithmetic for tile and grid sizes.

The functions that return a power of two, or a logarithm, return a plain int for a `Symbol`.
"""

from math import gcd

from rafters.core.symbolic import lift


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + (denominator - 1)) // denominator


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """The smallest power of two that is at least `value`, and at least 1."""
    return 1 << int(lift(max, value - 1, 0).bit_length())


def previous_power_of_two(value: int) -> int:
    """The largest power of two that is at most `value`, and at least 1."""
    return 1 << log2(lift(max, value, 1))


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def is_power_of_two(value: int) -> bool:
    return value > 0 and value & value - 1 == 0


def largest_power_of_two_in(value: int) -> int:
    """The largest that divides a positive value."""
    return value & -value


def log2(value: int) -> int:
    """Rounded down."""
    return int(value.bit_length()) - 1


def alignment(most: int, *values: int) -> int:
    """The largest divisor of `most` that divides them all."""
    return int(lift(gcd, most, *values))


def bucket(value: int, bits: int) -> int:
    """Rounded up to so many significant bits. A search that is too long to trace takes these for
    its sizes, and so runs once for many."""
    return lift(_round_up_to_bits, value, bits)


def _round_up_to_bits(value: int, bits: int) -> int:
    return round_up(value, 1 << max(value.bit_length() - bits, 0))
