"""How many terms the tensor cores may accumulate. They truncate, so the error grows with each."""

from math import prod
from typing import NamedTuple

from rafters.core.symbolic import lift
from rafters.linalg.matmul.problem import Problem

_LONGEST_PLAIN_BYTES = 65536
_SEGMENT = 4096
_MANY_SUMS = 2**20
_LEAST_CHECKED_K = 96
_MEDIUM_RESULT, _LARGE_RESULT, _LEAST_SIDE = 2**19, 2**23, 256


class Summation(NamedTuple):
    promote_k: int  # products of high parts that are accumulated before each promotion
    segment: int  # after this many products, every other accumulator restarts too; 0 means never
    adapts: bool = False  # whether a tile that may hold a very large term is promoted after 16


def _has_many_sums(problem: Problem) -> bool:
    """One very large term makes the others lose their last bits, up to the next promotion. In a
    short sum that shows, and the more sums there are, the likelier such a term is."""
    return prod(problem.shape) > _MANY_SUMS


def _least_k(problem: Problem) -> int:
    return 512 if _has_many_sums(problem) else 256


def is_short(problem: Problem) -> bool:
    """Whether the errors of two float16 parts would show beside a very large term."""
    return bool(problem.is_float32 and problem.k < _least_k(problem))


def is_long(problem: Problem, summed: Summation) -> bool:
    """Whether all that a sum can lose beside one very large term is within its bound. In units of
    2^-24, that is 0.44 for each term up to a promotion, and 7 for the split and the additions."""
    return bool(problem.is_float32 and problem.k >= 16 * (0.44 * summed.promote_k + 7) ** 2)


def _refusal(problem: Problem, least: int) -> str | None:
    if problem.is_float32 and problem.k < least:
        return f"for this result it takes true float32 from K = {least}, not {problem.k}"
    return None


def triton_refusal(problem: Problem) -> str | None:
    return _refusal(problem, _least_k(problem))


def cuda_refusal(problem: Problem) -> str | None:
    """In short sums these kernels repair what may have a very large term. Below this K, that would
    be much of any result. For a small one, cuBLAS's split of K could be more accurate."""
    return _refusal(problem, _LEAST_CHECKED_K if _has_many_sums(problem) else _least_k(problem))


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


def _has_at_least(problem: Problem, results: int) -> bool:
    """For a small result cuBLAS splits K, which makes it more accurate. For a larger one, longer
    segments stay well below its error."""
    return bool(problem.m * problem.n >= results and lift(min, problem.m, problem.n) >= _LEAST_SIDE)


def of_fp16x3(problem: Problem) -> Summation:
    adapts = careful(problem).promote_k == 16
    has_room = _has_at_least(problem, _MEDIUM_RESULT) and (
        problem.k >= 2048 or (adapts and _has_many_sums(problem))
    )
    return Summation(32, 512 if has_room else 256, adapts)


def of_wgmma(problem: Problem) -> Summation:
    if not problem.is_float32:
        return careful(problem)
    if problem.k >= 4096 and _has_at_least(problem, _LARGE_RESULT):
        return Summation(64, 1024)
    return of_fp16x3(problem)
