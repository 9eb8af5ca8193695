"""The sampler, with a program to each row.

It finds the row's maximum and mass, and lists the columns that can stay in scratch memory. Top-k
and top-p each bisect the listed entries. The draws are those of reference.py. Masses are integers,
so no sum depends on the layout. Bound by the instructions of its passes.
"""

import torch
import triton
import triton.language as tl

from rafters.core.integers import clamp, next_power_of_two
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import Double, Integer, Scalar, TritonLaunch
from rafters.core.triton_rows import row_offset
from rafters.selection.sampling.problem import POINTERS, STRIDED, Problem
from rafters.selection.sampling.settings import ATTEMPTS, SEED_STEP
from rafters.selection.sampling.triton.masses import (
    FLOAT_MAX,
    LAST_COLUMN,
    UNIT_MASS,
    bisect,
    bisect_maxima,
    draw,
    entries_of,
    last_entry_from,
    load_logits,
    log2_shares,
    logits_of,
    masses_of,
    share_of,
    weight_through,
)


@triton.jit
def setting(
    tensor: tl.tensor, number: tl.tensor, row: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if tensor is not None:
        value = tl.load(tensor + row_offset(row, sizes, strides))
        if value.dtype == tl.bfloat16:
            value = value.to(tl.float32)
        return value.to(DTYPE)
    return tl.full((), number, DTYPE)


@triton.jit
def uniform(key: tl.tuple, attempt: tl.tensor) -> tl.tensor:
    """`key` is the seed and the offset."""
    low, high = key[1].to(tl.uint32), (key[1] >> 32).to(tl.uint32)
    word, _, _, _ = tl.philox(key[0], low, high, (low * 0 + attempt).to(tl.uint32), low * 0)
    return (word.to(tl.uint32).to(tl.float64) + 0.5) / 2.0**32


@triton.jit
def sample_tokens(
    logits: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, seeds: tl.tensor, offsets: tl.tensor, tokens: tl.tensor, logprob: tl.tensor,
    probs: tl.tensor, listed: tl.tensor, numbers: tl.tuple, width: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple, JOINT: tl.constexpr, SEED_STEP: tl.constexpr, ATTEMPTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = (logits + row_offset(index, sizes, strides[0]), strides[0][0], width)
    listed += index * width
    temperature = setting(temperatures, numbers[0], index, sizes, strides[1], tl.float64)
    k = setting(top_ks, numbers[1], index, sizes, strides[2], tl.int64)
    top_p = setting(top_ps, numbers[2], index, sizes, strides[3], tl.float64)
    min_p = setting(min_ps, numbers[3], index, sizes, strides[4], tl.float64)
    k = tl.where(temperature > 0, tl.where((k > 0) & (k < width), k, 0), 1)
    temperature = tl.where(temperature > 0, tl.minimum(temperature, FLOAT_MAX), 1.0)
    lanes = tl.arange(0, BLOCK).to(tl.int64)

    maxima = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        x = load_logits(row, start + lanes)
        maxima = tl.maximum(maxima, tl.where(x == x, x, float("inf")))
    row_max = tl.max(maxima)
    is_valid = tl.abs(row_max) <= FLOAT_MAX
    twice_log2_e = 2 / tl.log(tl.full((), 2, tl.float64))
    scale = (row_max, tl.minimum(twice_log2_e / temperature, FLOAT_MAX).to(tl.float32))

    seed = setting(seeds, numbers[4] + index * SEED_STEP, index, sizes, strides[5], tl.int64)
    key = (seed, setting(offsets, numbers[5], index, sizes, strides[6], tl.int64))
    top = row_max.to(tl.float64)
    last = last_entry_from(top - 88 * temperature)  # below which a share is 0 in float32
    is_of_row = (top_p < 1) & ((k == 0) | JOINT)
    is_filtered = (k > 0) | (top_p < 1) | (min_p > 0)
    total, drawn, is_drawn = index * 0, index * 0, index < 0
    if is_valid & (is_of_row | (is_filtered == 0)):
        total = weight_through(row, last, scale, True, BLOCK)

    if probs is None:
        if is_valid & (is_filtered == 0):
            drawn, is_drawn = draw(row, last, total, uniform(key, 0), scale, BLOCK), is_valid
        if is_valid & (top_p < 1) & (k == 0) & ((min_p > 0) == 0):
            attempt, ahead, drawn = index * 0, total, last + 1
            while (is_drawn == 0) & (attempt < ATTEMPTS):
                attempt += 1
                drawn = draw(row, drawn - 1, ahead, uniform(key, attempt), scale, BLOCK)
                ahead = weight_through(row, drawn - 1, scale, True, BLOCK)
                is_drawn = ahead < share_of(top_p, total)

    if is_valid & is_filtered & ((is_drawn == 0) | (logprob is not None)):
        if is_of_row:  # all columns at this floor would have less mass than top-p drops
            dropped = tl.minimum(1 - top_p, 1.0) * total.to(tl.float64) / UNIT_MASS
            last = tl.minimum(
                last, last_entry_from(top + temperature * tl.log(0.9 * dropped / width))
            )
            last = bisect_maxima(
                maxima, masses_of(maxima, scale), last, share_of(top_p, total), row_max
            )
        if k > 0:
            last = bisect_maxima(maxima, lanes * 0 + 1, last, k, row_max)
        count = index * 0
        for start in range(0, width, BLOCK):
            entries = entries_of(load_logits(row, start + lanes), start + lanes)
            passes = (entries <= last).to(tl.int32)
            tl.store(listed + count + tl.cumsum(passes, 0) - 1, entries, passes > 0)
            count += tl.sum(passes)
        tl.debug_barrier()

        source = (listed, 1, count)
        if k > 0:
            last = bisect(source, last, k, scale, False, BLOCK)
        if top_p < 1:
            if not is_of_row:
                total = weight_through(source, last, scale, True, BLOCK)
            last = bisect(source, last, share_of(top_p, total), scale, True, BLOCK)
        if min_p > 0:
            last = tl.minimum(
                last, last_entry_from(top + temperature * tl.log(tl.minimum(min_p, 1.0)))
            )
        total = weight_through(source, last, scale, True, BLOCK)
        if (is_drawn == 0) & (probs is None):
            drawn = draw(source, last, total, uniform(key, 0), scale, BLOCK)

    row_sum = total.to(tl.float64) / UNIT_MASS
    if probs is not None:
        factor = (1 / row_sum).to(tl.float32)
        for start in range(0, width, BLOCK):
            x = load_logits(row, start + lanes)
            is_kept = entries_of(x, start + lanes) <= last
            chances = tl.where(is_kept, tl.exp2(log2_shares(x, scale)) * factor, 0.0)
            chances = tl.where(is_valid, chances, float("nan"))
            tl.store(probs + index * width + start + lanes, chances, start + lanes < width)
    else:
        tl.store(tokens + index, tl.where(is_valid, drawn & LAST_COLUMN, -1))
    if logprob is not None:
        log_share = log2_shares(logits_of(drawn), scale) * 0.6931471805599453
        found = log_share - tl.log(row_sum).to(tl.float32)
        tl.store(logprob + index, tl.where(is_valid, found, float("nan")))


def launches(problem: Problem) -> list[TritonLaunch]:
    tensors, logits = problem.tensors, problem.logits
    temperature, top_k, top_p, min_p, seed, offset, joint, _ = problem.options
    numbers: Scalar = (Double(temperature), top_k, Double(top_p), Double(min_p), seed, offset)
    strides = tuple(tensors.get(name, logits).strides[::-1] for name in STRIDED)
    listed = TensorSpec.contiguous("listed", torch.int64, (problem.rows, problem.width))
    block = clamp(next_power_of_two(problem.width), 128, 2048)
    launch = TritonLaunch(
        problem.gpu,
        sample_tokens,
        [*map(tensors.get, POINTERS), listed],
        [numbers, Integer(problem.width), logits.batch_sizes, strides],
        {"JOINT": joint, "SEED_STEP": SEED_STEP, "ATTEMPTS": ATTEMPTS, "BLOCK": block},
        programs=problem.rows,
        warps=block // 128,
    )
    return [launch]
