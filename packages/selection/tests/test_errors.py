"""Bad arguments raise before any launch, with their name and value."""

import pytest
import torch

from harness import DEVICE
from rafters.selection import topk, topk_indices

X = torch.zeros(3, 10, device=DEVICE)


def integers(*shape, dtype=torch.int32, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor, got list"),
        ({"x": X.bool()}, TypeError, "x must be float32, .*int64, got torch.bool"),
        ({"k": 11}, ValueError, "k=11 is out of range for axis 1 of x; use 0 to 10"),
        ({"k": -1}, ValueError, "k=-1 is out of range"),
        ({"k": 2.0}, TypeError, "k must be an int, got 2.0"),
        ({"dim": 2}, ValueError, "dim=2 is out of range"),
        ({"largest": None}, TypeError, "largest must be a bool, got None"),
        ({"sorted": "yes"}, TypeError, "sorted must be a bool, got 'yes'"),
        ({"backend": "cuda.sort"}, ValueError, "backend='cuda.sort' is unknown"),
        ({"x": X.double(), "backend": "triton"}, ValueError, "not torch.float64"),
    ],
)
def test_topk(changes, error, message):
    topk(X, 2)  # a cached plan must not let a bad argument through
    with pytest.raises(error, match=message):
        topk(**{"x": X, "k": 2, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": -1}, ValueError, "k=-1 is out of range"),
        ({"scores": X.int()}, TypeError, "scores must be float32, .* got torch.int32"),
        ({"relative": 1}, TypeError, "relative must be a bool, got 1"),
        ({"table_rows": integers(3)}, ValueError, "table_rows picks rows of page_table, which is"),
        ({"table_rows": integers(3), "page_table": integers(10)}, ValueError, "needs two axes"),
        ({"table_rows": integers(2), "page_table": integers(2, 10)}, ValueError, "table_rows has"),
        ({"scores": X[0, :1].expand(2**31)}, ValueError, "scores has 2147483648 columns"),
        ({"starts": 3}, TypeError, "starts must be a torch.Tensor, got int"),
        ({"ends": X[:, 0]}, TypeError, "ends must be int32 or int64, got torch.float32"),
        ({"ends": integers(2)}, ValueError, r"ends has shape \(2,\), and must broadcast to \(3,\)"),
        ({"ends": integers(3, 1)}, ValueError, r"ends has shape \(3, 1\)"),
        ({"ends": integers(3, device="meta")}, ValueError, "ends is on meta"),
        ({"sort_indices": 1}, TypeError, "sort_indices must be a bool, got 1"),
        ({"page_size": 0}, ValueError, "page_size=0 is out of range"),
        ({"page_table": integers(3), "page_size": 3}, ValueError, "must list 4 pages"),
        ({"page_table": integers()}, ValueError, r"page_table has shape \(\)"),
        ({"page_table": integers(2, 10)}, ValueError, r"page_table, .* has shape \(2,\)"),
        ({"page_table": integers(10, dtype=torch.int64)}, TypeError, "page_table must be int32"),
        ({"out": integers(3, 3)}, ValueError, r"out must have shape \(3, 2\) .* got \(3, 3\)"),
        ({"out": integers(3, 2, device="meta")}, ValueError, "out must have .* on meta"),
        ({"out": integers(3, 2, dtype=torch.int64)}, TypeError, "out must be int32"),
        ({"out": integers(1, 2).expand(3, 2)}, ValueError, "may share memory"),
        ({"out": X.view(torch.int32)[:, 8:]}, ValueError, "out overlaps scores"),
    ],
)
def test_topk_indices(changes, error, message):
    topk_indices(X, 2, out=integers(3, 10)[:, 8:])
    with pytest.raises(error, match=message):
        topk_indices(**{"scores": X, "k": 2, **changes})
    assert not X.any()


def test_out_may_touch_an_input_but_not_overlap_it():
    memory = integers(16)
    topk_indices(X, 2, ends=memory[:3], out=memory[3:9].view(3, 2))
    topk_indices(X, 2, ends=memory[6:9], out=memory[:6].view(3, 2))
    for ends, out in ((memory[4:7], memory[6:12]), (memory[5:8], memory[:6])):
        with pytest.raises(ValueError, match="out overlaps ends"):
            topk_indices(X, 2, ends=ends, out=out.view(3, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "k", "dtype", "message"),
    [
        ("cuda.warp", 2, torch.float32, "up to 512 scores, not 50000"),
        ("cuda.network", 33, torch.float32, "k up to 32 in this dtype, not 33"),
        ("cuda.stream", 40_000, torch.float32, "k=40000 do not fit"),
        ("cuda", 2, torch.int32, "it takes floats, not torch.int32"),
    ],
)
def test_a_named_backend_refuses(backend, k, dtype, message):
    with pytest.raises(ValueError, match=message):
        topk(torch.zeros(50_000, dtype=dtype, device=DEVICE), k, backend=backend)
