"""Launches rows.cu, and sum.cu for a reduction."""

from pathlib import Path
from typing import NamedTuple

import torch

from rafters.core.arguments import Field, f32, i64, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import MAX_BLOCKS, MAX_THREADS, WARP, Gpu
from rafters.core.integers import alignment, ceil_div, next_power_of_two, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift
from rafters.core.tuning import tuning
from rafters.softmax.cuda.launch import scale_fields
from rafters.softmax.loss.options import Options
from rafters.softmax.loss.problem import POINTERS, STRIDED, Problem

_LINE_PACKS = 8
_SHORT_THREADS, _SHORT_REGISTERS = 128, 80
_MAX_THREADS = 512  # MAX_WARPS in partial.cuh


class _Split(NamedTuple):
    """Who takes a row. `RowSlice` in <rafters/rows/slice.cuh> has the terms."""

    packs: int
    lanes: int
    threads: int  # of a block
    splits: int  # blocks for a row; 0 if a block has several rows
    registers: int
    line: int = 1
    holds_row: bool = False  # in registers, from the forward to the backward

    @property
    def held_packs(self) -> int:
        """Of a chunk. A ragged one may leave some idle, to begin on a cache line."""
        return (self.threads if self.splits else self.lanes) * self.packs - (self.line - 1)


def most_held_bytes(target: Gpu) -> int:
    """Of a row that stays in registers from the forward to the backward."""
    tuned = tuning(target, "loss")
    packs: int = tuned.threads[-1] * tuned.packs[-1] - (_LINE_PACKS - 1)
    return 16 * packs * target.largest_cluster


def _aligned_to(problem: Problem) -> TensorSpec:
    """The tensor in which packs are aligned: the one that is written, if there is one."""
    return problem.tensors.get("out", problem.logits)


def _misalignment(x: TensorSpec) -> int:
    return x.misalignment // x.dtype.itemsize


def _pack(problem: Problem) -> tuple[int, bool]:
    """Columns per access, and whether rows have edges. Short ones take a pack that leaves none."""
    x = _aligned_to(problem)
    widest = 16 // x.dtype.itemsize if x.column_stride == 1 else 1
    whole = alignment(widest, problem.classes, _misalignment(x), *x.batch_strides)
    return (whole, False) if problem.classes < WARP * widest else (widest, whole < widest)


def _is_vectorized(problem: Problem, pack: int) -> bool:
    """Whether those packs are contiguous and aligned in the logits too."""
    x, other = problem.logits, _aligned_to(problem)
    offsets = ((_misalignment(t), *t.batch_strides) for t in (x, other))
    gaps = (a - b for a, b in zip(*offsets, strict=True))
    return x.column_stride == 1 and alignment(pack, *gaps) == pack


def _split(problem: Problem, pack: int, is_ragged: bool) -> _Split:
    tuned, target = tuning(problem.gpu, "loss"), gpu(problem)
    total = ceil_div(problem.classes, pack)
    if total <= tuned.warp_max_packs:
        lanes = (
            WARP if is_ragged else min(next_power_of_two(ceil_div(total, tuned.warp_packs)), WARP)
        )
        packs = next_power_of_two(lift(min, ceil_div(total, lanes), tuned.warp_packs))
        return _Split(packs, lanes, _SHORT_THREADS, 0, _SHORT_REGISTERS)

    line, mode = _LINE_PACKS if is_ragged else 1, problem.forward + 2 * problem.backward - 1
    packs, threads = tuned.packs[mode], min(tuned.threads[mode], _MAX_THREADS)
    chunks = ceil_div(total, threads * packs - (line - 1))
    filling = lift(min, 2 * target.sm_count // problem.rows, chunks)
    splits = lift(max, ceil_div(chunks, tuned.chunks[mode]), filling)
    splits = lift(min, splits, MAX_BLOCKS // problem.rows)
    if problem.forward:
        splits = next_power_of_two(lift(min, splits, target.largest_cluster))
    # As few threads as leave the number of chunks the same, so that the last one is full too.
    chunks = round_up(chunks, splits)
    threads = round_up(ceil_div(ceil_div(total, chunks) + line - 1, packs), WARP)
    holds_row = problem.forward and problem.backward and chunks == splits
    return _Split(packs, WARP, threads, splits, tuned.registers[mode], line, holds_row)


def logit_fields(options: Options) -> list[Field]:
    """The members of `Arguments` that logit.cuh reads."""
    softcap = options.softcap or 1.0
    return scale_fields(1 / options.temperature) + f32(softcap=softcap, inverse_softcap=1 / softcap)


def _fields(problem: Problem, split: _Split, pack: int) -> list[Field]:
    """Those of `Arguments` in arguments.cuh."""
    options, logits, weight = problem.options, problem.logits, problem.tensors.get("weight")
    smoothing = options.label_smoothing
    return (
        i64(rows=problem.rows, classes=problem.classes, first_class=options.first_class)
        + i64(ignore_index=options.ignore_index, weight_stride=weight.strides[0] if weight else 0)
        + i64(sizes=logits.batch_sizes)
        + i64(strides=[problem.tensors.get(name, logits).row_strides for name in STRIDED])
        + logit_fields(options)
        + f32(target_share=1 - smoothing)
        + f32(class_share=smoothing / problem.classes, z_loss=options.z_loss)
        + u32(splits=split.splits or 1, chunk=split.held_packs * pack)
        + u32(misalignment=_misalignment(_aligned_to(problem)))
    )


def _sum(problem: Problem, terms: TensorSpec, parts: TensorSpec | None) -> CudaLaunch:
    results = {name: problem.tensors[name] for name in ("loss", "total_weight")}
    return CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("sum.cu"),
        "loss_sum",
        {},
        {"terms": terms, "parts": parts} | results,
        u32(count=terms.shape[0], is_mean=int(problem.options.reduction == "mean")),
        blocks=parts.shape[0] if parts else 1,
        threads=MAX_THREADS,
    )


def launches(problem: Problem) -> list[CudaLaunch]:
    (pack, is_ragged), weight = _pack(problem), problem.tensors.get("weight")
    split, both = _split(problem, pack, is_ragged), (problem.logits, _aligned_to(problem))
    cluster = max(split.splits, 1) if problem.forward else 1
    settings: dict[str, Setting] = {
        **problem.constants,
        "T": problem.logits.dtype,
        "Index": problem.tensors["target"].dtype,
        "Weight": weight.dtype if weight else torch.float32,
        "WEIGHTED": weight is not None,
        "AXES": len(problem.logits.batch_sizes),
        "UNIT_STRIDE": sum((x.column_stride == 1) << t for t, x in enumerate(both)),
        "VECTORIZED": int(_is_vectorized(problem, pack)),
        "PACK": pack,
        "PACKS": split.packs,
        "LANES": split.lanes,
        "RAGGED": is_ragged,
        "LINE": split.line,
        "SHORT": not split.splits,
        "CLUSTER": cluster,
        "REGISTERS": split.registers,
        "HOLDS_ROW": split.holds_row,
    }
    rows = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("rows.cu"),
        "loss_rows",
        settings,
        {name: problem.tensors.get(name) for name in POINTERS} | {"terms": problem.terms},
        _fields(problem, split, pack),
        blocks=problem.rows * split.splits or ceil_div(problem.rows * split.lanes, split.threads),
        threads=split.threads,
        cluster=cluster,
    )
    return [rows, *(_sum(problem, *step) for step in problem.sums())]
