"""compute-sanitizer finds nothing in any kernel, at ragged sizes and on the slow paths."""

import sys

import pytest
import torch

from harness import each_tool, run_sanitized
from rafters.selection import topk, topk_indices
from selection_checks import each_kernel, hard_rows, width_for


def launch(backend):
    for width, k, dtype in ((197, 40, torch.bfloat16), (20_011, 1500, torch.float32)):
        if width != width_for(backend, width):
            continue
        x = hard_rows(width, dtype)[[0, 3, 4, 5, 6, 10, 13, 16]].clone()
        starts = torch.tensor([1, 0, 5, 0, width - 9, 3, -4, 2], device="cuda")
        table = torch.arange(width // 16 + 1, dtype=torch.int32, device="cuda")
        topk(x, k, backend=backend)
        topk_indices(x, k, starts=starts, page_table=table, page_size=16, backend=backend)
        topk_indices(x.T.contiguous(), k, dim=0, sort_indices=True, backend=backend)
    if backend == "cuda.stream":  # only many rows get small blocks, or share one
        x = hard_rows(3001, torch.float32).repeat(4, 1)
        topk_indices(x, 100, backend=backend)
        topk_indices(x.view(-1, 4, 3001).mT.contiguous(), 100, dim=1, backend=backend)
    torch.cuda.synchronize()
    print("launched")


@pytest.mark.gpu
@each_kernel
@each_tool
def test_sanitizer_is_clean(tool, backend):
    assert "launched" in run_sanitized(tool, __file__, backend)


if __name__ == "__main__":
    launch(sys.argv[1])
