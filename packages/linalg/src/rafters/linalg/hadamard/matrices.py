"""Hadamard matrices. People bake them into weights, so no entry may ever change."""

import functools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from rafters.core.checks import FLOAT_DTYPES, check_dtype, check_tensor, checked_int
from rafters.core.integers import is_power_of_two, largest_power_of_two_in
from rafters.core.table import Table
from rafters.linalg.hadamard.field import jacobsthal, prime_power

SIGNED_DTYPES = (*FLOAT_DTYPES, torch.int8, torch.int16, torch.int32, torch.int64)

_Matrix = NDArray[np.int8]


def hadamard_matrix(
    order: int, *, dtype: torch.dtype = torch.float32, device: torch.types.Device = None
) -> torch.Tensor:
    """A matrix of +1 and -1 whose rows are orthogonal. It is the same in every release.

    The construction is the first that applies: Sylvester's, Paley's second, Paley's first, or
    doubling the matrix of half the order. docs/hadamard.md defines each.

    Args:
        order: its rows and columns. ValueError if no construction applies.
        dtype: a float or a signed integer type.
        device: by default, PyTorch's default device.
    """
    order = checked_int("order", order)
    check_dtype("dtype", dtype, SIGNED_DTYPES)
    return torch.as_tensor(_matrix(order), device=device).to(dtype)


def check_hadamard(base: torch.Tensor) -> None:
    """Raises ValueError unless `base` is square, holds only +1 and -1, and has orthogonal rows.

    The transforms check only the shape of a `base`, since reading it would wait for the GPU.
    """
    check_square(base)
    matrix = base.detach().cpu().double()
    if len(wrong := (matrix.abs() != 1).nonzero()):
        i, j = wrong[0].tolist()
        raise ValueError(f"base[{i}, {j}] is {matrix[i, j].item()}; all must be +1 or -1, unscaled")
    if len(wrong := (matrix @ matrix.T).triu(1).nonzero()):
        i, j = wrong[0].tolist()
        raise ValueError(f"base is no Hadamard matrix: rows {i} and {j} are not orthogonal")


def check_square(base: torch.Tensor) -> None:
    check_tensor("base", base, SIGNED_DTYPES)
    if base.ndim != 2 or base.shape[0] != base.shape[1] or base.shape[0] == 0:
        raise ValueError(f"base has shape {tuple(base.shape)}, and must be a square matrix")


def is_known(order: int) -> bool:
    return _construction(order) is not None


def default_order(size: int) -> int:
    """Of the base of a block; 1 if it needs none."""
    odd_part = size // largest_power_of_two_in(size)
    return 1 if odd_part == 1 else 4 * odd_part


@functools.lru_cache(maxsize=32)
def default_base(order: int) -> Table:
    entries = _matrix(order).astype(np.float32).tobytes()
    return Table("default base", torch.float32, (order, order), (order, 1), entries=entries)


def _matrix(order: int) -> _Matrix:
    if (build := _construction(order)) is None:
        near = range(max(order // 4 * 4 - 16, 4), max(order, 0) + 20, 4)
        raise ValueError(
            f"order={order} has no known Hadamard matrix; "
            f"orders near it that do: {', '.join(str(n) for n in near if is_known(n))}"
        )
    return build()


def _construction(order: int) -> Callable[[], _Matrix] | None:
    if is_power_of_two(order):
        return partial(_sylvester, order)
    if order <= 0 or order % 4:
        return None
    if order % 8 == 4 and (field := prime_power(order // 2 - 1)):
        return partial(_second_paley, *field)
    if field := prime_power(order - 1):
        return partial(_first_paley, *field)
    if half := _construction(order // 2):
        return lambda: _doubled(half())
    return None


def _doubled(matrix: _Matrix) -> _Matrix:
    return np.block([[matrix, matrix], [matrix, -matrix]])


def _sylvester(order: int) -> _Matrix:
    return _doubled(_sylvester(order // 2)) if order > 1 else np.ones((1, 1), np.int8)


def _conference(p: int, k: int, first_column: int) -> _Matrix:
    matrix = np.pad(jacobsthal(p, k), ((1, 0), (1, 0)))
    matrix[0, 1:], matrix[1:, 0] = 1, first_column
    return matrix


def _first_paley(p: int, k: int) -> _Matrix:
    matrix = _conference(p, k, -1)
    np.fill_diagonal(matrix, 1)
    return matrix


def _second_paley(p: int, k: int) -> _Matrix:
    off_diagonal = np.kron(_conference(p, k, 1), _sylvester(2))
    diagonal = np.kron(np.eye(p**k + 1, dtype=np.int8), np.array([[1, -1], [-1, -1]], np.int8))
    return (off_diagonal + diagonal).astype(np.int8)
