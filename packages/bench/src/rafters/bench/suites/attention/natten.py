"""NATTEN at its best. It does not tune itself, so each backend and tile shape is timed."""

import importlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from rafters.bench.suites.attention.calls import AttentionCall
from rafters.bench.timer import DeviceTimer, Inputs

Settings = dict[str, Any]

# Above this, all settings are first tried on one image and two heads. Cut from a faster call, that
# would leave the GPU idle and rank them wrongly.
_SLOW_SECONDS = 2.5e-2
_FINALISTS = 4  # of each backend
_HOPELESS = 2.0  # times the best time so far
_ALL_SPLITS = 1 << 16  # NATTEN lowers it to the number of key tiles


def tuned(inputs: Inputs, options: Mapping[str, Any], is_backward: bool) -> AttentionCall:
    natten = importlib.import_module("natten")
    inputs = tuple(x.contiguous() for x in inputs)
    function = getattr(natten, f"na{inputs[0].ndim - 3}d")
    errors: list[Exception] = []

    def call_with(settings: Settings) -> AttentionCall:
        forward = partial(function, **options, **settings)
        detail = " ".join(map(_shown, settings.values()))
        return AttentionCall(forward, is_backward, torch.Tensor.contiguous, detail=detail)

    def timed(candidates: Sequence[Settings], on: Inputs) -> Iterator[tuple[float, Settings]]:
        for settings in candidates:
            try:
                yield DeviceTimer(call_with(settings), [on]).sample(), settings
            except (RuntimeError, ValueError) as error:  # not in this build, or not for this input
                errors.append(error.with_traceback(None))

    candidates = list(_candidates(natten, inputs[-3:], is_backward))
    if (first := next(timed(candidates, inputs), None)) is None:
        raise errors[0] if errors else RuntimeError("no fused backend takes this input")
    small = tuple(x[:1, ..., :2, :].contiguous() for x in inputs)
    ranked = sorted(timed(candidates, small if first[0] > _SLOW_SECONDS else inputs), key=_seconds)
    finalists = [first[1]]
    for backend in dict.fromkeys(settings["backend"] for settings in candidates):
        own = [s for t, s in ranked if s["backend"] == backend and t < _HOPELESS * ranked[0][0]]
        finalists += own[:_FINALISTS]
        if own and is_backward and backend == "cutlass-fna":
            finalists += _with_knobs(own[0], inputs[0].ndim - 3)
    return call_with(min(timed(finalists, inputs), key=_seconds)[1])


def _candidates(natten: Any, qkv: Inputs, is_backward: bool) -> Iterator[Settings]:
    qkv = tuple(x.detach().requires_grad_(is_backward) for x in qkv)
    for backend, family in (("hopper-fna", "cutlass_hopper_fna"), ("cutlass-fna", "cutlass_fna")):
        prefix, kind = ("backward_", "bwd_configs") if is_backward else ("", "configs")
        for config in getattr(natten, f"get_{kind}_for_{family}")(*qkv):
            is_scheduled = backend == "hopper-fna" and not is_backward
            queries, keys = config[0] if is_scheduled else config
            tiles = {f"{prefix}q_tile_shape": queries, f"{prefix}kv_tile_shape": keys}
            schedule = {"kernel_schedule": config[1]} if is_scheduled else {}
            yield {"backend": backend, **tiles, **schedule}


def _with_knobs(settings: Settings, rank: int) -> list[Settings]:
    splits = (None, (1,) * rank, (_ALL_SPLITS,) * rank)
    return [
        settings | {"backward_kv_splits": split, "backward_use_pt_reduction": in_torch}
        for split, in_torch in itertools.product(splits, (False, True))
    ]


def _seconds(timed: tuple[float, Settings]) -> float:
    return timed[0]


def _shown(value: Any) -> str:
    return (
        "x".join(map(str, value))
        if isinstance(value, tuple)
        else getattr(value, "name", str(value))
    )
