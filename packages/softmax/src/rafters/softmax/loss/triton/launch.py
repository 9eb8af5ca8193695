"""Tile sizes and launches of the Triton kernels."""

from rafters.core.integers import alignment, ceil_div, next_power_of_two
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift
from rafters.core.triton_launch import TritonLaunch
from rafters.softmax.loss.problem import POINTERS, STRIDED, Problem
from rafters.softmax.loss.triton import kernels
from rafters.softmax.loss.triton.arguments import Arguments, Strides

_MIN_TILE, _MAX_TILE = 1024, 8192


def _pack(problem: Problem) -> int:
    """What every row of the logits and their gradient starts and ends on a multiple of; 0 if their
    columns are strided."""
    both = problem.logits, problem.tensors.get("out", problem.logits)
    if any(x.column_stride != 1 for x in both):
        return 0
    strides = (stride for x in both for stride in x.batch_strides)
    return alignment(16 // both[0].dtype.itemsize, problem.classes, *strides)


def _sum(problem: Problem, terms: TensorSpec, parts: TensorSpec | None) -> TritonLaunch:
    tensors = [terms, parts, problem.tensors["loss"], problem.tensors["total_weight"]]
    constants = {"IS_MEAN": problem.options.reduction == "mean", "TILE": 4096}
    programs = parts.shape[0] if parts else 1
    return TritonLaunch(
        problem.gpu, kernels.loss_sum, tensors, [terms.shape[0]], constants, programs, warps=16
    )


def launches(problem: Problem) -> list[TritonLaunch]:
    options, weight = problem.options, problem.tensors.get("weight")
    pack, smoothing = _pack(problem), options.label_smoothing
    # Loads of single elements take more registers.
    columns = next_power_of_two(lift(min, problem.classes, _MAX_TILE // (1 if pack > 1 else 2)))
    rows = max(_MIN_TILE // columns, 1)
    arguments = Arguments(
        problem.rows,
        problem.classes,
        options.first_class,
        options.ignore_index,
        weight_stride=weight.strides[0] if weight else 0,
        sizes=problem.logits.batch_sizes,
        scale=1 / options.temperature,
        softcap=options.softcap or 1.0,
        target_share=1 - smoothing,
        class_share=smoothing / problem.classes,
        z_loss=options.z_loss,
    )
    strides = Strides(*(problem.tensors.get(x, problem.logits).strides[::-1] for x in STRIDED))
    launch = TritonLaunch(
        problem.gpu,
        kernels.loss_rows,
        [*map(problem.tensors.get, POINTERS), problem.terms],
        [arguments, strides],
        {"ROWS": rows, "COLUMNS": columns, "PACK": pack, **problem.constants},
        ceil_div(problem.rows, rows),
        warps=8 if columns > _MIN_TILE else 4,
    )
    return [launch, *(_sum(problem, *step) for step in problem.sums())]
