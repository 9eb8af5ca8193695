"""Splits a transform into passes over memory. The CUDA and the Triton kernel each make one.

A pass works on independent segments. If a block fits on chip, it is the one pass's segment.
Otherwise each pass transforms some bits of the column index, and hands float32 to the next. A later
pass's segment also spans the lowest bits, untransformed, so that it reads whole cache lines:

    column in a block   | base | later bits | transformed |   gap   | skipped |
    index in a segment                      | transformed | skipped |
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

import torch

from rafters.core.integers import clamp, log2, round_up
from rafters.core.launch import Launch
from rafters.core.layout import View, contiguous_strides, merged_axes
from rafters.core.plan import Buffer, ChainPlan, Step
from rafters.linalg.hadamard.problem import Problem, Strided
from rafters.linalg.hadamard.transform import Quantizer

_TILE_BITS = 13
_LINE_BITS = 5


@dataclass(frozen=True)
class Pass:
    problem: Problem
    source: Strided
    target: Strided
    bits: int
    """A segment has `order << bits` elements."""
    base: Strided | None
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
    def signs(self) -> Strided | None:
        applies = self.is_last if self.problem.transform.inverse else self.is_first
        return self.problem.inputs.get("signs") if applies else None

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
    def tensors(self) -> list[str | None]:
        """What a kernel gets: source, target, signs, base and scales."""
        named = (self.source, self.target, self.signs, self.base)
        return [*(x.name if x else None for x in named), "scales" if self.quantizer else None]

    def segments(self) -> "Segments":
        problem, span = self.problem, self.size << self.gap
        shape = (*problem.shape[:-1], _padded_shape(problem)[-1] // span, 1 << self.gap)
        needs_columns = int(bool(self.signs) or self.is_padded)
        columns = Strided("columns", torch.int64, (*[0] * (len(problem.shape) - 1), needs_columns))
        tensors = (self.source, self.target, columns)
        strides = [
            (*x.strides[:-1], x.strides[-1] * span, x.strides[-1] << self.skipped) for x in tensors
        ]
        sizes, steps = merged_axes(shape, strides)
        views = (
            View(x.dtype, x.strides[-1] if problem.width > 1 else 1, step, x.misalignment)
            for x, step in zip(tensors, steps, strict=True)
        )
        return Segments(sizes, *views)

    def run_length(self, view: View) -> int:
        """How many columns of a tensor one aligned access can take."""
        if view.column_stride != 1:
            return 1
        itemsize, contiguous = view.dtype.itemsize, 1 << (self.skipped if self.gap else self.bits)
        limits = (view.misalignment // itemsize, self.problem.width, *view.batch_strides)
        return gcd(16 // itemsize, contiguous, *limits)

    def sign_run_length(self) -> int:
        signs = self.signs
        if signs is None:
            return 1
        return self.run_length(View(signs.dtype, signs.strides[0], (), signs.misalignment))


@dataclass(frozen=True)
class Segments:
    """Where each segment starts: in the source, in the target, and as a column."""

    sizes: tuple[int, ...]
    """Innermost first."""
    source: View
    target: View
    columns: View

    @property
    def count(self) -> int:
        return prod(self.sizes)


def single_pass(problem: Problem) -> Pass:
    if quantizer := problem.quantizer:
        target = problem.contiguous("codes", quantizer.dtype)
    else:
        target = problem.inputs.get("out") or problem.contiguous("out", problem.x.dtype)
    return Pass(problem, problem.x, target, problem.transform.bits, problem.base, 0, 0, quantizer)


def unfused_pass(problem: Problem) -> Pass:
    """The single pass, less its quantisation."""
    if not problem.quantizer:
        return single_pass(problem)
    target = problem.contiguous("rotated", problem.x.dtype)
    return replace(single_pass(problem), target=target, quantizer=None)


def several_passes(problem: Problem) -> list[Pass]:
    whole = unfused_pass(problem)
    partial = Strided("partial", torch.float32, contiguous_strides(_padded_shape(problem)))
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


def chained(
    problem: Problem, steps: Sequence[Step], quantize: Callable[[Problem, Quantizer], Launch]
) -> ChainPlan:
    """`quantize` follows if no step does that. It gets the rotated values, codes and scales."""
    scratch = {
        "partial": Buffer(_padded_shape(problem), torch.float32, problem.device),
        "rotated": problem.buffer(problem.x.dtype),
        "tickets": Buffer((1,), torch.int32, problem.device, cleared=True),
    }
    used = {name for step in steps for name in step.tensors}
    if problem.quantizer and "rotated" in used:
        steps = [*steps, Step(quantize(problem, problem.quantizer), ["rotated", "codes", "scales"])]
    return problem.chain(steps, {name: scratch[name] for name in scratch if name in used})


def _padded_shape(problem: Problem) -> tuple[int, ...]:
    return (*problem.shape[:-1], round_up(problem.width, problem.transform.size))
