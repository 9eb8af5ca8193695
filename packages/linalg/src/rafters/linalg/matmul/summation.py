"""How long the tensor cores may run a sum on. They truncate, so its error grows with each step."""

from math import prod
from typing import NamedTuple

from rafters.linalg.matmul.problem import Problem

_LONGEST_PLAIN_BYTES = 65536
_SEGMENT = 4096
_MANY_SUMS = 2**20
_LARGE_RESULT, _LEAST_SIDE = 2**23, 256


class Summation(NamedTuple):
    carry: int
    """The products of high halves that are summed before each carry to the total."""
    segment: int
    """After this many products every other running sum starts afresh. 0 means never."""
    compensated: bool = True
    """Whether a carry keeps what its rounding lost."""


def _has_many_sums(problem: Problem) -> bool:
    """A term that dwarfs the others makes each of them lose its last bits, up to the next carry.
    In a short sum that shows, and the more sums there are, the likelier such a term is."""
    return prod(problem.shape) > _MANY_SUMS


def refusal(problem: Problem) -> str | None:
    least = 512 if _has_many_sums(problem) else 256
    if problem.is_float32 and problem.depth < least:
        return f"for this result it takes true float32 from a depth of {least}, not {problem.depth}"
    return None


def careful(problem: Problem) -> Summation:
    if not problem.is_float32:
        is_long = problem.depth * problem.dtype.itemsize > _LONGEST_PLAIN_BYTES
        return Summation(32, _SEGMENT if is_long else 0)
    is_short = problem.depth < (1536 if _has_many_sums(problem) else 1024)
    return Summation(16 if is_short else 32, _SEGMENT)


def fastest(problem: Problem) -> Summation:
    """cuBLAS cuts the depth of a small result into parts, which makes it more accurate. For a
    large one it does not, and plain additions stay well below its error."""
    rows, columns = problem.rows, problem.columns
    is_large = rows * columns >= _LARGE_RESULT and min(rows, columns) >= _LEAST_SIDE
    if not (problem.is_float32 and is_large and 2048 <= problem.depth <= 16384):
        return careful(problem)
    return Summation(32, 512, False) if problem.depth < 4096 else Summation(64, 1024, False)
