"""The calls of other libraries, so that code written for them runs unchanged."""

import torch
from torch import Tensor

from rafters.core.backend import AUTO
from rafters.core.checks import (
    FLOAT_DTYPES,
    check_beside,
    check_device,
    check_tensor,
    checked_finite,
    shapes_differ,
)
from rafters.core.out import check_no_gradient
from rafters.selection.checks import check_logits, check_page_table, check_per_row, checked_count
from rafters.selection.ops import select
from rafters.selection.routing.ops import ROUTE_OUT

__all__ = [
    "TopkSelectorOp",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "topk_sigmoid",
    "topk_softmax",
]


class TopkSelectorOp:
    """TileOPs' selector for sparse attention, as `topk_indices` along axis 2.

    The four sizes are checked against each call's scores. `in_dtype` is theirs, and `out_dtype` is
    int32 or int64; either may be a name such as `"float32"`. `tune` is ignored: tiles are tuned
    ahead of time.
    """

    def __init__(
        self,
        batch: int,
        seq_len: int,
        seq_len_kv: int,
        kv_group: int,
        topk: int,
        in_dtype: torch.dtype | str,
        out_dtype: torch.dtype | str,
        tune: bool = False,
        *,
        backend: str = AUTO,
    ) -> None:
        self.batch = checked_count("batch", batch, 0)
        self.seq_len = checked_count("seq_len", seq_len, 0)
        self.seq_len_kv = checked_count("seq_len_kv", seq_len_kv, 0)
        self.kv_group = checked_count("kv_group", kv_group, 0)
        self.topk = checked_count("topk", topk, 0)
        self.in_dtype = _checked_dtype("in_dtype", in_dtype, FLOAT_DTYPES)
        self.out_dtype = _checked_dtype("out_dtype", out_dtype, (torch.int32, torch.int64))
        self.backend = backend

    def forward(self, index_score: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """From `[B, S, S_kv, G]` and two `[B, S]` to `[B, S, G, topk]` absolute columns."""
        shape = (self.batch, self.seq_len, self.seq_len_kv, self.kv_group)
        check_tensor("index_score", index_score, (self.in_dtype,))
        if shapes_differ(index_score.shape, shape):
            raise ValueError(
                f"index_score has shape {tuple(index_score.shape)}, and this operator was built "
                f"for {shape}"
            )
        check_per_row("starts", starts, shape[:2], index_score)
        check_per_row("ends", ends, shape[:2], index_score)
        tensors = (index_score, starts[..., None], ends[..., None], None, None, None)
        return select(tensors, self.topk, 2, backend=self.backend).to(self.out_dtype)

    def __call__(self, index_score: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        return self.forward(index_score, starts, ends)


def fast_topk_v2(
    score: Tensor,
    lengths: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
    *,
    backend: str = AUTO,
) -> Tensor:
    """`sgl_kernel`'s call, exact and for any `topk`: int32 `[rows, topk]`, padded with -1.

    Row i's window is `lengths[i]` columns from `row_starts[i]`, and its indices count from there.
    A start is first clamped to the row.
    """
    _check_windows(score, lengths, row_starts)
    return _select_relative((score, row_starts, lengths, None, None, None), topk, backend)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
    *,
    backend: str = AUTO,
) -> Tensor:
    """`fast_topk_v2`, with each index looked up in the page table of its row's sequence.

    Sequence s has the rows from `cu_seqlens_q[s]` up to `cu_seqlens_q[s + 1]`, and the table
    `page_table_size_1[s]`. As in `sgl_kernel`, a call without `row_starts` that has as many
    sequences as rows is a decode step: row i uses table i.
    """
    _check_windows(score, lengths, row_starts)
    table, table_rows = page_table_size_1, None
    check_page_table("page_table_size_1", table, score, is_indexed=True)
    check_tensor("cu_seqlens_q", cu_seqlens_q, (torch.int32, torch.int64))
    check_device("cu_seqlens_q", cu_seqlens_q, "the scores", score)
    if score.ndim != 2 or shapes_differ(cu_seqlens_q.shape, (table.shape[0] + 1,)):
        raise ValueError(
            f"score has shape {tuple(score.shape)} and cu_seqlens_q {tuple(cu_seqlens_q.shape)}; "
            f"they need two axes, and {table.shape[0] + 1} entries: one more than there are tables"
        )
    if row_starts is not None or table.shape[0] != score.shape[0]:
        rows = torch.arange(score.shape[0], dtype=cu_seqlens_q.dtype, device=score.device)
        table_rows = torch.searchsorted(cu_seqlens_q[1:].contiguous(), rows, right=True)
    return _select_relative((score, row_starts, lengths, table, table_rows, None), topk, backend)


def fast_topk_transform_ragged_fused(
    score: Tensor,
    lengths: Tensor,
    topk_indices_offset: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
    *,
    backend: str = AUTO,
) -> Tensor:
    """`fast_topk_v2`, with `topk_indices_offset[i]` added to row i's indices. -1 stays."""
    _check_windows(score, lengths, row_starts)
    check_per_row("topk_indices_offset", topk_indices_offset, score.shape[:-1], score)
    tensors = (score, row_starts, lengths, None, None, topk_indices_offset)
    return _select_relative(tensors, topk, backend)


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: Tensor | None = None,
    *,
    backend: str = AUTO,
) -> None:
    """`sgl_kernel`'s router: `route`, into float32 `topk_weights` and int32 `topk_ids`.

    Unlike `route`'s bias, this one is added to the logits, after any cap. So it also weighs.
    """
    check_logits(logits := gating_output, "experts", "gating_output")
    if cap := checked_finite("moe_softcapping", moe_softcapping):
        logits = cap * torch.tanh(logits.float() / cap)
    if correction_bias is not None:
        first = "gating_output", logits
        check_beside("correction_bias", correction_bias, logits.shape[-1:], FLOAT_DTYPES, first)
        logits = logits + correction_bias.float()
    _route_into(topk_weights, topk_ids, logits, None, "softmax", renormalize, backend)


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
    *,
    backend: str = AUTO,
) -> None:
    """As `topk_softmax`, with sigmoid scores. The bias is `route`'s: it only selects."""
    check_logits(gating_output, "experts", "gating_output")
    _route_into(
        topk_weights, topk_ids, gating_output, correction_bias, "sigmoid", renormalize, backend
    )


def _route_into(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    score: str,
    normalize: bool,
    backend: str,
) -> None:
    check_logits(weights, "the weights", "topk_weights")
    check_no_gradient("this call has none: `route` does", gating_output=logits)
    options = (weights.shape[-1], score, 1, 1, 1, normalize, 1.0)
    ROUTE_OUT.call((logits, bias, ids, weights), options, backend)


def _check_windows(score: Tensor, lengths: Tensor, row_starts: Tensor | None) -> None:
    check_tensor("score", score)
    check_per_row("lengths", lengths, score.shape[:-1], score)
    if row_starts is not None:
        check_per_row("row_starts", row_starts, score.shape[:-1], score)


def _select_relative(tensors: tuple[Tensor | None, ...], topk: int, backend: str) -> Tensor:
    if not isinstance(topk, Tensor):
        topk = checked_count("topk", topk, 0)
    return select(tensors, topk, -1, relative=True, lengths=True, backend=backend)


def _checked_dtype(name: str, value: object, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    for dtype in allowed:
        if value in (dtype, str(dtype).removeprefix("torch.")):
            return dtype
    raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}")
