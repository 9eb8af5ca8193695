"""Cross-entropy, log-probabilities and their gradient. A program takes ROWS rows through all their
columns: in the FORWARD to reduce them, and in the BACKWARD to write. Bound by memory where rows are
aligned. problem.py has the settings, and a tensor that a call lacks is None.
"""

import triton
import triton.language as tl

from rafters.core.triton_rows import row_offset
from rafters.softmax.loss.triton.arguments import Arguments, Rows, Statistics, Strides
from rafters.softmax.loss.triton.columns import load_or, reduce, write_gradient
from rafters.softmax.triton.common import shifted, tile_rows


@triton.jit
def _locate(
    targets: tl.tensor, weight: tl.tensor, args: Arguments, strides: Strides, ROWS: tl.constexpr
) -> Rows:
    number = tile_rows(ROWS)[:, None]
    exists = number < args.rows
    target = tl.load(targets + row_offset(number, args.sizes, strides.target), exists).to(tl.int64)
    is_counted = exists & (target != args.ignore_index)
    column = target - args.first_class
    has_target = is_counted & (column >= 0) & (column < args.classes)
    target_weight = load_or(weight, target * args.weight_stride, has_target, 1.0)
    return Rows(number, exists, is_counted, has_target, column, target_weight)


@triton.jit
def _of_rows(
    tensor: tl.tensor, column: int, rows: Rows, args: Arguments, strides: tl.tuple
) -> tl.tensor:
    offsets = row_offset(rows.number, args.sizes, strides) + column * strides[0]
    return load_or(tensor, offsets, rows.exists, 0.0)


@triton.jit
def _store_result(pointers: tl.tensor, values: tl.tensor, rows: Rows) -> None:
    tl.store(pointers, tl.where(rows.is_counted, values, 0.0), rows.exists)


@triton.jit
def _lse(own: Statistics, args: Arguments) -> tl.tensor:
    return own.row_max * args.scale + tl.log(own.row_sum)


@triton.jit
def _logprob(own: Statistics, args: Arguments) -> tl.tensor:
    return shifted(own.target_logit, own.row_max, args.scale, False) - tl.log(own.row_sum)


@triton.jit
def _loss(own: Statistics, rows: Rows, args: Arguments, SMOOTHS: tl.constexpr) -> tl.tensor:
    loss, lse = -args.target_share * rows.target_weight * _logprob(own, args), _lse(own, args)
    if SMOOTHS:
        loss += args.class_share * (own.weight_sum * tl.log(own.row_sum) - own.moment)
    return loss + tl.where(args.z_loss == 0, 0.0, args.z_loss * lse * lse)


@triton.jit
def _coefficients(
    grad: tl.tensor, grad_entropy: tl.tensor, grad_lse: tl.tensor, total_weight: tl.tensor,
    own: Statistics, rows: Rows, args: Arguments, strides: Strides,
    IS_LOSS: tl.constexpr, IS_PART: tl.constexpr, ENTROPY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Those that `write_gradient` takes."""
    if IS_PART:
        of_moment = _of_rows(grad, 3, rows, args, strides.grad) * args.scale
        of_exp = _of_rows(grad, 1, rows, args, strides.grad) * args.scale
        if ENTROPY:
            of_exp += of_moment
        of_target = _of_rows(grad, 2, rows, args, strides.grad)
    elif IS_LOSS:
        of_loss = args.scale / load_or(total_weight, rows.number * 0, rows.exists, 1.0)
        if grad is not None:
            of_loss *= _of_rows(grad, 0, rows, args, strides.grad)
        share = args.target_share * rows.target_weight
        of_lse = share + args.class_share * own.weight_sum
        of_lse += tl.where(args.z_loss == 0, 0.0, 2 * args.z_loss * _lse(own, args))
        of_exp = of_loss * of_lse / own.row_sum
        of_moment, of_target = -of_loss * args.class_share, -of_loss * share
    else:
        of_logprob = _of_rows(grad, 0, rows, args, strides.grad)
        of_entropy = _of_rows(grad_entropy, 0, rows, args, strides.grad_entropy)
        of_lse = _of_rows(grad_lse, 0, rows, args, strides.grad_lse)
        factor = args.scale / own.row_sum
        of_exp = (of_lse - of_logprob + of_entropy * own.moment / own.row_sum) * factor
        of_moment, of_target = -of_entropy * factor, of_logprob * args.scale
    return of_exp, of_moment, of_target


@triton.jit
def loss_rows(
    logits: tl.tensor, out: tl.tensor, targets: tl.tensor, statistics: tl.tensor, grad: tl.tensor,
    grad_entropy: tl.tensor, grad_lse: tl.tensor, total_weight: tl.tensor, weight: tl.tensor,
    loss: tl.tensor, logprob: tl.tensor, entropy: tl.tensor, lse: tl.tensor, terms: tl.tensor,
    args: Arguments, strides: Strides,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr, IS_LOSS: tl.constexpr, IS_PART: tl.constexpr, SMOOTHS: tl.constexpr,
    ENTROPY: tl.constexpr, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    rows = _locate(targets, weight, args, strides, ROWS)
    saved = statistics + row_offset(rows.number, args.sizes, strides.statistics)
    step = strides.statistics[0]
    if FORWARD:
        found = reduce(
            logits, weight, rows, args, strides, COLUMNS, PACK, BACKWARD, SMOOTHS, ENTROPY, CAPPED
        )
        row_sum = found.row_sum
        if not IS_PART:  # a target that is no class makes all of its row's results NaN
            row_sum = tl.where(rows.has_target, row_sum, float("nan"))
        own = Statistics(found.row_max, row_sum, found.target_logit, found.moment, found.weight_sum)
        for i in tl.static_range(len(own)):
            tl.store(saved + i * step, own[i], rows.exists)
    else:
        own = Statistics(
            tl.load(saved, rows.exists),
            tl.load(saved + step, rows.exists),
            tl.load(saved + 2 * step, rows.exists),
            tl.load(saved + 3 * step, rows.exists),
            tl.load(saved + 4 * step, rows.exists),
        )

    if BACKWARD:
        coefficients = _coefficients(
            grad, grad_entropy, grad_lse, total_weight, own, rows, args, strides,
            IS_LOSS, IS_PART, ENTROPY,
        )  # fmt: skip
        write_gradient(
            logits, out, weight, rows, own.row_max, coefficients, args, strides,
            COLUMNS, PACK, SMOOTHS, ENTROPY, CAPPED,
        )  # fmt: skip
    if terms is not None:
        _store_result(terms + 2 * rows.number, _loss(own, rows, args, SMOOTHS), rows)
        _store_result(terms + 2 * rows.number + 1, rows.target_weight, rows)
    elif loss is not None:
        _store_result(loss + rows.number, _loss(own, rows, args, SMOOTHS), rows)
    elif logprob is not None:
        _store_result(logprob + rows.number, _logprob(own, args), rows)
        _store_result(entropy + rows.number, tl.log(own.row_sum) - own.moment / own.row_sum, rows)
        _store_result(lse + rows.number, _lse(own, args), rows)


@triton.jit
def loss_sum(
    terms: tl.tensor, parts: tl.tensor, loss: tl.tensor, total_weight: tl.tensor, count: tl.tensor,
    IS_MEAN: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the rows' losses and target weights in float64. Several programs leave a pair of sums
    each, and a single one writes the results."""
    losses = tl.zeros((TILE,), tl.float64)
    weights = tl.zeros((TILE,), tl.float64)
    for start in range(tl.program_id(0) * TILE, count, tl.num_programs(0) * TILE):
        rows = start + tl.arange(0, TILE)
        losses += tl.load(terms + 2 * rows, rows < count, other=0.0)
        weights += tl.load(terms + 2 * rows + 1, rows < count, other=0.0)
    total, denominator = tl.sum(losses), tl.sum(weights)
    if parts is None:
        tl.store(loss, total / denominator if IS_MEAN else total)
        tl.store(total_weight, denominator)
    else:
        tl.store(parts + 2 * tl.program_id(0), total)
        tl.store(parts + 2 * tl.program_id(0) + 1, denominator)
