"""Argument checks. Each error names the argument, its value and what would work."""

from typing import Any

from torch import Tensor

from rafters.core.checks import (
    FLOAT_DTYPES,
    checked_between,
    checked_finite,
    checked_flag,
    checked_int,
    is_outside,
)
from rafters.core.plan_cache import Options
from rafters.core.tracing import guard_or_false
from rafters.selection.checks import INDEX_DTYPES, check_logits, check_per_row
from rafters.selection.sampling.settings import INTEGERS, PER_ROW, Settings


def checked_word(name: str, value: Any) -> int:
    """As `torch.manual_seed`, it takes 64 bits with or without a sign."""
    if is_outside(number := checked_int(name, value), -(2**63), 2**64 - 1):
        raise ValueError(f"{name}={value!r} does not fit in 64 bits")
    return number - 2**64 if guard_or_false(number >= 2**63) else number


def check(logits: Tensor, *rest: Any) -> Options:
    check_logits(logits, "tokens")
    for name, x in zip(PER_ROW, rest, strict=False):
        if x is not None:
            dtypes = INDEX_DTYPES if name in INTEGERS else FLOAT_DTYPES
            check_per_row(name, x, logits.shape[:-1], logits, dtypes, "logits")
    given = Settings(*rest[len(PER_ROW) :])
    if guard_or_false((temperature := checked_finite("temperature", given.temperature)) < 0):
        raise ValueError(f"temperature={given.temperature!r} is negative; use 0 for the best token")
    return (
        temperature,
        checked_word("top_k", given.top_k),
        checked_between("top_p", given.top_p, 0, 1, "0 to 1"),
        checked_between("min_p", given.min_p, 0, 1, "0 to 1"),
        checked_word("seed", given.seed),
        checked_word("offset", given.offset),
        checked_flag("joint", given.joint),
        checked_flag("return_logprob", given.return_logprob),
    )
