"""The host's side of row_store.cuh."""

from rafters.core.compiler import Setting
from rafters.linalg.matmul.problem import Problem


def has_pairs(problem: Problem) -> bool:
    """Whether the result can be written two columns at a time."""
    out = problem.out
    return out.has_aligned_rows and (problem.last_k is not None or out.columns % 4 == 0)


def settings(problem: Problem, *, may_buffer: bool = True) -> dict[str, Setting]:
    in_bulk = may_buffer and problem.out.column_stride == 1
    return {"BULK_STORE": in_bulk, "OUT_PACKED": has_pairs(problem), "EVEN_ROWS_FIRST": False}


def buffer_bytes(rows: int, columns: int) -> int:
    """Of the `StoreBuffer`s for a tile."""
    return rows * (columns + 8) * 4
