"""Softmax at any width, and the losses that a wide one is for."""

from rafters.softmax.loss.ops import (
    TokenLogprobs,
    cross_entropy,
    linear_cross_entropy,
    linear_token_logprobs,
    token_logprobs,
)
from rafters.softmax.ops import log_softmax, softmax

__all__ = [
    "TokenLogprobs",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "log_softmax",
    "softmax",
    "token_logprobs",
]
