"""What the CUDA launchers share: limits, and the settings and parameters of arguments.cuh."""

from pathlib import Path
from typing import Any

from rafters.core.arguments import i64, u32
from rafters.core.backend import gpu, missing_feature
from rafters.core.compiler import Setting
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER, Feature
from rafters.core.integers import previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.selection.problem import INT32_LIMIT, STRIDED, Problem

_MAX_GROUPS = 8


def width_refusal(problem: Problem, most: int = INT32_LIMIT - 1) -> str | None:
    if problem.width > most:
        return f"it takes rows of up to {most} scores, not {problem.width}"
    return None


def memory_refusal(problem: Problem, shared_bytes: int) -> str | None:
    if shared_bytes > gpu(problem).shared_bytes_per_block:
        return f"the candidates for k={problem.k} do not fit in this GPU's shared memory"
    return None


def cluster_refusal(problem: Problem) -> str | None:
    if problem.rows > MAX_BLOCKS // MAX_CLUSTER:
        return f"it takes up to {MAX_BLOCKS // MAX_CLUSTER} rows, not {problem.rows}"
    return missing_feature(problem, Feature.CLUSTERS)


def largest_cluster(problem: Problem) -> int:
    return 1 if cluster_refusal(problem) else gpu(problem).largest_cluster


def interleaved_rows(problem: Problem) -> int:
    """How many neighbouring rows are best read together, because they share sectors."""
    scores = problem.scores
    if scores.column_stride == 1 or scores.batch_strides[0] != 1:
        return 1
    return previous_power_of_two(min(scores.batch_sizes[0], _MAX_GROUPS))


def launch(
    problem: Problem, name: str, settings: dict[str, Setting], capacity: int = 0, **options: Any
) -> CudaLaunch:
    """Of `name`.cu. `options` are `CudaLaunch`'s."""
    scores, tensors = problem.scores, problem.tensors.get
    common: dict[str, Setting] = {
        "Score": scores.dtype,
        "LARGEST": problem.largest,
        "VALUES": "values" in problem.tensors,  # `topk`: 64-bit indices, and no windows or pages
        "ORDER": int(problem.order),
        "AXES": len(scores.batch_sizes),
        "STRIDE": int(scores.column_stride == 1),  # between scores; 0 if known only at run time
    }
    fields = ("scores", "bounds[0]", "bounds[1]", "pages", "indices", "values")
    pointers = dict(zip(fields, map(tensors, (*STRIDED, "values")), strict=True))
    bound_bytes = tuple(x.dtype.itemsize if x else 0 for x in map(tensors, ("starts", "ends")))
    strides = [{"column": x[0], "batch": x[1:]} for x in map(problem.strides, STRIDED)]
    arguments = (
        i64(strides=strides)
        + u32(sizes=scores.batch_sizes, rows=problem.rows, width=problem.width, k=problem.k)
        + u32(bound_bytes=bound_bytes, relative=problem.relative, page_size=problem.page_size)
        + u32(capacity=capacity)
    )
    source = Path(__file__).with_name(f"{name}.cu")
    return CudaLaunch(
        gpu(problem), source, f"topk_{name}", common | settings, pointers, arguments, **options
    )
