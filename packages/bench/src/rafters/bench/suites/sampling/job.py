"""The inputs, the check and each implementation's call for one workload of the sampler."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.bench.job import UnsupportedError, kernel_of
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import backend_of, is_ours
from rafters.selection import sample, sampling_probs

_PER_ROW = ("temperature", "top_k", "top_p")
_MASS_SLACK = 2e-4  # rounding may move top-p's cut by a token, and each draw by that token's mass
_LOGIT_SLACK = 0.1  # a rival may compute in 16 bits


class Job:
    """The inputs are the logits, a seed for each row, and with `per_row` three settings. Those make
    a quarter of the rows each greedy, unfiltered, top-k with top-p, and top-p."""

    is_gradient = False

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        dtype: str,
        spread: float,
        mean: float = 0.0,
        per_row: bool = False,
        unseeded: bool = False,
        probs: bool = False,
        logprob: bool = False,
        **settings: Any,
    ) -> None:
        self._settings, self._unseeded, self._probs = settings, unseeded, probs
        self._logprob = logprob
        logits = torch.randn(*shape, generator=generator, device=generator.device) * spread + mean
        seeds = torch.arange(shape[0], device=generator.device)
        choices = ([0, 0.7, 0.7, 0.7], [0, 0, 50, 0], [1, 1, 0.9, 0.9]) if per_row else ()
        each = [torch.tensor(x, device=generator.device)[seeds % 4] for x in choices]
        self.inputs: Inputs = (logits.to(getattr(torch, dtype)), seeds, *each)

    def _given(self, each: Sequence[Tensor], **more: str) -> dict[str, Any]:
        return self._settings | dict(zip(_PER_ROW, each, strict=False)) | more

    def oracle(self) -> Result:
        logits, seeds, *each = self.inputs
        given = self._given(each, backend="torch")
        return sampling_probs(logits, **given), sample(logits, **given, seed=seeds)

    def fault(self, results: Inputs, oracle: Inputs, is_ours: bool) -> str | None:
        """A token must be one that can be drawn; under our seeds, the one that is."""
        probs, expected = oracle
        if self._probs:
            is_wrong = (results[0] - probs).abs().sum(-1) > 1e-3
        elif is_ours and not self._unseeded:
            ends = torch.stack([results[0], expected], -1).sort().values
            through = probs.cumsum(-1).gather(-1, ends)
            between = through[:, 1] - through[:, 0] - probs.gather(-1, ends)[:, 1]
            is_wrong = (between > _MASS_SLACK) | self._is_below_the_kept(results[0], probs)
        else:
            is_wrong = self._is_below_the_kept(results[0], probs)
        wrong = int(is_wrong.sum())
        return f"{wrong:,} of {len(probs):,} rows are wrong" if wrong else None

    def _is_below_the_kept(self, tokens: Tensor, probs: Tensor) -> Tensor:
        logits = self.inputs[0].float()
        lowest = logits.where(probs > 0, torch.inf).amin(-1)
        return logits.gather(-1, tokens.long()[:, None])[:, 0] < lowest - _LOGIT_SLACK

    def kernel(self, backend: str) -> str:
        return kernel_of(self._ours(backend), self.inputs)

    def _ours(self, backend: str) -> Call:
        """The time of a draw can depend on its luck, so each call in a graph has its own offset."""
        steps = itertools.count()

        def call(logits: Tensor, seeds: Tensor, *each: Tensor) -> Any:
            given = self._given(each, backend=backend)
            if self._probs:
                return sampling_probs(logits, **given)
            offset = (
                next(steps) if logits.is_cuda and torch.cuda.is_current_stream_capturing() else 0
            )
            return sample(
                logits,
                **given,
                seed=None if self._unseeded else seeds,
                offset=offset,
                return_logprob=self._logprob,
            )

        return call

    def call(self, implementation: str) -> Call:
        if is_ours(implementation):
            return self._ours(backend_of(implementation))
        if implementation == "torch":
            return lambda logits, _, *each: _in_torch(logits, self._probs, **self._given(each))
        return _flashinfer(implementation, **self._settings)


def _in_torch(
    logits: Tensor,
    wants_probs: bool,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """With `topk` where it can, and else a sort. It draws by exponential noise, as vLLM does."""
    x, order = logits.float(), None
    if isinstance(temperature, Tensor):
        x, order = (x / temperature.clamp(min=1e-30)[:, None]).sort(descending=True)
        is_cut = (
            torch.arange(x.shape[-1], device=x.device) >= top_k.where(top_k > 0, 2**62)[:, None]
        )
        x, top_p = x.masked_fill(is_cut, -torch.inf), top_p[:, None]
    elif temperature == 0:
        return logits.argmax(-1)
    else:
        if top_k or top_p < 1:
            x, order = x.topk(top_k) if top_k else x.sort(descending=True, stable=True)
        x = x if temperature == 1 else x / temperature
    probs = x.softmax(-1)
    if isinstance(top_p, Tensor) or top_p < 1:
        probs = probs * (probs.cumsum(-1) - probs < top_p)
    if min_p:
        probs = probs * (probs >= min_p * probs.amax(-1, keepdim=True))
    if wants_probs and order is not None:
        return probs.new_zeros(logits.shape).scatter_(
            -1, order, probs / probs.sum(-1, keepdim=True)
        )
    places = (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
    return (places if order is None else order.gather(-1, places))[:, 0]


def _flashinfer(name: str, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Call:
    """Its samplers from logits take no temperature, and the others follow its softmax."""
    library = importlib.import_module("flashinfer.sampling")
    steps, own = itertools.count(0, 2**10), "philox_" * (name == "flashinfer cake")

    def seed() -> dict[str, int]:  # a captured call needs them
        return {f"{own}seed": 1, f"{own}offset": next(steps)}

    filters = [top_k] * bool(top_k) + [top_p] * (top_p < 1)
    prefix = "top_k_" * bool(top_k) + "top_p_" * (top_p < 1)
    if name == "flashinfer":
        if temperature != 1:
            raise UnsupportedError("it takes no temperature")
        draw = getattr(library, f"{prefix}sampling_from_logits")
        return lambda logits, _: draw(logits, *filters, **seed())
    home = importlib.import_module("flashinfer.cake_sampling") if own else library
    draw = getattr(home, f"{prefix}sampling_from_probs")
    return lambda logits, _: draw(library.softmax(logits, temperature), *filters, **seed())
