"""The two loops over a row's columns, COLUMNS at a time. PACK divides each row's offset and its
length; 0 means strided columns."""

import triton
import triton.language as tl

from rafters.core.triton_rows import addresses, known_multiple, row_offset
from rafters.softmax.loss.triton.arguments import Arguments, Rows, Statistics, Strides
from rafters.softmax.triton.common import LOWEST, max_of_rows, shifted, sum_of_rows


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """Near 0 tanh is a Padé approximant, as its form in exponentials cancels there."""
    if CAPPED:
        u = x / softcap
        v = u * u
        near = x - x * (v * (315 + v * 14) / (945 + v * (420 + v * 15)))
        x = tl.where(tl.abs(u) < 0.85, near, softcap * (1 - 2 / (tl.exp(2 * u) + 1)))
    return x


@triton.jit
def load_or(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, default: float) -> tl.tensor:
    if pointer is None:
        values = tl.full(mask.shape, default, tl.float32)
    else:
        values = tl.load(pointer + offsets, mask, other=default).to(tl.float32)
    return values


@triton.jit
def _chunk(
    start: tl.tensor, rows: Rows, args: Arguments, COLUMNS: tl.constexpr, PACK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its columns from `start` on, in 32 bits; which of them exist; and which is the target."""
    columns = tl.arange(0, COLUMNS)[None, :]
    count = known_multiple(tl.minimum(args.classes - start, COLUMNS).to(tl.int32), PACK)
    target = tl.minimum(tl.maximum(rows.target_column - start, -1), COLUMNS).to(tl.int32)
    return columns, columns < count, columns == target


@triton.jit
def _pointers(
    tensor: tl.tensor, start: tl.tensor, columns: tl.tensor, rows: Rows, args: Arguments,
    strides: tl.tuple, PACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    first = tensor + (known_multiple(start, PACK) if PACK else start * strides[0])
    return addresses(first, rows.number, columns, args.sizes, strides, PACK)


@triton.jit
def _class_weights(
    weight: tl.tensor, columns: tl.tensor, exists: tl.tensor, args: Arguments
) -> tl.tensor:
    return load_or(weight, (args.first_class + columns) * args.weight_stride, exists, 1.0)


@triton.jit
def reduce(
    logits: tl.tensor, weight: tl.tensor, rows: Rows, args: Arguments, strides: Strides,
    COLUMNS: tl.constexpr, PACK: tl.constexpr, BACKWARD: tl.constexpr, SMOOTHS: tl.constexpr,
    ENTROPY: tl.constexpr, CAPPED: tl.constexpr,
) -> Statistics:  # fmt: skip
    """The online softmax."""
    row_max = tl.full(rows.number.shape, LOWEST, tl.float32)
    row_sum = tl.zeros(rows.number.shape, tl.float32)
    target_logit, moment, weight_sum = row_sum, row_sum, row_sum
    for start in range(0, args.classes, COLUMNS):
        columns, exists, is_target = _chunk(start, rows, args, COLUMNS, PACK)
        mask = rows.is_counted & exists
        x = tl.load(_pointers(logits, start, columns, rows, args, strides.logits, PACK), mask)
        z = tl.where(mask, capped(x.to(tl.float32), args.softcap, CAPPED), float("-inf"))
        new_max = tl.maximum(row_max, max_of_rows(z))
        shift = shifted(row_max, new_max, args.scale, False)
        d = shifted(z, new_max, args.scale, False)
        factor, exps = tl.exp(shift), tl.exp(d)
        if ENTROPY:  # below -128 an exponential is 0, and must not meet an infinity
            moment = factor * (moment + row_sum * tl.maximum(shift, -128.0))
            moment += sum_of_rows(exps * tl.maximum(d, -128.0))
        if SMOOTHS:
            w = _class_weights(weight, start + columns, exists, args)
            moment += tl.where(weight_sum == 0, 0.0, weight_sum * shift)
            moment += sum_of_rows(tl.where(mask, w * d, 0.0))
            if weight is None:  # Triton would give every thread all of a tile of ones
                weight_sum += tl.minimum(args.classes - start, COLUMNS).to(tl.float32)
            else:
                weight_sum += sum_of_rows(tl.where(mask, w, 0.0))
        if BACKWARD:  # a separate load would race with the gradient that takes the logit's place
            target_logit += sum_of_rows(tl.where(mask & is_target, z, 0.0))
        row_max, row_sum = new_max, factor * row_sum + sum_of_rows(exps)
    if not BACKWARD:
        offsets = row_offset(rows.number, args.sizes, strides.logits)
        offsets += rows.target_column * strides.logits[0]
        target_logit = capped(load_or(logits, offsets, rows.has_target, 0.0), args.softcap, CAPPED)
    return Statistics(row_max, row_sum, target_logit, moment, weight_sum)


@triton.jit
def write_gradient(
    logits: tl.tensor, out: tl.tensor, weight: tl.tensor, rows: Rows, row_max: tl.tensor,
    coefficients: tl.tuple, args: Arguments, strides: Strides,
    COLUMNS: tl.constexpr, PACK: tl.constexpr, SMOOTHS: tl.constexpr, ENTROPY: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    """With d = (z - row_max) / temperature, a capped logit z of class weight w gets
    exp(d) of_exp; of_moment times exp(d) d or, if it SMOOTHS, times w; and if it is the target,
    of_target."""
    of_exp, of_moment, of_target = coefficients
    for start in range(0, args.classes, COLUMNS):
        columns, exists, is_target = _chunk(start, rows, args, COLUMNS, PACK)
        pointers = _pointers(logits, start, columns, rows, args, strides.logits, PACK)
        z = capped(tl.load(pointers, rows.is_counted & exists).to(tl.float32), args.softcap, CAPPED)
        d = shifted(z, row_max, args.scale, False)
        dz = tl.exp(d) * (of_exp + of_moment * tl.maximum(d, -128.0) if ENTROPY else of_exp)
        dz += tl.where(is_target, of_target, 0.0)
        if SMOOTHS:
            dz += of_moment * _class_weights(weight, start + columns, exists, args)
        if CAPPED:
            dz *= 1 - (z / args.softcap) * (z / args.softcap)
        pointers = _pointers(out, start, columns, rows, args, strides.out, PACK)
        tl.store(pointers, tl.where(rows.is_counted, dz, 0.0), rows.exists & exists)
