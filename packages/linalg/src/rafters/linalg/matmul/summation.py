"""How many terms the tensor cores may accumulate. They truncate, so the error grows with each."""

from math import prod
from typing import NamedTuple

from rafters.linalg.matmul.problem import Problem

_LONGEST_PLAIN_BYTES = 65536
_SEGMENT = 4096
_MANY_SUMS = 2**20
_LARGE_RESULT, _LEAST_SIDE = 2**23, 256


class Summation(NamedTuple):
    promote_k: int  # products of high parts that are accumulated before each promotion
    segment: int  # after this many products, every other accumulator restarts too; 0 means never
    compensated: bool = True  # whether promotion uses Kahan's summation


def _has_many_sums(problem: Problem) -> bool:
    """One very large term makes the others lose their last bits, up to the next promotion. In a
    short sum that shows, and the more sums there are, the likelier such a term is."""
    return prod(problem.shape) > _MANY_SUMS


def refusal(problem: Problem) -> str | None:
    least = 512 if _has_many_sums(problem) else 256
    if problem.is_float32 and problem.k < least:
        return f"for this result it takes true float32 from K = {least}, not {problem.k}"
    return None


def of_bf16x6(problem: Problem) -> Summation:
    """Beside one very large term, a sum loses up to 14 x 2^-24 in 32 terms. From this K on, that is
    within its bound."""
    return Summation(32 if problem.k >= 3200 else 16, 0)


def careful(problem: Problem) -> Summation:
    if not problem.is_float32:
        is_long = problem.k * problem.dtype.itemsize > _LONGEST_PLAIN_BYTES
        return Summation(32, _SEGMENT if is_long else 0)
    is_short = problem.k < (1536 if _has_many_sums(problem) else 1024)
    return Summation(16 if is_short else 32, _SEGMENT)


def fastest(problem: Problem) -> Summation:
    """For a small result cuBLAS splits K, which makes it more accurate. For a large one it does
    not, and uncompensated additions stay well below its error."""
    rows, columns = problem.m, problem.n
    is_large = rows * columns >= _LARGE_RESULT and min(rows, columns) >= _LEAST_SIDE
    if not (problem.is_float32 and is_large and 2048 <= problem.k <= 16384):
        return careful(problem)
    return Summation(32, 512, False) if problem.k < 4096 else Summation(64, 1024, False)
