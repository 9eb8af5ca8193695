"""The public functions, and their registration with PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters.core.axes import Axes, batch_labels
from rafters.core.backend import AUTO
from rafters.core.operator import Operator, is_distributed
from rafters.selection.checks import check_logits
from rafters.selection.sampling import checks, dispatch, problem, reference
from rafters.selection.sampling.settings import PER_ROW, SCHEMA, Settings

_DEFAULTS, _NO_TENSORS = Settings(), (None,) * len(PER_ROW)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    joint: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    return_logprob: bool = False,
    backend: str = AUTO,
) -> Any:
    """Draws a token for each row from the distribution that `sampling_probs` gives.

    A row with NaN or +inf, or only -inf, gives -1. There is no gradient.

    Args:
        seed: None draws from PyTorch's generator, anew on each replay of a CUDA graph. An int
            repeats the call, with independent rows. With a tensor of seeds, a token depends only on
            its own row, settings, seed and offset.
        offset: an int, or one for each row. Under a fixed seed, give each step another.
        return_logprob: whether to return the log of each token's chance too, in float32.

    Returns:
        int64 tokens in the shape of the rows, or `(tokens, logprob)`.
    """
    if seed is None:
        check_logits(logits, "tokens")
        seed = torch.randint(2**62, logits.shape[:-1], device=logits.device)
    elif is_distributed(logits) and not isinstance(seed, Tensor):  # a shard's rows count from 0
        seed = reference.row_seeds(checks.checked_word("seed", seed), logits)
    given = temperature, top_k, top_p, min_p, seed, offset
    found = _call(SAMPLE, logits, given, (joint, return_logprob), backend)
    return found if return_logprob else found[0]


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    joint: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """The float32 distribution over the last axis that the four settings leave, in their order.

    Each setting is a number, or a tensor that broadcasts to the rows and whose values are clamped.
    A row with NaN or +inf, or only -inf, gives NaN. There is no gradient.

    Args:
        logits: `[..., tokens]` in float32, float16 or bfloat16, with any strides.
        temperature: divides the logits. 0 keeps only the best token.
        top_k: keeps exactly so many, with ties going to the lowest index. 0 or less keeps all.
        top_p: keeps the fewest best tokens that have this share of the top k's mass, one at least.
        min_p: keeps the tokens that have this share of the best one's chance.
        joint: makes `top_p` a share of the whole row's mass, as in SGLang.
        backend: `"auto"`, `"cuda"`, `"triton"` or `"torch"`. One that cannot serve the input raises
            ValueError.
    """
    return _call(PROBS, logits, (temperature, top_k, top_p, min_p, 0, 0), (joint, False), backend)  # type: ignore[no-any-return]


def _call(
    operator: Operator[Any],
    logits: Tensor,
    given: tuple[Any, ...],
    flags: tuple[bool, bool],
    backend: str,
) -> Any:
    tensors, numbers = [logits, *_NO_TENSORS], [*given, *flags]
    for i, x in enumerate(given):
        if isinstance(x, Tensor):
            tensors[i + 1], numbers[i] = x, _DEFAULTS[i]
    return operator.call(tuple(tensors), tuple(numbers), backend)


def _fake_sample(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    tokens = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
    return tokens, logits.new_empty(tokens.shape if rest[-1] else 0, dtype=torch.float32)


def _axes(wants_probs: bool, logits: Tensor, *rest: Any) -> Axes:
    rows = batch_labels(logits.ndim - 1)
    settings = [batch_labels(getattr(x, "ndim", 0)) for x in rest[: len(PER_ROW)]]
    results = [[*rows, None]] if wants_probs else [rows, rows if rest[-1] else [None]]
    return Axes([[*rows, None], *settings], results)


_operator = partial(
    Operator, table=dispatch.TABLE, check=checks.check, varying=PER_ROW, differentiable=False
)
SAMPLE = _operator(
    "sample",
    f"{SCHEMA} -> (Tensor, Tensor)",
    describe=partial(problem.describe, False),
    fake=_fake_sample,
    reference=reference.sample,
    axes=partial(_axes, False),
)
PROBS = _operator(
    "sampling_probs",
    f"{SCHEMA} -> Tensor",
    describe=partial(problem.describe, True),
    fake=lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32),
    reference=reference.sampling_probs,
    axes=partial(_axes, True),
)
