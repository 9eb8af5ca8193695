"""Splits a transform into passes over memory. The CUDA and the Triton kernel each make one.

A pass works on independent segments. If a block fits on chip, it is the one pass's segment.
Otherwise each pass transforms some bits of the column index, and hands float32 to the next. A later
pass's segment also spans the lowest bits, untransformed, so that it reads whole cache lines:

    column in a block   | base | later bits | transformed |   gap   | skipped |
    index in a segment                      | transformed | skipped |
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch

from rafters.core.integers import alignment, clamp, log2, round_up
from rafters.core.layout import TensorSpec, merge_batch_axes
from rafters.linalg.hadamard.problem import Problem
from rafters.linalg.hadamard.transform import Quantizer

_TILE_BITS = 13
_LINE_BITS = 5


@dataclass(frozen=True)
class Pass:
    problem: Problem
    source: TensorSpec
    target: TensorSpec
    bits: int  # a segment has `order << bits` elements
    base: TensorSpec | None
    skipped: int = 0
    gap: int = 0
    quantizer: Quantizer | None = None

    @property
    def order(self) -> int:
        return (self.base and self.problem.transform.order) or 1

    @property
    def size(self) -> int:
        return self.order << self.bits

    @property
    def is_first(self) -> bool:
        return self.source.name == "x"

    @property
    def is_last(self) -> bool:
        return self.target.name != "partial"

    @property
    def signs(self) -> TensorSpec | None:
        applies = self.is_last if self.problem.transform.inverse else self.is_first
        return self.problem.tensors.get("signs") if applies else None

    @property
    def is_padded(self) -> bool:
        return self.problem.width < self.problem.transform.size

    @property
    def result_dtype(self) -> torch.dtype:
        """What its sums are rounded to."""
        return self.problem.x.dtype if self.is_last else torch.float32

    @property
    def factors(self) -> tuple[float, float]:
        before, after = self.problem.transform.factors(self.problem.x.dtype)
        return before if self.is_first else 1.0, after if self.is_last else 1.0

    @property
    def pointers(self) -> dict[str, TensorSpec | None]:
        scales = self.problem.tensors["scales"] if self.quantizer else None
        return {
            "source": self.source,
            "target": self.target,
            "signs": self.signs,
            "base": self.base,
            "scales": scales,
        }

    def segments(self) -> list[TensorSpec]:
        """The source, the target and the column numbers, with a row for each segment."""
        problem, span = self.problem, self.size << self.gap
        *batch, width = _padded_shape(problem)
        needs_columns = int(bool(self.signs) or self.is_padded)
        columns = TensorSpec("columns", torch.int64, (), (*[0] * len(batch), needs_columns))

        def as_segments(x: TensorSpec) -> TensorSpec:
            *outer, step = x.strides
            strides = (*outer, step * span, step << self.skipped, step if problem.width > 1 else 1)
            return replace(x, shape=(*batch, width // span, 1 << self.gap, 1), strides=strides)

        return merge_batch_axes(*map(as_segments, (self.source, self.target, columns)))

    @property
    def segment_count(self) -> int:
        return prod(_padded_shape(self.problem)) // self.size

    def pack_size(self, view: TensorSpec) -> int:
        """How many columns of a tensor one aligned access can take."""
        if view.column_stride != 1:
            return 1
        itemsize, contiguous = view.dtype.itemsize, 1 << (self.skipped if self.gap else self.bits)
        limits = (view.misalignment // itemsize, self.problem.width, *view.batch_strides)
        return alignment(16 // itemsize, contiguous, *limits)

    def sign_pack_size(self) -> int:
        return self.pack_size(self.signs) if self.signs else 1


def single_pass(problem: Problem) -> Pass:
    target = problem.tensors["codes" if problem.quantizer else "out"]
    return Pass(
        problem, problem.x, target, problem.transform.bits, problem.base, 0, 0, problem.quantizer
    )


def unfused_pass(problem: Problem) -> Pass:
    """The single pass, less its quantisation."""
    if not problem.quantizer:
        return single_pass(problem)
    target = TensorSpec.contiguous("rotated", problem.x.dtype, problem.x.shape)
    return replace(single_pass(problem), target=target, quantizer=None)


def several_passes(problem: Problem) -> list[Pass]:
    whole = unfused_pass(problem)
    partial = TensorSpec.contiguous("partial", torch.float32, _padded_shape(problem))
    passes = [replace(each, source=partial, target=partial) for each in _split(whole)]
    passes[0] = replace(passes[0], source=whole.source)
    passes[-1] = replace(passes[-1], target=whole.target)
    return passes


def _split(whole: Pass) -> Iterator[Pass]:
    done = min(whole.bits, _TILE_BITS)
    yield replace(whole, bits=done, base=None)
    while whole.order << (whole.bits - done) > 1 << (_TILE_BITS - _LINE_BITS) and done < whole.bits:
        bits = min(whole.bits - done, _TILE_BITS - _LINE_BITS)
        skipped = _TILE_BITS - bits
        yield replace(whole, bits=_TILE_BITS, base=None, skipped=skipped, gap=done - skipped)
        done += bits
    if whole.base or done < whole.bits:
        bits = whole.bits - done
        skipped = clamp(log2((1 << _TILE_BITS) // (whole.order << bits)), 0, done)
        yield replace(whole, bits=bits + skipped, skipped=skipped, gap=done - skipped)


def _padded_shape(problem: Problem) -> tuple[int, ...]:
    return (*problem.x.shape[:-1], round_up(problem.width, problem.transform.size))
