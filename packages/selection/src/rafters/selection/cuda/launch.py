"""What the CUDA launchers share: limits, and the settings and parameters of arguments.cuh."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rafters.core.arguments import i64, u32
from rafters.core.backend import gpu, missing_feature
from rafters.core.compiler import Setting
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER, Feature
from rafters.core.integers import previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.staging import NOT_STAGED, Staging
from rafters.selection.problem import INT32_LIMIT, PER_ROW, Problem

_MAX_GROUPS = 8
_TILE_FIELDS = (
    "capacity",
    "splits",
    "tile_rows",
    "use_maxima",
    "expects_few",
    "is_dense",
    "sigmas",
    "sort_offset",
)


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
    problem: Problem,
    name: str,
    settings: dict[str, Setting],
    *,
    scratch: Sequence[TensorSpec] = (),
    staging: Staging = NOT_STAGED,
    **options: Any,
) -> CudaLaunch:
    """Of `name`.cu. `options` are those of `_TILE_FIELDS` that it reads, and `CudaLaunch`'s."""
    scores, tensors = problem.scores, {**problem.tensors, **{x.name: x for x in scratch}}.get
    common: dict[str, Setting] = {
        "Score": scores.dtype,
        "LARGEST": problem.largest,
        "VALUES": "values" in problem.tensors,  # `topk`: 64-bit indices, and no windows or pages
        "MAPPED": "table_rows" in problem.tensors or "offsets" in problem.tensors,
        "ORDER": int(problem.order),
        "AXES": len(scores.batch_sizes),
        "STRIDE": int(scores.column_stride == 1),  # between scores; 0 if known only at run time
    }
    pointers = {"scores": scores, "pages": tensors("page_table")}
    pointers |= {x: tensors(x) for x in ("indices", "values")}
    pointers |= {f"per_row[{i}]": tensors(x) for i, x in enumerate(PER_ROW)}
    pointers |= {x: tensors(x) for x in ("lists", "winners", "exchange")}
    strides = map(problem.strides, ("scores", "page_table", "indices", *PER_ROW))
    tile = {field: options.pop(field, 0) for field in _TILE_FIELDS}
    arguments = (
        i64(strides=[{"column": x[0], "batch": x[1:]} for x in strides])
        + i64(table_stride=problem.table_stride)
        + u32(sizes=scores.batch_sizes, rows=problem.rows, width=problem.width, k=problem.k)
        + u32(per_row_bytes=tuple(x.dtype.itemsize if x else 0 for x in map(tensors, PER_ROW)))
        + u32(relative=problem.relative, lengths=problem.lengths, page_size=problem.page_size)
        + u32(reach=problem.reach, tables=problem.tables, staging=staging._asdict(), **tile)
    )
    source = Path(__file__).with_name(f"{name}.cu")
    return CudaLaunch(
        gpu(problem), source, f"topk_{name}", common | settings, pointers, arguments, **options
    )
