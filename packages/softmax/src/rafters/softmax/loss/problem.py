"""What a launcher knows about a call on logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rafters.core.backend import LogitsProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec, merge_batch_axes
from rafters.softmax.loss.options import STATISTICS, Kind, Options

GRADS = ("grad", "grad_entropy", "grad_lse")
FORWARD_INPUTS = ("logits", "target", "weight")
BACKWARD_INPUTS = (*FORWARD_INPUTS, "statistics", "total_weight", *GRADS)
FUSED_INPUTS = (*FORWARD_INPUTS, "total_weight", "loss", "out")
STRIDED = ("logits", "out", "target", "statistics", *GRADS)
"""The tensors that are addressed as rows. The other results are contiguous."""
POINTERS = (*STRIDED, "total_weight", "weight", "loss", "logprob", "entropy", "lse")
"""The first tensors of the kernels on rows."""

_SUMMED_BY_A_BLOCK = 2**13


@dataclass(frozen=True)
class Problem(LogitsProblem):
    """The tensor `out` is the logits' gradient."""

    kind: Kind
    options: Options
    forward: bool  # whether it computes the statistics. It may write the gradient as well.

    @property
    def backward(self) -> bool:
        return "out" in self.tensors

    @property
    def classes(self) -> int:
        return self.logits.shape[-1]

    @property
    def terms(self) -> TensorSpec | None:
        """Scratch memory for each row's loss and target weight, which a reduction sums."""
        if self.kind != "cross_entropy" or self.backward or self.options.reduction == "none":
            return None
        return TensorSpec.contiguous("terms", torch.float32, (self.rows, 2))

    def sums(self) -> list[tuple[TensorSpec, TensorSpec | None]]:
        """For each launch of a reduction: the pairs that it reads, and those that its blocks write.
        The last has one block, which writes the results."""
        if (terms := self.terms) is None:
            return []
        if self.rows <= _SUMMED_BY_A_BLOCK:
            return [(terms, None)]
        parts = TensorSpec.contiguous("parts", torch.float32, (128, 2))
        return [(terms, parts), (parts, None)]

    @property
    def constants(self) -> dict[str, bool]:
        return constants(self.kind, self.options, self.forward, self.backward)


def constants(kind: Kind, options: Options, forward: bool, backward: bool) -> dict[str, bool]:
    """What the kernels of both languages are compiled for."""
    smooths = options.label_smoothing > 0
    return {
        "FORWARD": forward,
        "BACKWARD": backward,
        "IS_LOSS": kind == "cross_entropy",
        "IS_PART": kind == "logit_statistics",
        "SMOOTHS": smooths,
        "ENTROPY": kind != "cross_entropy" and not smooths,
        "CAPPED": options.softcap is not None,
    }


def result_shapes(kind: Kind, rows: Sequence[int], reduction: str) -> dict[str, Sequence[int]]:
    statistics = {"statistics": (*rows, STATISTICS)}
    if kind == "cross_entropy":
        loss, total_weight = (rows, (0,)) if reduction == "none" else ((), ())
        return {"loss": loss, **statistics, "total_weight": total_weight}
    names = ("logprob", "entropy", "lse") if kind == "token_logprobs" else ()
    return dict.fromkeys(names, rows) | statistics


def describe(kind: Kind, names: Sequence[str], *arguments: Any) -> Problem:
    logits, options = arguments[0], Options(*arguments[len(names) :])
    given = zip(names, arguments, strict=False)
    tensors = {name: TensorSpec.of(name, x) for name, x in given if x is not None}
    rows, is_forward = logits.shape[:-1], "grad" not in names
    if "out" in names:
        results = []
        scratch = TensorSpec.contiguous("statistics", torch.float32, (*rows, STATISTICS))
        tensors.setdefault("statistics", scratch)
    elif is_forward:
        shapes = result_shapes(kind, rows, options.reduction)
        results = [TensorSpec.contiguous(x, torch.float32, shapes[x]) for x in shapes]
    else:
        results = [TensorSpec.contiguous("out", logits.dtype, logits.shape)]
    tensors |= {x.name: x for x in results}

    def as_rows(x: TensorSpec) -> TensorSpec:
        if len(x.shape) > len(rows):
            return x
        x = x.expand(rows)
        return replace(x, shape=(*rows, 1), strides=(*x.strides, 1))

    merged = merge_batch_axes(*(as_rows(tensors[name]) for name in STRIDED if name in tensors))
    return Problem(
        kind,
        options,
        is_forward,
        tensors=tensors | {x.name: x for x in merged},
        device=logits.device,
        gpu=gpu_of(logits.device),
        inputs=names,
        results=results,
        dtypes=[x.dtype for name, x in tensors.items() if name != "target"],
        empty=logits.numel() == 0,
    )
