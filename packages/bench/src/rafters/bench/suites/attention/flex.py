"""Compiled FlexAttention on tokens in row-major order, with a block mask built beforehand."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rafters.bench.suites.attention.calls import AttentionCall
from rafters.core.integers import ceil_div

_BLOCK = 128  # FlexAttention's default
_Axis = tuple[int, int, int, int]  # length, window, stride, dilation


def compiled(like: Tensor, options: Mapping[str, Any], is_backward: bool) -> AttentionCall:
    grid = like.shape[1:-2]
    window = (options[name] for name in ("kernel_size", "stride", "dilation"))
    mask = block_mask(list(zip(grid, *window, strict=True)), like.device)
    torch.compiler.reset()
    attend = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Any:
        # A backward that may overwrite what the forward saved can run only once.
        with torch._functorch.config.patch(donated_buffer=False):
            return attend(q, k, v, block_mask=mask, scale=options["scale"])

    return AttentionCall(
        forward,
        is_backward,
        to_own=lambda x: x.movedim(-2, 1).flatten(2, -2).contiguous(),
        view_as_ours=lambda x: x.unflatten(2, grid).movedim(1, -2),
    )


def _first_key(query: Tensor, length: int, size: int, stride: int, dilation: int) -> Tensor:
    group, at = query % dilation, query // dilation
    last = (length - group + dilation - 1) // dilation - size
    return group + dilation * (at - at % stride + stride // 2 - size // 2).clamp(min=0).minimum(
        last
    )


def block_mask(axes: Sequence[_Axis], device: torch.device) -> BlockMask:
    """`create_block_mask` visits every pair of tokens. This visits each row of each window."""
    lengths = [axis[0] for axis in axes]
    steps = [prod(lengths[i + 1 :]) for i in range(len(axes))]
    tokens, blocks = prod(lengths), ceil_div(prod(lengths), _BLOCK)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key >= 0
        for (length, size, stride, dilation), step in zip(axes, steps):  # noqa: B905  (traced)
            past = key // step % length - _first_key(
                query // step % length, length, size, stride, dilation
            )
            seen = seen & (past >= 0) & (past < size * dilation) & (past % dilation == 0)
        return seen

    query = torch.arange(tokens, device=device)[:, None]
    starts = torch.zeros_like(query)
    for i, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        starts = starts + step * _first_key(query // step % axis[0], *axis)
        if i < len(axes) - 1:
            rows = step * axis[3] * torch.arange(axis[1], device=device)
            starts = (starts[..., None] + rows).flatten(1)
    _, size, _, dilation = axes[-1]
    ends = starts + (size - 1) * dilation + 1

    def count(first: Tensor, end: Tensor) -> Tensor:
        """For each pair of blocks, how many rows' intervals of key blocks hold it."""
        base, bins = query // _BLOCK * (blocks + 1), blocks * (blocks + 1)
        opened, closed = (
            (base + x).flatten().bincount(minlength=bins) for x in (first, end.maximum(first))
        )
        return (opened - closed).view(blocks, -1).cumsum(1)[:, :-1]

    touched = count(starts // _BLOCK, (ends - 1) // _BLOCK + 1) > 0
    full = (count((starts + _BLOCK - 1) // _BLOCK, ends // _BLOCK) == _BLOCK) & (dilation == 1)
    lists: list[Any] = []
    for chosen in (touched & ~full, full):
        order = chosen.int().argsort(dim=1, descending=True, stable=True)
        lists += [x.int()[None, None] for x in (chosen.sum(1), order)]
    options: dict[str, Any] = {"mask_mod": sees, "seq_lengths": (tokens, tokens)}
    mask: BlockMask = BlockMask.from_kv_blocks(*lists, **options)
    return mask
