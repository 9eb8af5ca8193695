"""What a router's launcher knows about a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rafters.core.backend import LogitsProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec, merge_batch_axes
from rafters.selection.routing.options import Options

STRIDED = ("logits", "weights", "experts", "dlogits")
POINTERS = (*STRIDED, "bias")


@dataclass(frozen=True)
class Problem(LogitsProblem):
    """A backward's `weights` are their gradient."""

    options: Options  # with one group, unless groups are dropped

    @property
    def experts(self) -> int:
        return self.logits.shape[-1]

    @property
    def constants(self) -> dict[str, bool | int]:
        """What the kernels of both languages are compiled for."""
        options = self.options
        return {
            "K": int(options.k),
            "SIGMOID": options.is_sigmoid,
            "NORMALIZE": options.normalize,
            "GROUPS": options.groups,
            "KEPT_GROUPS": options.kept_groups,
            "GROUP_TOP": options.group_top,
        }


def describe(names: Sequence[str], logits: Tensor, *rest: Any) -> Problem:
    given = zip(names, (logits, *rest), strict=False)
    tensors = {name: TensorSpec.of(name, x) for name, x in given if x is not None}
    options, results = Options(*rest[len(names) - 1 :]), []
    if is_backward := "bias" not in names:
        results = [TensorSpec.contiguous("dlogits", logits.dtype, logits.shape)]
    elif "experts" not in names:
        kinds = {"weights": torch.float32, "experts": torch.int32}
        shape = (*logits.shape[:-1], options.k)
        results = [TensorSpec.contiguous(name, dtype, shape) for name, dtype in kinds.items()]
    if is_backward or options.kept_groups == options.groups:
        options = options._replace(groups=1, kept_groups=1, group_top=1)
    tensors |= {x.name: x for x in results}
    merged = merge_batch_axes(*(tensors[name] for name in STRIDED if name in tensors))
    return Problem(
        options,
        tensors=tensors | {x.name: x for x in merged},
        device=logits.device,
        gpu=gpu_of(logits.device),
        inputs=names,
        results=results,
        dtypes=[x.dtype for name, x in tensors.items() if name != "experts"],
        empty=logits.numel() * options.k == 0,
    )
