"""compute-sanitizer finds nothing in any kernel, at small ragged sizes."""

import pytest
import torch

from harness import run_launches, run_sanitized
from rafters.softmax.cuda import grid
from rafters.softmax.ops import SOFTMAX, SOFTMAX_BACKWARD

SHAPES = [(5, 7), (5, 197), (3, 5003), (3, 70_001), (3, 37, 5), (1100, 35), (2, 2100, 40)]


def launch_all():
    """Prints the name of each kernel that it launches."""
    for operator, count in ((SOFTMAX, 1), (SOFTMAX_BACKWARD, 2)):
        for shape in SHAPES:
            dtype = torch.float32 if shape[0] == 5 else torch.bfloat16
            inputs = tuple(torch.randn(shape, dtype=dtype).cuda() for _ in range(count))
            for name, reason in operator.refusals(inputs, (1, 1.0, dtype)).items():
                if name.startswith("cuda") and not reason:
                    operator.call(inputs, (1, 1.0, dtype), name)
                    print(name)
    for backend, width in (("cuda.tile", 61), ("cuda.box", 1501)):
        x = torch.randn(width * 99 + 1).half().cuda()[1:].view(width, 33, 3)
        for view in (x.transpose(0, 1), x.flatten(1).T, x.view(33, 3, width).mT):
            SOFTMAX.call((view,), (1, 1.0, x.dtype), backend)
    x = torch.randn(1501, 96).half().cuda()  # its rows are padded in shared memory
    for view in (x.T, x.view(19, 79, 96).mT):
        SOFTMAX.call((view,), (1, 1.0, x.dtype), "cuda.box")
    x = torch.randn(1, 20_001, 21).cuda()  # too long for a cluster
    SOFTMAX.call((x,), (1, 1.0, x.dtype), "cuda.box")
    x = torch.randn(3, 70_001).cuda()
    _, problem = SOFTMAX.select((x,), (1, 1.0, x.dtype), "cuda.grid")
    run_launches(problem, grid.launches(problem, max_polls=0), x)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_is_clean(tool):
    output = run_sanitized(tool, __file__)
    probe = (torch.empty(5, 7, device="cuda"),)
    usable = {n for n, why in SOFTMAX.refusals(probe, (1, 1.0, torch.float32)).items() if not why}
    assert {name for name in usable if name.startswith("cuda")} <= set(output.split())


if __name__ == "__main__":
    launch_all()
