"""Split-K: a long sum as a batch of shorter ones, and the launch of reduce.cu that adds them up."""

from dataclasses import replace

import torch

from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.linalg.matmul.cuda.launch import gemm, launch
from rafters.linalg.matmul.problem import Matrices, Problem

_WARPS = 8
_CHUNK_UNIT = 32
LEAST_CHUNK = 256
"""Of a product of float16 parts. In a shorter one, ordinary terms look as if they dominated."""
SPLIT_BYTES = 12
"""Of scratch memory, for each element of the result and each split."""


def in_splits(problem: Problem, most: int) -> Problem:
    """With a new first batch axis, which goes through up to `most` splits of K. The result is the
    partial sums. If one split is enough, it is the problem itself."""
    chunk = round_up(ceil_div(problem.k, most), _CHUNK_UNIT)
    if (splits := ceil_div(problem.k, chunk)) == 1:
        return problem

    def split(x: Matrices, columns: int) -> Matrices:
        shape = (*x.shape[:-2], splits, x.rows, columns)
        strides = (*x.strides[:-2], chunk * x.column_stride, *x.strides[-2:])
        return replace(x, shape=shape, strides=strides)

    out = split(problem.out, problem.n).packed("partials", torch.float32, round_up(problem.n, 4))
    return replace(
        problem,
        a=split(problem.a, chunk),
        b=split(problem.b, chunk),
        out=out.with_columns(problem.n),
        bias=None,
        last_k=problem.k - (splits - 1) * chunk,
    )


def reduction(problem: Problem, seen: Problem) -> list[CudaLaunch]:
    """From the result of `in_splits` to that of the problem."""
    if seen.last_k is None:
        return []
    splits = seen.out.batch_sizes[0]
    in_row = ceil_div(problem.n, 4)
    packs = problem.out.count * problem.m * in_row
    is_small = splits >= 2 * _WARPS and packs < gpu(problem).sm_count * 1024
    sharing = _WARPS if is_small else 1
    fields = {"gemm": gemm(problem), "splits": splits, "packs_in_row": in_row, "packs": packs}
    found = launch(
        problem,
        "reduce",
        {"SHARING": sharing, "LOADS": 8 if splits > 4 else 4, "OUT_PACKED": problem.out.is_packed},
        {"partials": seen.pointers["out"], "bias": problem.bias, "out": problem.out},
        {**fields, "repaired_offset": seen.partials},
        blocks=ceil_div(packs, _WARPS // sharing * WARP),
        threads=_WARPS * WARP,
    )
    return [found]
