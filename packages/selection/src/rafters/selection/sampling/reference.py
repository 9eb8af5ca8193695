"""The `"torch"` backend, and the definition, in float64.

A draw inverts the cumulative distribution, in the order of the columns. Its uniform number is
(word + 1/2) / 2^32, from the first word of Philox4x32-10. The key is the row's seed, and the
counter is its offset and then the number of the attempt.

Attempt 0 draws from what the filters keep. But top-p's cut takes passes to find, so a row with no
other filter first tries rejection sampling, as FlashInfer does. Attempt 1 draws from the whole row,
and each later one from the tokens that rank ahead of the last. The first token that top-p keeps is
the result. If there is none after ATTEMPTS, attempt 0's is.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rafters.core.tracing import is_readable_on_cpu
from rafters.selection.reference import winners
from rafters.selection.sampling.settings import ATTEMPTS, INTEGERS, PER_ROW, SEED_STEP, Settings

_WORD = 2**32 - 1


def philox(seed: Tensor, offset: Tensor, attempt: Tensor) -> Tensor:
    """In int64, whose products wrap around and so keep all 64 bits."""
    c, k = [offset & _WORD, offset >> 32 & _WORD, attempt, attempt * 0], [seed, seed >> 32]
    for _ in range(10):
        a, b = c[0] * 0xD2511F53, c[2] * 0xCD9E8D57
        c = [(b >> 32 ^ c[1] ^ k[0]) & _WORD, b, (a >> 32 ^ c[3] ^ k[1]) & _WORD, a]
        k = [k[0] + 0x9E3779B9, k[1] + 0xBB67AE85]
    return c[0]


def row_seeds(seed: int, logits: Tensor) -> Tensor:
    rows = logits.shape[:-1]
    return torch.arange(rows.numel(), device=logits.device).view(rows) * SEED_STEP + seed


def _setting(name: str, logits: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    """With an axis for the columns."""
    index, dtype = PER_ROW.index(name), torch.int64 if name in INTEGERS else torch.float64
    if (given := arguments[index]) is not None:
        return given.detach().to(dtype)[..., None]  # type: ignore[no-any-return]
    number = arguments[len(PER_ROW) + index]
    if name == "seed":
        return row_seeds(number, logits)[..., None]
    return torch.full((1,), number, dtype=dtype, device=logits.device)


class _Filtered(NamedTuple):
    shares: Tensor  # each token's chance over the best one's. Without a distribution, some are NaN.
    kept: Tensor  # those, or 0
    ranks: Tensor | None  # None if no row has top-k or top-p
    has_only_top_p: Tensor


def _filtered(logits: Tensor, *arguments: Any) -> _Filtered:
    temperature, k, p, min_p = (_setting(x, logits, arguments) for x in PER_ROW[:4])
    is_greedy, x, width = ~(temperature > 0), logits.detach().double(), logits.shape[-1]
    temperature = torch.where(is_greedy, 1, temperature.clamp(max=1e300))
    k = torch.where(is_greedy, 1, k)
    shares = ((x * 0.5 - x.amax(-1, keepdim=True) * 0.5) / temperature * 2).exp()
    is_kept, ranks, has_top_k = ~(shares < min_p.clamp(max=1)), None, (k > 0) & (k < width)
    numbers = Settings(*arguments[len(PER_ROW) :])
    has_tensors = any(x is not None for x in arguments[:3])
    if has_tensors or numbers.temperature == 0 or numbers.top_k > 0 or numbers.top_p < 1:
        count = width
        if is_readable_on_cpu(logits) and k.numel() > 0:  # no need to sort past the largest k
            count = int(k.where(has_top_k, width).max())
        order = winners(logits.detach(), count, largest=True, by_score=True)
        places, ranked = torch.arange(count, device=logits.device), shares.gather(-1, order)
        is_in_top_k = (places < k) | ~has_top_k
        total = (shares if numbers.joint else ranked * is_in_top_k).sum(-1, keepdim=True)
        is_in_top_p = (ranked.cumsum(-1) - ranked < p * total) | (places == 0) | ~(p < 1)
        ranks = torch.full_like(x, count, dtype=torch.int64).scatter(
            -1, order, places.expand_as(order)
        )
        is_kept = is_kept & (ranks < (is_in_top_k & is_in_top_p).long().sum(-1, keepdim=True))
    return _Filtered(shares, shares * is_kept, ranks, (p < 1) & ~has_top_k & ~(min_p > 0))


def sampling_probs(logits: Tensor, *arguments: Any) -> Tensor:
    kept = _filtered(logits, *arguments).kept
    return (kept / kept.sum(-1, keepdim=True)).float().contiguous()


def _draw(shares: Tensor, uniform: Tensor) -> Tensor:
    is_past = (shares.cumsum(-1) > uniform * shares.sum(-1, keepdim=True)) & (shares > 0)
    return is_past.int().argmax(-1, keepdim=True)


def sample(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    shares, kept, ranks, is_open = _filtered(logits, *arguments)
    numbers = Settings(*arguments[len(PER_ROW) :])
    seed, offset = (_setting(name, logits, arguments) for name in ("seed", "offset"))
    words = philox(seed, offset, torch.arange(ATTEMPTS + 1, device=logits.device))
    plain, *uniforms = ((words.double() + 0.5) / 2**32).split(1, -1)
    tokens = _draw(kept, plain)
    if ranks is not None and (arguments[2] is not None or numbers.top_p < 1):
        for uniform in uniforms:
            if is_readable_on_cpu(is_open) and not is_open.any():
                break
            drawn = _draw(shares, uniform)
            is_accepted = is_open & (kept.gather(-1, drawn) > 0)
            tokens, is_open = torch.where(is_accepted, drawn, tokens), is_open & ~is_accepted
            shares = shares * (ranks < ranks.gather(-1, drawn))
    total = kept.sum(-1, keepdim=True)
    found = torch.where(total.isnan(), -1, tokens).squeeze(-1).contiguous()
    if not numbers.return_logprob:
        return found, total.new_empty(0, dtype=torch.float32)
    return found, (kept.gather(-1, tokens) / total).log().float().squeeze(-1).contiguous()
