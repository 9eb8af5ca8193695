"""The calls of TileOPs and `sgl_kernel`."""

import pytest
import torch

from harness import DEVICE
from rafters.selection.compat import TopkSelectorOp, fast_topk_v2
from selection_checks import each_backend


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
