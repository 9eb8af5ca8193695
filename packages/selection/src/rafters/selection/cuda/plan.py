"""What the CUDA launchers share: the settings and the arguments of layout.cuh."""

import struct
from pathlib import Path

from rafters.core.backend import gpu, hopper_refusal
from rafters.core.compiler import Program, Setting
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER
from rafters.core.integers import previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.plan import ChainPlan, Step
from rafters.selection.problem import INT32_LIMIT, STRIDED, Problem

_MAX_GROUP = 8


def width_refusal(problem: Problem, most: int = INT32_LIMIT - 1) -> str | None:
    if problem.width > most:
        return f"it takes rows of up to {most} scores, not {problem.width}"
    return None


def memory_refusal(problem: Problem, shared_bytes: int) -> str | None:
    if shared_bytes > gpu(problem).shared_bytes_per_block:
        return f"the candidates for k={problem.k} do not fit in this GPU's shared memory"
    return None


def cluster_refusal(problem: Problem) -> str | None:
    if reason := hopper_refusal(problem):
        return reason
    if problem.rows > MAX_BLOCKS // MAX_CLUSTER:
        return f"it takes up to {MAX_BLOCKS // MAX_CLUSTER} rows, not {problem.rows}"
    return None


def largest_cluster(problem: Problem) -> int:
    return 1 if cluster_refusal(problem) else gpu(problem).largest_cluster


def interleaved_rows(problem: Problem) -> int:
    """How many neighbouring rows are best read together, because they share sectors."""
    scores = problem.scores
    if scores.column_stride == 1 or scores.batch_strides[0] != 1:
        return 1
    return previous_power_of_two(min(problem.batch_sizes[0], _MAX_GROUP))


def single_launch(
    problem: Problem,
    name: str,
    settings: dict[str, Setting],
    *,
    blocks: int,
    threads: int,
    capacity: int = 0,
    shared_bytes: int = 0,
    cluster: int = 1,
) -> ChainPlan:
    """A plan that runs the kernel of `name`.cu."""
    settings = {
        "Score": problem.scores.dtype,
        "LARGEST": problem.largest,
        "VALUES": problem.has_values,
        "ORDER": int(problem.order),
        "AXES": len(problem.batch_sizes),
        "STRIDE": int(problem.scores.column_stride == 1),
        **settings,
    }
    source, target = Path(__file__).with_name(f"{name}.cu"), gpu(problem)
    program = Program(source, f"topk_{name}", target.arch, tuple(settings.items()))
    arguments = _arguments(problem, capacity)
    launch = CudaLaunch(
        target, program, blocks, threads, arguments, shared_bytes, cluster, overlap=True
    )
    tensors = [name if name in problem.views else None for name in STRIDED]
    return problem.chain(Step(launch, tensors + ["values"] * problem.has_values))


def _arguments(problem: Problem, capacity: int) -> bytes:
    strides = [stride for name in STRIDED for stride in problem.strides(name)]
    bounds = [problem.views.get(name) for name in ("starts", "ends")]
    counts = [
        *problem.batch_sizes,
        problem.rows,
        problem.width,
        problem.k,
        *(view.dtype.itemsize if view else 0 for view in bounds),
        problem.relative,
        problem.page_size,
        capacity,
    ]
    return struct.pack(f"{len(strides)}q {len(counts)}I 0q", *strides, *counts)
