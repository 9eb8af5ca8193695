"""The baselines' calls. Each takes `[rows, width, groups]` scores and each row's end."""

import importlib

import torch
from torch import Tensor

from rafters.bench.job import UnsupportedError
from rafters.bench.suites.topk.check import masked
from rafters.bench.suites.topk.scores import slice_length
from rafters.bench.timer import Call, Inputs

_TORCH_SLICE = 1 << 31  # scores; also keeps it on its 32-bit offsets
_SGLANG_K = 2048


def torch_indices(k: int, is_windowed: bool, sort: bool) -> Call:
    """Returns a tensor for each slice of rows. Only a real window costs it a masked copy."""

    def select(scores: Tensor, ends: Tensor) -> Tensor:
        rows = scores.movedim(1, -1)
        rows = masked(rows, ends[:, None]) if is_windowed else rows
        indices = rows.topk(k, sorted=False).indices
        indices = indices.sort().values if sort else indices
        return indices.masked_fill_(indices >= ends[:, None, None], -1) if is_windowed else indices

    def call(scores: Tensor, ends: Tensor) -> Inputs:
        step = slice_length(scores, _TORCH_SLICE)
        return tuple(map(select, scores.split(step), ends.split(step)))

    return call


def sglang_family(name: str, like: Tensor, like_ends: Tensor, k: int, sort: bool) -> Call:
    if like.dtype != torch.float32 or like.shape[2] > 1 or sort:
        raise UnsupportedError("it is measured on float32 rows of one group, without sorting")
    if k > _SGLANG_K or (name == "sgl_kernel" and k != _SGLANG_K):
        raise UnsupportedError(f"it does not take k={k}")
    if name == "sgl_kernel":
        library = importlib.import_module("sgl_kernel")
        return lambda scores, ends: library.fast_topk_v2(scores[..., 0], ends, k)

    v2 = importlib.import_module("sglang.kernels.ops.attention.dsv4")
    plan, offsets = v2.plan_topk_v2(like_ends), torch.zeros_like(like_ends)  # not timed

    def call(scores: Tensor, ends: Tensor) -> Tensor:
        out = ends.new_empty(len(ends), k)
        if name == "sglang paged":
            v2.topk_transform_paged_v2(scores[..., 0], ends, None, out, 1, plan)
        else:
            v2.topk_transform_ragged_v2(scores[..., 0], ends, out_offsets=offsets, out_indices=out)
        return out

    return call
