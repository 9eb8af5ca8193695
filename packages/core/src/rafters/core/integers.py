"""Integer arithmetic for tile and grid sizes."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """The smallest power of two that is at least `value`, and at least 1."""
    return 1 << max(value - 1, 0).bit_length()


def previous_power_of_two(value: int) -> int:
    """The largest power of two that is at most `value`, and at least 1."""
    return 1 << max(value, 1).bit_length() - 1


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def is_power_of_two(value: int) -> bool:
    return value > 0 and value & value - 1 == 0


def largest_power_of_two_in(value: int) -> int:
    """The largest that divides a positive value."""
    return value & -value


def log2(value: int) -> int:
    """Rounded down."""
    return value.bit_length() - 1
