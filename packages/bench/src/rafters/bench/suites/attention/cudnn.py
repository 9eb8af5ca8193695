"""cuDNN's dense backward on a long sequence: the rate that a large window can hope for."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rafters.bench.backward import recorded
from rafters.bench.timer import Call
from rafters.bench.workload import DENSE_CHANNELS, DENSE_TOKENS


def dense_backward(like: Tensor) -> Call:
    """It has tensors of its own, with the head dim and dtype of `like`, and ignores its inputs."""
    shape = 1, DENSE_CHANNELS // like.shape[-1], DENSE_TOKENS, like.shape[-1]
    tensors = (torch.randn(shape, dtype=like.dtype, device=like.device) for _ in range(4))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        backward = recorded(scaled_dot_product_attention, *tensors)
    return lambda *_: backward()
