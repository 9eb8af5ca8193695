"""The calls of TileOPs and `sgl_kernel`."""

import pytest
import torch

from harness import DEVICE
from rafters.selection import compat
from rafters.selection.compat import (
    TopkSelectorOp,
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
)
from selection_checks import assert_same_rows, each_backend


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@each_backend
@pytest.mark.parametrize("out_dtype", [torch.int32, "int64"])
def test_selector(backend, out_dtype):
    scores = torch.randn(2, 3, 90, 2, device=DEVICE)
    starts, ends = integers([[0, 5, 80], [9, 9, 0]]), integers([[90, 50, 83], [9, 70, 99]])
    op = TopkSelectorOp(2, 3, 90, 2, 4, torch.float32, out_dtype, tune=True, backend=backend)
    found = op(scores, starts, ends)
    assert found.shape == (2, 3, 2, 4)
    assert found.dtype == (torch.int64 if out_dtype == "int64" else out_dtype)
    for b, s, g in torch.cartesian_prod(*map(torch.arange, (2, 3, 2))).tolist():
        window = scores[b, s, starts[b, s] : ends[b, s], g]
        best = (window.topk(min(4, len(window))).indices + starts[b, s]).tolist()
        assert sorted(found[b, s, g].tolist()) == [-1] * (4 - len(best)) + sorted(best)


@each_backend
def test_fast_topk_counts_from_each_start(backend):
    scores = torch.arange(20.0, device=DEVICE).repeat(5, 1)
    lengths, starts = integers([10, 2, 2**31 - 1, -1, 5]), integers([5, 7, 16, 3, -4])
    found = fast_topk_v2(scores, lengths, 3, starts, backend=backend).sort().values
    assert found.tolist() == [[7, 8, 9], [-1, 0, 1], [1, 2, 3], [-1, -1, -1], [2, 3, 4]]
    assert fast_topk_v2(scores, lengths, 1, backend=backend).tolist() == [[9], [1], [19], [-1], [4]]


@each_backend
def test_transforms(backend):
    scores = torch.arange(20.0, device=DEVICE).repeat(3, 1)
    lengths, starts = integers([10, 1, 4]), integers([5, 7, 16])
    tables = integers([[100 * t + c for c in range(10)] for t in (1, 2, 3)])

    def fused(tables, sequences, starts):
        arguments = (scores, lengths, tables, integers(sequences), 2, starts)
        return fast_topk_transform_fused(*arguments, backend=backend).sort().values.tolist()

    assert fused(tables, [0, 1, 2, 3], None) == [[108, 109], [-1, 200], [302, 303]]
    assert fused(tables[:2], [0, 2, 3], None) == [[108, 109], [-1, 100], [202, 203]]
    assert fused(tables, [0, 1, 1, 3], starts) == [[108, 109], [-1, 300], [302, 303]]
    offsets = integers([1000, 2000, 0])
    found = fast_topk_transform_ragged_fused(scores, lengths, offsets, 2, starts, backend=backend)
    assert found.sort().values.tolist() == [[1008, 1009], [-1, 2000], [2, 3]]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "verify", "prefill", "ragged"])
def test_transforms_agree_with_sgl_kernel(kind):
    """On normal scores, where it is exact. It takes only k = 2048."""
    theirs = pytest.importorskip("sgl_kernel")
    rows, width = 48, 20_000
    sequences = integers(range(rows + 1) if kind == "decode" else [0, 4, 5, 30, rows])
    scores = torch.randn(rows, width, device=DEVICE)
    lengths = torch.randint(12_000, (rows,), dtype=torch.int32, device=DEVICE)
    lengths[:4] = integers([0, 1, 2048, 2049])
    starts = torch.randint_like(lengths, 8000) if kind in ("prefill", "ragged") else None
    tables = torch.randperm((len(sequences) - 1) * 12_000, dtype=torch.int32, device=DEVICE)
    name, mapping = "fast_topk_transform_fused", (tables.view(-1, 12_000), sequences)
    if kind == "ragged":
        name, mapping = "fast_topk_transform_ragged_fused", (torch.randint_like(lengths, 10**6),)
    found, expected = (
        getattr(library, name)(scores, lengths, *mapping, 2048, starts)
        for library in (compat, theirs)
    )
    assert_same_rows(found.sort().values, expected.sort().values)


def test_errors_name_the_callers_arguments():
    op = TopkSelectorOp(1, 3, 9, 1, 4, "float32", "int32")
    scores, bounds = torch.randn(1, 3, 9, 1, device=DEVICE), integers([[1, 2, 3]])
    with pytest.raises(ValueError, match=r"index_score has shape \(1, 2, 9, 1\).*\(1, 3, 9, 1\)"):
        op(scores[:, :2], bounds, bounds)
    with pytest.raises(TypeError, match=r"index_score must be float32, got torch\.float16"):
        op(scores.half(), bounds, bounds)
    with pytest.raises(ValueError, match=r"ends has shape \(1, 2\).*\(1, 3\)"):
        op(scores, bounds, bounds[:, :2])
    with pytest.raises(TypeError, match=r"out_dtype must be one of .*torch\.int16"):
        TopkSelectorOp(1, 3, 9, 1, 4, torch.float32, torch.int16)
    with pytest.raises(TypeError, match=r"lengths must be a torch\.Tensor, got int"):
        fast_topk_v2(scores[0, :, :, 0], 9, 4)
    with pytest.raises(ValueError, match="topk=-1 is out of range"):
        fast_topk_v2(scores[0, :, :, 0], bounds[0], -1)

    rows, table = scores[0, :, :, 0], integers([[0] * 9] * 2)
    with pytest.raises(ValueError, match=r"cu_seqlens_q \(2,\); .* 3 entries"):
        fast_topk_transform_fused(rows, bounds[0], table, integers([0, 3]), 4)
    with pytest.raises(TypeError, match="page_table_size_1 must be int32"):
        fast_topk_transform_fused(rows, bounds[0], table.long(), integers([0, 1, 3]), 4)
    with pytest.raises(ValueError, match=r"topk_indices_offset has shape \(2,\)"):
        fast_topk_transform_ragged_fused(rows, bounds[0], integers([0, 3]), 4)
