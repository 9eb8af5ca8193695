"""What a sampler's launcher knows about a call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rafters.core.backend import LogitsProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec, merge_batch_axes
from rafters.selection.problem import per_row
from rafters.selection.sampling.settings import PER_ROW, Settings

STRIDED = ("logits", *PER_ROW)
POINTERS = (*STRIDED, "tokens", "logprob", "probs")


@dataclass(frozen=True)
class Problem(LogitsProblem):
    options: Settings

    @property
    def width(self) -> int:
        return self.logits.shape[-1]


def describe(wants_probs: bool, logits: Tensor, *rest: Any) -> Problem:
    rows, given = logits.shape[:-1], zip(PER_ROW, rest, strict=False)
    settings = [per_row(name, x, rows) for name, x in given if x is not None]
    options = Settings(*rest[len(PER_ROW) :])
    if wants_probs:
        results = [TensorSpec.contiguous("probs", torch.float32, logits.shape)]
    else:
        logprob = ("logprob", rows) if options.return_logprob else ("nothing", (0,))
        results = [TensorSpec.contiguous("tokens", torch.int64, rows)]
        results.append(TensorSpec.contiguous(logprob[0], torch.float32, logprob[1]))
    merged = merge_batch_axes(TensorSpec.of("logits", logits), *settings)
    return Problem(
        options,
        tensors={x.name: x for x in (*merged, *results)},
        device=logits.device,
        gpu=gpu_of(logits.device),
        inputs=STRIDED,
        results=results,
        dtypes=[logits.dtype],
        empty=logits.numel() == 0,
    )
