"""Attention in three steps, as older models compute it. Tensors are views with heads last."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rafters.attention import compat
from rafters.attention.unfused.registration import QK
from rafters.softmax import softmax


def attend(q: Tensor, k: Tensor, v: Tensor, *, scale: float, backend: str, **window: Any) -> Tensor:
    qk, av = (getattr(compat, f"na{q.ndim - 3}d_{step}") for step in ("qk", "av"))
    q, k, v = (x.movedim(-2, 1) for x in (q, k, v))
    size, dilation = window["kernel_size"], window["dilation"]
    weights = softmax(qk(q, k, size, dilation, backend=backend), scale=scale, backend=backend)
    out: Tensor = av(weights, v, size, dilation, backend=backend)
    return out.movedim(1, -2)


def kernel(q: Tensor, k: Tensor, window: Mapping[str, Any], backend: str) -> str:
    tensors = (q.movedim(-2, 1), k.movedim(-2, 1), None, None)
    options = (window["kernel_size"], window["dilation"], False)
    return QK[q.ndim - 3].select(tensors, options, backend)[0].name
