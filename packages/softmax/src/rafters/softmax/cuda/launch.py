"""What the CUDA launchers share: a thread's slice of a row, and the kernels' parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rafters.core.arguments import Field, f32, f64, i64, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import alignment, ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.softmax.problem import Problem
from rafters.softmax.reference import needs_fp64

REGISTERS = 64  # of a thread


@dataclass(frozen=True)
class Slice:
    """What each thread holds of a row; `RowSlice` in <rafters/rows/slice.cuh> has the terms."""

    pack: int
    packs: int
    lanes: int = WARP
    keep_exp: bool = False
    line: int = 8

    def slack(self, width: int) -> int:
        """The packs that a ragged row may leave idle, to begin on a cache line."""
        return self.line - 1 if width % self.pack else 0

    def threads(self, width: int, blocks: int = 1) -> int:
        """The block size at which `blocks` blocks hold a row."""
        packs = width // self.pack + self.slack(width)
        return round_up(max(ceil_div(packs, self.packs * blocks), 1), WARP)


def row_pack(problem: Problem) -> int:
    """Columns per access. Rows that would be mostly edge take a pack that divides them."""
    is_short = problem.width < 16 * problem.pack
    return alignment(problem.pack, problem.width) if is_short else problem.pack


def max_packs(problem: Problem, pack: int) -> int:
    """The most packs that a thread can hold in 32 registers."""
    words = ceil_div(pack * problem.dtypes[0].itemsize, 4)
    return min(32 // words, 16) // len(problem.inputs)


def slice_of(problem: Problem, pack: int, packs: int, lanes: int = WARP) -> Slice:
    """Keeps the exponentials if they fit in those 32 registers too."""
    keep_exp = not problem.backward and not problem.log and pack * packs <= 32
    return Slice(pack, packs, lanes, keep_exp)


def merge_bytes(rows: int, threads: int) -> int:
    """The shared memory that row_merge.cuh takes."""
    return round_up(8 * (threads + 2 * rows), 16)


def scratch_for(partials: int) -> TensorSpec:
    return TensorSpec.contiguous("partials", torch.int64, (partials,))


def scale_fields(scale: float) -> list[Field]:
    """Those of a `SoftmaxScale` in <rafters/rows/partial.cuh>, as the member `scale`."""
    fp32 = 0.0 if needs_fp64(scale) else scale
    exp2_factor = 2 * math.log2(math.e) * fp32
    return f64(scale={"fp64": scale}) + f32(scale={"fp32": fp32, "exp2_factor": exp2_factor})


def launch(
    problem: Problem,
    name: str,
    held: Slice,
    settings: dict[str, Setting] | None = None,
    *,
    splits: int = 1,
    chunk: int = 0,
    phases: int = 0,
    max_polls: int = 0,
    partials: TensorSpec | None = None,
    own: Sequence[Field] = (),
    **options: Any,
) -> CudaLaunch:
    """Of `name`.cu, with the fields of arguments.cuh. `options` are `CudaLaunch`'s."""
    tensors, scale = problem.tensors, problem.remaining_scale
    common: dict[str, Setting] = {
        "In": tensors[0].dtype,
        "Out": problem.output.dtype,
        "BACKWARD": problem.backward,
        "LOG": problem.log,  # log_softmax
        "AXES": len(problem.output.batch_sizes),
        "UNIT_STRIDE": sum((x.column_stride == 1) << t for t, x in enumerate(tensors)),
        "VECTORIZED": sum(bit << t for t, bit in enumerate(problem.vectorized(held.pack))),
        "FP64_SCALE": needs_fp64(scale),
        "SIGN": problem.sign,
        "PACK": held.pack,
        "PACKS": held.packs,
        "LANES": held.lanes,
        "RAGGED": problem.width % held.pack != 0,
        "LINE": held.line,
        "KEEP_EXP": held.keep_exp,  # exp(x - row_max) stays in registers, and is computed once
        "REGISTERS": REGISTERS,
    }
    inputs = {f"inputs[{t}]": x for t, x in enumerate(tensors[:-1])}
    arguments = (
        i64(rows=problem.rows, width=problem.width, sizes=problem.output.batch_sizes)
        + i64(strides=[x.row_strides for x in tensors])
        + scale_fields(scale)
        + u32(splits=splits, chunk=chunk, phases=phases, max_polls=max_polls)
        + [(f"own.{path}", code, values) for path, code, values in own]
    )
    source, settings = Path(__file__).with_name(f"{name}.cu"), common | (settings or {})
    pointers = inputs | {"output": problem.output, "partials": partials}
    kernel = f"softmax_{name}"
    return CudaLaunch(gpu(problem), source, kernel, settings, pointers, arguments, **options)
