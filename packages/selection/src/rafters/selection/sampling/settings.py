"""The settings of a draw. Each but the flags may instead be a tensor, with a value for each row."""

from typing import NamedTuple

SCHEMA = (
    "(Tensor logits, Tensor? temperatures, Tensor? top_ks, Tensor? top_ps, Tensor? min_ps, "
    "Tensor? seeds, Tensor? offsets, float temperature, SymInt top_k, float top_p, float min_p, "
    "SymInt seed, SymInt offset, bool joint, bool return_logprob, str backend)"
)

SEED_STEP = 0x4F1BBCDCBFA53E0B
"""Under one seed for all rows, row i takes `seed + i * SEED_STEP`, modulo 2^64."""
ATTEMPTS = 7
"""Of rejection sampling, for a row whose only filter is top-p. See reference.py."""


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    offset: int = 0
    joint: bool = False
    return_logprob: bool = False  # otherwise that result is empty


PER_ROW = Settings._fields[:-2]
INTEGERS = ("top_k", "seed", "offset")
