"""Launches box.cu."""

from dataclasses import replace
from math import prod
from typing import Any

from rafters.core.arguments import Field, i64, u32
from rafters.core.backend import gpu
from rafters.core.clear import clearing
from rafters.core.compiler import Setting
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec, span
from rafters.core.symbolic import lift, unpacked
from rafters.core.tuning import tuning
from rafters.softmax.cuda import columns
from rafters.softmax.cuda.box_plan import BoxPlan, Shape, plan_of
from rafters.softmax.cuda.launch import Slice, launch, merge_bytes, scratch_for
from rafters.softmax.problem import Problem

_WIDEST = 2**31 - 1


def refusal(problem: Problem) -> str | None:
    if problem.width > _WIDEST:
        return f"it takes rows of up to {_WIDEST}, not {problem.width}"
    return None


def is_preferred(problem: Problem) -> bool:
    """Where rows lie side by side in some tensor, and each is contiguous along some axis."""
    tuned, tensors = tuning(problem.gpu, "softmax"), problem.tensors
    if all(x.column_stride <= 1 for x in tensors):
        return False
    if not all(1 in x.strides or not any(x.strides) for x in tensors):
        return False
    if problem.width > tuned.columns_max_width:
        return True
    if problem.rows * problem.width < tuned.transposing_min_elements:
        return False
    return not columns.has_wide_accesses(problem)


def _arranged(problem: Problem) -> Problem:
    """With two batch axes or more, of which the first two include input 0's contiguous one."""
    first = problem.tensors[0].batch_strides
    order = [*range(len(first))]
    if 1 in first[2:]:
        order.insert(1, order.pop(first.index(1, 2)))

    def arranged(x: TensorSpec) -> TensorSpec:
        axes = [(x.batch_sizes[i], x.batch_strides[i]) for i in order] + [(1, 0)] * (len(order) < 2)
        shape, strides = zip(*axes[::-1], (problem.width, x.column_stride), strict=True)
        return replace(x, shape=shape, strides=strides)

    return replace(problem, tensors=[*map(arranged, problem.tensors)])


def _divisor(value: int) -> dict[str, int]:
    """A `SmallDivisor`."""
    return {"value": value, "multiplier": 2**31 // value + 1}


def _arguments(problem: Problem, plan: BoxPlan) -> tuple[list[Field], int]:
    """The fields of `BoxArguments`, and the shared memory that they lay out."""
    fields, rows = [], prod(plan.sides)
    start = merge_bytes(rows, plan.threads)
    for t, layout in enumerate(plan.layouts):
        for i, level in enumerate(layout.levels):
            path = f"layouts[{t}].levels[{i}]"
            fields += i64(**{path: {"stride": level.stride}})
            fields += u32(**{path: {"pitch": level.pitch, "weights": level.weights}})
        x = problem.tensors[t]
        fields += i64(**{f"layouts[{t}]": {"span": span(x.shape, x.strides)}})
        runs = lift(min, layout.levels[1].size, lift(max, plan.threads // layout.packs // 8, 1) * 8)
        rest: dict[str, Any] = {"shared_strides": layout.shared_strides, "start": start}
        rest |= {"runs_at_once": _divisor(runs), "lanes": _divisor(plan.threads // runs)}
        fields += u32(**{f"layouts[{t}]": rest})
        start += layout.shared_bytes
    fields += u32(sides=[*map(_divisor, plan.sides)], rows=rows, counts=plan.counts)
    fields += u32(groups=plan.groups, at_once=plan.at_once)
    fields += u32(boxes=plan.boxes, merged_rows=plan.merged_rows)
    for name, mapping in (("reducing", plan.reducing), ("writing", plan.writing)):
        fields += u32(**{name: {"side": _divisor(mapping.side), "parts": _divisor(mapping.parts)}})
    fields += u32(rows_at_once=plan.threads // prod(plan.writing) * plan.writing.side)
    return fields, start


def launches(problem: Problem) -> list[CudaLaunch]:
    problem = _arranged(problem)
    strides = tuple(x.strides[:-4:-1] for x in problem.tensors)
    itemsizes = problem.dtypes[0].itemsize, problem.output.dtype.itemsize
    shape = Shape(problem.width, problem.output.batch_sizes, strides, *itemsizes)
    plan = unpacked(lift(plan_of, shape, gpu(problem), tuning(problem.gpu, "softmax")))
    own, shared_bytes = _arguments(problem, plan)
    is_cooperative = not plan.clustered and plan.splits > 1
    words = plan.groups * (plan.splits + 1) * prod(plan.sides)
    partials = scratch_for(words) if is_cooperative else None
    # The first two select nothing here, and would only multiply the variants.
    settings: dict[str, Setting] = {"UNIT_STRIDE": 0, "VECTORIZED": 0}
    settings |= {"CLUSTERED": bool(plan.clustered), "ALIGNS": bool(plan.aligns)}
    main = launch(
        problem,
        "box",
        Slice(1, 8, lanes=1),
        settings,
        splits=plan.splits,
        chunk=plan.chunk,
        partials=partials,
        own=own,
        blocks=plan.at_once * plan.splits,
        threads=plan.threads,
        shared_bytes=shared_bytes,
        cooperative=is_cooperative,
        cluster=plan.splits if plan.clustered else 1,
    )
    return [clearing(gpu(problem), partials), main] if partials else [main]
