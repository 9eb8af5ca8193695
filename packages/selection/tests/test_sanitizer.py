"""compute-sanitizer finds nothing in any kernel, at ragged sizes and on every slow path."""

import pytest
import torch

from harness import run_sanitized
from rafters.selection import ops, topk, topk_indices
from selection_checks import KERNELS, hard_rows


def launch_all():
    """Prints the name of each kernel that it launches."""
    for width, k, dtype in ((197, 40, torch.bfloat16), (30_011, 2000, torch.float32)):
        x = hard_rows(width, dtype)[[0, 3, 4, 5, 6, 10, 13, 16]].clone()
        starts = torch.tensor([1, 0, 5, 0, width - 9, 3, -4, 2], device="cuda")
        table = torch.arange(width // 16 + 1, dtype=torch.int32, device="cuda")
        interleaved = x.view(2, 4, width).mT.contiguous()
        for name, reason in ops.TOPK.refusals((x,), (k, 1, True, True)).items():
            if name in KERNELS and not reason:
                topk(x, k, backend=name)
                topk_indices(x, k, starts=starts, page_table=table, page_size=16, backend=name)
                topk_indices(interleaved, k, dim=1, sort_indices=True, backend=name)
                print(name)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sanitizer_is_clean(tool):
    output = run_sanitized(tool, __file__)
    refusals = ops.TOPK.refusals((torch.empty(5, 7, device="cuda"),), (2, 1, True, True))
    assert {name for name in KERNELS if not refusals[name]} <= set(output.split())


if __name__ == "__main__":
    launch_all()
