"""The launcher of the large-window forward."""

from pathlib import Path

import torch

from rafters.attention.builder import Builder
from rafters.attention.hopper import arguments
from rafters.attention.hopper.tiling import QUERIES, tiling_of
from rafters.attention.problem import FORWARD_INPUTS, Problem
from rafters.core.backend import gpu
from rafters.core.compiler import Program, Setting
from rafters.core.launch import CudaLaunch
from rafters.core.plan import Buffer, ChainPlan, Step

_SOURCE = Path(__file__).with_name("forward.cu")
_THREADS = 384
_MOST_STAGES = 8
_TARGET_BYTES, _BARRIER_BYTES = 32, 256
_STEPS_FOR_TICKETS = 64  # of each block; they must repay the launch that clears the counter


def _shared_memory(problem: Problem, width: int) -> dict[str, int]:
    """The settings that size `Shared` in `shared.cuh`."""
    holds_queries = width <= 128  # in registers. Wider scores leave no room for them.
    key_set_bytes, token_bytes = 16 if width <= 128 else 32, 2 * problem.dim
    thresholds = width + 2 * len(problem.windows) - 1 + (width + 1) * bool(problem.additional)
    queries = (1 if holds_queries else 2) * QUERIES * (token_bytes + _TARGET_BYTES)
    fixed = queries + thresholds * key_set_bytes + _BARRIER_BYTES
    stage = width * token_bytes + QUERIES * key_set_bytes
    stages = min(_MOST_STAGES, (gpu(problem).shared_bytes_per_block - fixed) // stage)
    return {
        "HOLDS_QUERIES": holds_queries,
        "THRESHOLDS": thresholds,
        "STAGES": stages,
        "SHARED_BYTES": fixed + stages * stage,
    }


def forward(problem: Problem) -> ChainPlan:
    tiling, builder = tiling_of(problem), Builder(problem)
    results = builder.allocate_outputs()
    memory = _shared_memory(problem, tiling.width)
    settings: dict[str, Setting] = {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "RANK": len(problem.windows),
        "CAUSAL": sum(window.causal << axis for axis, window in enumerate(problem.windows)),
        "HAS_MORE": problem.additional > 0,
        "SCALES_LATE": 1e-20 < problem.scale < 1e20,  # in the exponent's multiply-add
        "KEYS": tiling.width,
        **memory,
    }
    jobs = arguments.jobs(problem, tiling)
    launch = CudaLaunch(
        gpu(problem),
        Program(_SOURCE, "attention_large_forward", gpu(problem).arch, (*settings.items(),)),
        blocks=min(jobs, gpu(problem).sm_count),
        threads=_THREADS,
        arguments=arguments.pack(problem, builder.tensors, tiling),
        shared_bytes=memory["SHARED_BYTES"],
        overlap=True,
        maps=arguments.maps(problem, tiling),
    )
    draws = jobs > launch.blocks and jobs * tiling.steps >= _STEPS_FOR_TICKETS * launch.blocks
    if draws:
        builder.buffers["tickets"] = Buffer((1,), torch.int32, problem.device, cleared=True)
    tensors = (*arguments.INPUTS, *results, "tickets" if draws else None)
    builder.steps.append(Step(launch, tensors))
    return builder.plan(FORWARD_INPUTS, results)
