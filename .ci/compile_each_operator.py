"""Compiles a CUDA kernel of each operator with the installed rafters. Needs no GPU."""

import os
import tempfile
from dataclasses import replace
from typing import Any

import torch

from rafters.attention.registration import FORWARD
from rafters.core.backend import choose
from rafters.core.device import Gpu
from rafters.core.plan import KernelPlan
from rafters.linalg.hadamard.ops import TRANSFORM
from rafters.linalg.matmul.ops import MATMUL
from rafters.selection.ops import TOPK
from rafters.softmax.ops import SOFTMAX

H100 = Gpu(0, (9, 0), sm_count=132, threads_per_sm=2048, shared_bytes_per_sm=233_472)
_X = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
_TOKENS = _X.view(1, 64, 64, 1, 64)
_CALLS: dict[str, Any] = {
    "softmax": (SOFTMAX, (_X,), (1, 1.0, _X.dtype)),
    "na2d": (FORWARD[2], (*[_TOKENS] * 3, *[None] * 4), (3, 1, 1, False, None, False)),
    "topk": (TOPK, (_X,), (8, 1, True, True)),
    "hadamard_transform": (TRANSFORM, (_X,), (1.0,)),
    "matmul": (MATMUL, (_X, _X), ("fp32",)),
}


def main() -> None:
    for name, (operator, tensors, options) in _CALLS.items():
        problem = replace(operator.select(tensors, options, "torch")[1], gpu=H100)
        row = choose(operator.table, "cuda", problem)
        plan: Any = row.plan(problem)
        launch = plan.launches[0] if isinstance(plan, KernelPlan) else plan.steps[0].launch
        print(f"{name}: {row.name}, {len(launch.cubin()):,} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["RAFTERS_CACHE_DIR"]:
        main()
