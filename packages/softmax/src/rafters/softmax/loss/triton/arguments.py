"""The structured arguments of the Triton kernels, and what their parts pass to each other."""

from typing import Any, NamedTuple


class Arguments(NamedTuple):
    rows: int
    classes: int
    first_class: int
    ignore_index: int
    weight_stride: int
    sizes: tuple[int, ...]  # of the batch axes, innermost first
    scale: float  # 1 / temperature
    softcap: float
    target_share: float  # under label smoothing e: 1 - e
    class_share: float  # and e / classes
    z_loss: float


class Strides(NamedTuple):
    """Each has the column's, then those of the batch axes."""

    logits: tuple[int, ...]
    out: tuple[int, ...]
    target: tuple[int, ...]
    statistics: tuple[int, ...]
    grad: tuple[int, ...]
    grad_entropy: tuple[int, ...]
    grad_lse: tuple[int, ...]


class Rows(NamedTuple):
    """A program's. Each field is a column with an entry for each."""

    number: Any
    exists: Any
    is_counted: Any
    has_target: Any
    target_column: Any
    target_weight: Any


class Statistics(NamedTuple):
    """reference.py defines them."""

    row_max: Any
    row_sum: Any
    target_logit: Any
    moment: Any
    weight_sum: Any
