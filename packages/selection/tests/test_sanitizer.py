"""compute-sanitizer finds nothing in any kernel, at ragged sizes and on the slow paths."""

import sys

import pytest
import torch

from harness import each_tool, run_launches, run_sanitized
from rafters.selection import topk, topk_indices
from rafters.selection.cuda import radix
from rafters.selection.problem import describe_topk
from selection_checks import each_kernel, hard_rows, k_for, width_for

TILES = [
    (radix.Tile(64), 9),
    (radix.Tile(256), 5000),
    (radix.Tile(256, 3), 30),
    (radix.Tile(256, 3, cooperative=True), 3000),
]


def launch(backend):
    for width, k, dtype in ((197, 40, torch.bfloat16), (20_011, 1500, torch.float32)):
        if width != width_for(backend, width):
            continue
        x = hard_rows(width, dtype)[[0, 3, 4, 5, 6, 10, 13, 16]].clone()
        k = k_for(backend, k, dtype)
        starts = torch.tensor([1, 0, 5, 0, width - 9, 3, -4, 2], device="cuda")
        table = torch.arange(width // 16 + 1, dtype=torch.int32, device="cuda")
        topk(x, k, backend=backend)
        topk_indices(x, k, starts=starts, page_table=table, page_size=16, backend=backend)
        mapping = {"page_table": table[None, :9], "table_rows": starts % 2, "ends": starts + 999}
        topk_indices(x, k, starts=starts, page_size=16, relative=True, backend=backend, **mapping)
        topk_indices(x.T.contiguous(), k, dim=0, sort_indices=True, backend=backend)
    if backend == "cuda.stream":  # only many rows get small blocks, or share one
        x = hard_rows(3001, torch.float32).repeat(4, 1)
        topk_indices(x, 100, backend=backend)
        topk_indices(x.view(-1, 4, 3001).mT.contiguous(), 100, dim=1, backend=backend)
    if backend == "cuda.network":
        for width in (5, 8, 27):
            topk(torch.randn(1001, width, device="cuda").half()[1:], 3, backend=backend)
    if backend == "cuda.radix":
        x = hard_rows(20_011, torch.float32)[[0, 4, 5]].clone()
        for tile, k in TILES:
            for order in (False, True):
                problem = describe_topk(x, k, 1, True, order)
                run_launches(problem, radix.launches(problem, tile), x)
    torch.cuda.synchronize()
    print("launched")


@pytest.mark.gpu
@each_kernel
@each_tool
def test_sanitizer_is_clean(tool, backend):
    assert "launched" in run_sanitized(tool, __file__, backend)


if __name__ == "__main__":
    launch(sys.argv[1])
