"""Inputs on which other top-k kernels have been reported wrong, each with its right result."""

import pytest
import torch

from harness import DEVICE, each
from rafters.selection import topk, topk_indices
from selection_checks import ANY_WIDTH, each_backend, each_kernel, k_for, width_for

INF, NAN = torch.inf, torch.nan


def columns(scores, k, backend, **bounds):
    """A row's result, with its columns sorted and any -1 left in place."""
    bounds = {name: torch.tensor(bound, device=DEVICE) for name, bound in bounds.items()}
    found = topk_indices(scores.to(DEVICE), k, backend=backend, **bounds).tolist()
    used = sum(column != -1 for column in found)
    return sorted(found[:used]) + found[used:]


@each([*ANY_WIDTH, "cuda.resident", "torch"])
def test_scores_that_share_their_leading_bits(backend):
    width = width_for(backend, 131_072)
    consecutive = (torch.arange(width, dtype=torch.int32) + 0x3F800000).view(torch.float32)
    assert columns(consecutive, 2048, backend) == list(range(width - 2048, width))
    x = torch.rand(1056 if DEVICE == "cuda" else 1, width, device=DEVICE)
    chosen = x.gather(1, topk_indices(x, 2048, backend=backend).long())
    assert torch.equal(chosen.sort(descending=True).values, x.topk(2048).values)


@each_backend
@pytest.mark.parametrize("width", [8, 40_000])
def test_windows_of_k_or_fewer(backend, width):
    x = torch.randn(width_for(backend, width))
    assert columns(x, 4, backend, starts=2, ends=6) == [2, 3, 4, 5]
    assert columns(x, 4, backend, starts=2, ends=5) == [2, 3, 4, -1]
    assert columns(x, 4, backend, ends=-1) == [-1] * 4
    assert columns(x, 4, backend, ends=0) == [-1] * 4
    assert columns(x, 4, backend, ends=1) == [0, -1, -1, -1]


@each_backend
def test_minus_infinity_is_a_score(backend):
    assert columns(torch.tensor([-INF, 3, -INF, -INF]), 3, backend) == [0, 1, 2]
    x = torch.full((width_for(backend, 131_072),), -INF)
    finite = (100 + torch.randperm(len(x) - 100)[:10]).tolist()
    x[finite] = torch.randn(10)
    assert columns(x, 30, backend) == [*range(20), *sorted(finite)]


@each_backend
@pytest.mark.parametrize("width", [8, 40_000])
def test_nan_is_a_score(backend, width):
    x = torch.full((width_for(backend, width),), NAN, device=DEVICE)
    assert columns(x, 2, backend) == [0, 1]
    x[3], x[5] = INF, -NAN
    assert topk(x, 5, backend=backend).indices.tolist() == [0, 1, 2, 4, 5]
    assert topk(x, 3, largest=False, backend=backend).indices.tolist() == [3, 0, 1]


@each_backend
def test_ties_go_to_the_lowest_columns_every_time(backend):
    width = width_for(backend, 4096)
    k = k_for(backend, width // 2)
    zeros = torch.zeros(500 if DEVICE == "cuda" else 2, width, device=DEVICE)
    zeros[:, ::3] = -0.0
    found = topk_indices(zeros, k, backend=backend).sort().values
    assert (found == torch.arange(k, device=DEVICE)).all()


@pytest.mark.gpu
@each_kernel
def test_two_streams_share_nothing(backend):
    ascending = torch.arange(width_for(backend, 131_072), dtype=torch.float32, device=DEVICE)
    rows, streams = (ascending, -ascending), (torch.cuda.Stream(), torch.cuda.Stream())
    results = ([], [])
    torch.cuda.synchronize()
    for _ in range(200):
        for row, stream, found in zip(rows, streams, results, strict=True):
            with torch.cuda.stream(stream):
                found.append(topk_indices(row, 32, backend=backend))
    torch.cuda.synchronize()
    for found, expected in zip(results, (ascending[-32:], ascending[:32]), strict=True):
        assert (torch.stack(found).sort().values == expected).all()
