"""Hadamard matrices. People bake them into weights, so no entry may ever change."""

import functools
import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from rafters.core.checks import FLOAT_DTYPES, check_dtype, check_tensor, checked_int
from rafters.core.integers import is_power_of_two, largest_power_of_two_in
from rafters.core.table import Table
from rafters.core.tracing import guard_or_false
from rafters.linalg.hadamard import arrays
from rafters.linalg.hadamard.arrays import Matrix
from rafters.linalg.hadamard.field import fill_jacobsthal, prime_power

SIGNED_DTYPES = (*FLOAT_DTYPES, torch.int8, torch.int16, torch.int32, torch.int64)

LARGEST_ORDER = 65_536
_LARGEST_FLOAT_BASE = 1024  # kernels read floats fastest, but they take four times the memory


def hadamard_matrix(
    order: int, *, dtype: torch.dtype = torch.float32, device: torch.types.Device = None
) -> torch.Tensor:
    """A matrix of +1 and -1 whose rows are orthogonal. It is the same in every release.

    The construction is the first that applies: Sylvester's, Paley's second, Paley's first,
    doubling the matrix of half the order, Williamson's, or Goethals and Seidel's.
    docs/hadamard.md defines each.

    Args:
        order: its rows and columns, up to 65,536. ValueError if no construction applies.
        dtype: a float or a signed integer type.
        device: by default, PyTorch's default device.
    """
    order = checked_int("order", order)
    check_dtype("dtype", dtype, SIGNED_DTYPES)
    if order > LARGEST_ORDER:
        raise ValueError(f"order={order} is too large; use one of up to {LARGEST_ORDER}")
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
    if (
        base.ndim != 2
        or guard_or_false(base.shape[0] != base.shape[1])
        or guard_or_false(base.shape[0] == 0)
    ):
        raise ValueError(f"base has shape {tuple(base.shape)}, and must be a square matrix")


def is_known(order: int) -> bool:
    return _construction(order) is not None


def default_order(size: int) -> int:
    """Of the base of a block; 1 if it needs none."""
    # `torch.compile` may trace the size as a symbol, but each order has its own matrix.
    odd_part = operator.index(size // largest_power_of_two_in(size))
    return 1 if odd_part == 1 else 4 * odd_part


@functools.lru_cache(maxsize=32)
def default_base(order: int) -> Table:
    is_float = order <= _LARGEST_FLOAT_BASE
    entries = _matrix(order).astype(np.float32 if is_float else np.int8, copy=False).tobytes()
    dtype = torch.float32 if is_float else torch.int8
    return Table("default base", dtype, (order, order), (order, 1), entries=entries)


def _matrix(order: int) -> Matrix:
    if (fill := _construction(order)) is None:
        near = range(max(order // 4 * 4 - 16, 4), min(max(order, 0) + 20, LARGEST_ORDER + 1), 4)
        raise ValueError(
            f"order={order} has no known Hadamard matrix; "
            f"orders near it that do: {', '.join(str(n) for n in near if is_known(n))}"
        )
    matrix = np.empty((order, order), np.int8)
    fill(matrix)
    return matrix


def _construction(order: int) -> Callable[[Matrix], None] | None:
    """It fills a matrix in place, as the largest take gigabytes."""
    if order == 1:
        return lambda matrix: matrix.fill(1)
    if order <= 0 or (order % 4 and order != 2):
        return None
    if not is_power_of_two(order):
        if order % 8 == 4 and (field := prime_power(order // 2 - 1)):
            return partial(_second_paley, *field)
        if field := prime_power(order - 1):
            return partial(_first_paley, *field)
    if half := _construction(order // 2):
        return partial(_doubled, half)
    if order in arrays.WILLIAMSON:
        return lambda matrix: np.copyto(matrix, arrays.williamson(order))
    if order in arrays.TURYN:
        return lambda matrix: np.copyto(matrix, arrays.goethals_seidel(order))
    return None


def _doubled(fill_half: Callable[[Matrix], None], matrix: Matrix) -> None:
    half = len(matrix) // 2
    fill_half(matrix[:half, :half])
    for upper, lower in zip(matrix[:half], matrix[half:], strict=True):
        upper[half:] = lower[:half] = upper[:half]
        lower[half:] = -upper[:half]


def _first_paley(p: int, k: int, matrix: Matrix) -> None:
    fill_jacobsthal(p, k, matrix[1:, 1:])
    matrix[0], matrix[:, 0] = 1, -1
    np.fill_diagonal(matrix, 1)


def _second_paley(p: int, k: int, matrix: Matrix) -> None:
    fill_jacobsthal(p, k, matrix[2::2, 2::2])
    matrix[0, ::2] = matrix[::2, 0] = 1
    for i in range(0, len(matrix), 2):
        upper, lower = matrix[i : i + 2]
        upper[1::2] = lower[::2] = upper[::2]
        lower[1::2] = -upper[::2]
        matrix[i : i + 2, i : i + 2] = [[1, -1], [-1, -1]]
