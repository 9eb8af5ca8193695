"""The router, with a tile of tokens by groups by experts to each program.

The forward takes the best entry k times. Both directions then compute a weight in each winner's
place in the tile. Bound by instructions.
"""

import triton
import triton.language as tl

from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.triton_launch import Integer, TritonLaunch
from rafters.core.triton_rows import row_offset
from rafters.selection.routing.problem import POINTERS, STRIDED, Problem

_TILE = 512  # logits
_ABSENT = tl.constexpr(-(2**63))


@triton.jit
def entries_of(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    """An order-preserving key above the place. The best is the highest, and NaN beats all."""
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(values == values, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), 0x7FFFFFFF)
    return (keys.to(tl.int64) << 32) - places


@triton.jit
def total(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def highest(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def in_kept_groups(
    values: tl.tensor, places: tl.tensor, is_expert: tl.tensor, GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    groups = tl.arange(0, values.shape[1])[None, :, None]
    entries = tl.where(is_expert, entries_of(values, places), _ABSENT)
    sums = tl.zeros((values.shape[0], values.shape[1], 1), tl.float32)
    for _ in range(GROUP_TOP):
        is_best = entries == tl.max(entries, 2, keep_dims=True)
        sums += tl.sum(tl.where(is_best, values, 0.0), 2, keep_dims=True)
        entries = tl.where(is_best, _ABSENT, entries)
    left = tl.where(groups < GROUPS, entries_of(sums, groups), _ABSENT)
    for _ in range(KEPT_GROUPS):
        left = tl.where(left == tl.max(left, 1, keep_dims=True), _ABSENT, left)
    return is_expert & (left == _ABSENT)


@triton.jit
def route_tokens(
    logits: tl.tensor, weights: tl.tensor, experts: tl.tensor, dlogits: tl.tensor, bias: tl.tensor,
    tokens: tl.tensor, group_size: tl.tensor, scale: tl.tensor, bias_stride: tl.tensor,
    sizes: tl.tuple, strides: tl.tuple, K: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """With `dlogits` it is the backward, and `weights` holds their gradient."""
    rows = tl.program_id(0).to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None, None]
    groups, columns = tl.arange(0, TILE[1])[None, :, None], tl.arange(0, TILE[2])[None, None, :]
    places, exists = groups * group_size + columns, rows < tokens
    is_expert = (groups < GROUPS) & (columns < group_size)
    logits += row_offset(rows, sizes, strides[0]) + places * strides[0][0]
    weights += row_offset(rows, sizes, strides[1])
    experts += row_offset(rows, sizes, strides[2])
    x = tl.load(logits, exists & is_expert, other=float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        exps = tl.exp(x - highest(x))
        scores = exps / total(exps)

    ranks = tl.full(x.shape, K, tl.int32)
    if dlogits is None:
        values = tl.where(scores == scores, x, scores)
        if bias is not None:
            scores += tl.load(bias + places * bias_stride, is_expert).to(tl.float32)
            values = scores
        competes = is_expert
        if KEPT_GROUPS < GROUPS:
            ranked = values if GROUP_TOP == 1 else scores
            competes = in_kept_groups(ranked, places, is_expert, GROUPS, KEPT_GROUPS, GROUP_TOP)
        entries = tl.where(competes, entries_of(values, places), _ABSENT)
        for rank in range(K):
            is_best = entries == highest(entries)
            ranks, entries = tl.where(is_best, rank, ranks), tl.where(is_best, _ABSENT, entries)
    else:
        for rank in range(K):
            ranks = tl.where(places == tl.load(experts + rank * strides[2][0], exists), rank, ranks)
    has_won = (ranks < K) & is_expert

    if NORMALIZE:  # without the largest exponent, so that scores which underflow keep their ratios
        exponents = tl.where(has_won, tl.minimum(x, 0.0) if SIGMOID else x, float("-inf"))
        found = tl.exp(exponents - highest(exponents))
        if SIGMOID:
            found = tl.where(has_won, found / (1 + tl.exp(-tl.abs(x))), 0.0)
        found /= total(found)
        if not SIGMOID:
            found += total(exps) * 0  # NaN wherever the softmax is
    else:
        found = 1 / (1 + tl.exp(-x)) if SIGMOID else exps / total(exps)

    weights += ranks * strides[1][0]
    if dlogits is None:
        tl.store(weights, found * scale, exists & has_won)
        tl.store(experts + ranks * strides[2][0], places, exists & has_won)
    else:
        grads = tl.load(weights, exists & has_won, other=0.0) * scale
        if NORMALIZE or not SIGMOID:
            grads -= total(tl.where(has_won, grads * found, 0.0))
        dx = found * grads
        if SIGMOID:
            dx /= 1 + tl.exp(x)
        if NORMALIZE or SIGMOID:
            dx = tl.where(has_won, dx, 0.0)
        tl.store(dlogits + row_offset(rows, sizes, strides[3]) + places, dx, exists & is_expert)


def launches(problem: Problem) -> list[TritonLaunch]:
    tensors, logits, options = problem.tensors, problem.logits, problem.options
    group_size, bias = problem.experts // options.groups, tensors.get("bias")
    groups, columns = next_power_of_two(options.groups), next_power_of_two(group_size)
    tokens = max(_TILE // (groups * columns), 1)
    strides = tuple(tensors.get(name, logits).strides[::-1] for name in STRIDED)
    scalars = problem.rows, Integer(group_size), options.scale, bias.column_stride if bias else 0
    launch = TritonLaunch(
        problem.gpu,
        route_tokens,
        [*map(tensors.get, POINTERS)],
        [*scalars, logits.batch_sizes, strides],
        {**problem.constants, "TILE": (tokens, groups, columns)},
        programs=ceil_div(problem.rows, tokens),
        warps=clamp(groups * columns // _TILE, 1, 16),
    )
    return [launch]
