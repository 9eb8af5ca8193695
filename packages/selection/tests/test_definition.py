"""The "torch" backend, which the kernels are held to, agrees with Python's `sorted` and PyTorch."""

import math

import pytest
import torch

from harness import DEVICE, DTYPES
from rafters.selection import topk, topk_indices
from selection_checks import bits, hard_rows


def ranking(row, largest=True):
    """The columns, best first. `sorted` is stable in both directions."""
    levels = [(1, 0) if math.isnan(score) else (0, score) for score in row]
    return sorted(range(len(row)), key=levels.__getitem__, reverse=largest)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 40, 75, 76])  # the CPU sorts only for over half a row
def test_topk_ranks_as_python_does(dtype, largest, k):
    x = hard_rows(150, dtype)
    expected = [ranking(row, largest)[:k] for row in x.tolist()]
    values, indices = topk(x, k, largest=largest, backend="torch")
    assert indices.tolist() == expected
    assert torch.equal(bits(values), bits(x).gather(1, indices))
    unsorted = topk(x, k, largest=largest, sorted=False, backend="torch")
    assert unsorted.indices.tolist() == [sorted(row) for row in expected]


@pytest.mark.parametrize("levels", [2, 40, 10**9])
def test_each_row_alone_is_ranked_as_by_a_stable_sort(levels):
    """Alone, no other row's ties send it down the CPU's slower path."""
    for row in torch.randint(levels, (20, 300), device=DEVICE):
        expected = row.argsort(descending=True, stable=True)[:30]
        assert torch.equal(topk(row, 30, backend="torch").indices, expected)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_pytorchs_where_nothing_ties(dim, largest):
    x = torch.randperm(9 * 8 * 7, device=DEVICE).view(9, 8, 7).float()
    ours, theirs = topk(x, 5, dim, largest, backend="torch"), x.topk(5, dim, largest)
    assert torch.equal(ours.values, theirs.values)
    assert torch.equal(ours.indices, theirs.indices)


@pytest.mark.parametrize("k", [7, 70])
@pytest.mark.parametrize(("relative", "pages"), [(False, 17), (False, 9), (True, 9)])
def test_windows_and_pages(k, relative, pages):
    scores = hard_rows(50, torch.float32)
    starts, ends = torch.randint(-9, 60, (2, len(scores)), device=DEVICE)
    tables = torch.randint(1000, (5, pages), dtype=torch.int32, device=DEVICE)
    rows = torch.randint(5, (len(scores),), device=DEVICE)
    options = {"starts": starts, "ends": ends, "page_size": 3, "relative": relative}
    found = topk_indices(scores, k, page_table=tables[rows], backend="torch", **options)
    for row, start, end, table, result in zip(
        *(x.tolist() for x in (scores, starts, ends, tables[rows], found)), strict=True
    ):
        origin = max(start, 0) * relative
        columns = [c - origin for c in ranking(row) if start <= c < min(end, origin + 3 * pages)]
        expected = [table[c // 3] * 3 + c % 3 for c in sorted(columns[:k])]
        assert result == expected + [-1] * (k - len(expected))
    picked = topk_indices(scores, k, page_table=tables, table_rows=rows, backend="torch", **options)
    assert torch.equal(picked, found)
