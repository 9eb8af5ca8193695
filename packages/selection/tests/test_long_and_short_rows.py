"""`cuda.radix` with each way to share a row, and `cuda.network` with each size of its list."""

import pytest
import torch

from harness import DEVICE, DTYPES, run_launches
from rafters.selection import topk
from rafters.selection.cuda import radix
from rafters.selection.problem import describe_topk
from selection_checks import assert_same_rows, bits, check_indices, check_topk, hard_rows

pytestmark = pytest.mark.gpu


@pytest.mark.sweep(by=("tile",), most=2)
@pytest.mark.sized_for_hopper
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tile", "ks"),
    [
        (radix.Tile(32), (3, 200)),
        (radix.Tile(256), (16, 100, 2000, 30_000)),
        (radix.Tile(512, 5), (1, 40, 400)),
        (radix.Tile(512, 5, cooperative=True), (200, 3000, 99_000)),
    ],
    ids=["warp", "block", "merged", "cooperative"],
)
@pytest.mark.parametrize("sort", [False, True])
def test_radix_tiles_on_hard_rows(tile, ks, dtype, sort):
    x, largest = hard_rows(100_003, dtype), dtype != torch.float16
    for k in ks:
        problem = describe_topk(x, k, 1, largest, sort)
        values, indices = run_launches(problem, radix.launches(problem, tile), x)
        expected = topk(x, k, 1, largest, sort, backend="torch")
        assert_same_rows(indices, expected.indices)
        assert_same_rows(bits(values), bits(expected.values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_row_on_the_whole_gpu(dtype):
    width = 3_000_001
    for row in hard_rows(width, dtype)[:18]:
        for k in (7, 30_000, width - 5):
            check_topk(row, k, "auto", sorted=k < 10**6)
    check_topk(row, 10**6, "auto")
    for start, end in ((5, 90), (1_000_003, 2_500_000), (0, 4000)):
        window = {"starts": torch.tensor(start).cuda(), "ends": torch.tensor(end).cuda()}
        check_indices(row, 100, "cuda.radix", **window)
        check_indices(row, 3000, "cuda.radix", **window)


def test_four_streams_that_each_want_the_whole_gpu():
    rows = torch.randn(4, 4_000_000, device=DEVICE)
    streams, found = [torch.cuda.Stream() for _ in rows], {}
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, row in zip(streams, rows, strict=True):
            with torch.cuda.stream(stream):
                found[stream] = topk(row, 20_000).values
    torch.cuda.synchronize()
    assert_same_rows(torch.stack([*found.values()]), rows.topk(20_000).values)


def test_a_long_row_does_not_wait_for_the_gpu():
    x = torch.randn(4_000_000, device=DEVICE)
    expected, graph = topk(x, 50_000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = topk(-x, 50_000, largest=False)
    for _ in range(2):
        graph.replay()
        assert_same_rows(found.indices, expected.indices)


@pytest.mark.sweep(by=("width",), most=1)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "k"), [(4, 2), (5, 1), (11, 3), (30, 8), (96, 20), (2048, 64)])
def test_many_short_rows(width, k, dtype):
    x = hard_rows(width, dtype).repeat(701, 1)
    check_topk(x[1:], k, "cuda.network", largest=dtype != torch.float16)
    check_topk(x.T.contiguous(), k, "cuda.network", dim=0, sorted=False)
    check_indices(x, k, "cuda.network", ends=torch.randint(width + 1, (len(x),), device=DEVICE))
