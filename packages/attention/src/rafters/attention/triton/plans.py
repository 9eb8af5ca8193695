"""Which kernels a call runs, and with what scratch memory."""

import torch

from rafters.attention.problem import BACKWARD_INPUTS, FORWARD_INPUTS, Problem
from rafters.attention.triton import tiling
from rafters.attention.triton.backward import attention_dkdv, attention_dq
from rafters.attention.triton.forward import attention_forward
from rafters.attention.triton.launcher import Launcher
from rafters.attention.triton.shared_gradients import attention_dmore, attention_drpb
from rafters.core.plan import ChainPlan

# The key of a kernel in Triton's disk cache depends on which of its helpers were hashed before it.
for _kernel in (attention_forward, attention_dq, attention_dkdv, attention_drpb, attention_dmore):
    hash(_kernel)


def forward(problem: Problem) -> ChainPlan:
    launcher = Launcher(problem)
    results = launcher.allocate_outputs()
    launcher.launch_per_tile(attention_forward, tiling.choose(problem, "forward"), problem.heads)
    return launcher.plan(FORWARD_INPUTS, results)


def backward(problem: Problem) -> ChainPlan:
    launcher = Launcher(problem)
    results = launcher.allocate_gradients()
    launcher.allocate("delta", (*problem["q"].shape[:-1], 1), torch.float32, heads_first=True)

    launcher.launch_per_tile(attention_dq, tiling.choose(problem, "dq"), problem.heads)
    launcher.launch_per_tile(attention_dkdv, tiling.choose(problem, "dkdv"), problem.key_heads)
    if problem.needs_drpb:
        results += launcher.add_bias_gradient(attention_drpb, tiling.choose(problem, "drpb"))
    if problem.operands["more_k"]:
        for name in ("more_k", "more_v"):
            launcher.allocate(f"d{name}", problem[name].shape, problem[name].dtype)
        sums = {"dk": "dmore_k", "dv": "dmore_v"}
        launcher.add_additional_gradients(attention_dmore, tiling.choose(problem, "dmore"), sums)
        results += sums.values()
    return launcher.plan(BACKWARD_INPUTS, results)
