"""Finite fields of odd order, as far as Paley's matrices need them.

Element i of GF(p^k) is the polynomial whose coefficients are the base-p digits of i, with the
constant term lowest. Products are taken modulo x^k + f, where f is the first element that makes
this irreducible. Stored weights depend on these choices: they must never change.
"""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

_Digits = NDArray[np.int64]


def prime_power(q: int) -> tuple[int, int] | None:
    """The prime p and the exponent k of q = p^k; None if there are none."""
    if q < 2:
        return None
    p = next((d for d in range(2, isqrt(q) + 1) if q % d == 0), q)
    k = next(k for k in range(1, q.bit_length() + 1) if p**k >= q)
    return (p, k) if p**k == q else None


def fill_jacobsthal(p: int, k: int, matrix: NDArray[np.int8]) -> None:
    """Entry (i, j) is 1 if element i less element j is a square, -1 if not, and 0 if i = j."""
    elements = _digits(p, k)
    squares = np.zeros((p**k, 2 * k - 1), np.int64)
    for place in range(k):
        squares[:, place : place + k] += elements[:, place, None] * elements
    places = p ** np.arange(k)
    character = np.full(p**k, -1, np.int8)
    character[_remainders(squares, _modulus(p, k), p) @ places] = 1
    character[0] = 0
    for row, element in zip(matrix, elements, strict=True):
        row[:] = character[(element - elements) % p @ places]


def _digits(p: int, k: int) -> _Digits:
    return np.asarray(np.arange(p**k)[:, None] // p ** np.arange(k) % p, np.int64)


def _modulus(p: int, k: int) -> _Digits:
    """The coefficients of f."""
    candidates = np.pad(_digits(p, k), ((0, 0), (0, 1)), constant_values=1)
    for degree in range(1, k // 2 + 1):
        for divisor in _digits(p, degree):
            candidates = candidates[_remainders(candidates, divisor, p).any(axis=1)]
    return candidates[0, :k]


def _remainders(polynomials: _Digits, f: _Digits, p: int) -> _Digits:
    """Of each row, modulo x^len(f) + f."""
    rest = polynomials % p
    for top in range(rest.shape[1] - 1, len(f) - 1, -1):
        rest[:, top - len(f) : top] -= rest[:, top, None] * f
        rest %= p
    return rest[:, : len(f)]
