"""The launches for the gradients of additional keys and values, after the two passes."""

from dataclasses import replace
from math import prod
from pathlib import Path

import torch

from rafters.attention.cuda.add_parts import add_parts
from rafters.attention.cuda.strip import arguments
from rafters.attention.cuda.strip.layout import grouped_queries, record_bytes
from rafters.attention.cuda.strip.splits import most_warps
from rafters.attention.cuda.strip.variants import TILE_TOKENS, Variant, axes_of
from rafters.attention.problem import Problem
from rafters.core.arguments import i32, u32
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift

_MOST_PARTS = 256  # one thread adds them up
_QUERIES_PER_SUM = 16  # at least, for each row of a partial sum; that bounds their memory


def launches(problem: Problem, keys: Variant) -> list[CudaLaunch]:
    """`keys` is the key pass's variant."""
    if not problem.extra_keys:
        return []
    queries = problem.gqa_group * prod(grouped_queries(problem)[2:])
    tiles = problem.batches * problem.key_heads * ceil_div(problem.extra_keys, TILE_TOKENS)
    resident = gpu(problem).sm_count * most_warps(keys.registers) // keys.d_splits
    affordable = queries // (_QUERIES_PER_SUM * problem.extra_keys)
    parts = lift(clamp, lift(min, resident // tiles, affordable), 1, _MOST_PARTS)
    for name in ("extra_k", "extra_v"):
        part = TensorSpec.contiguous(f"d{name}_parts", torch.float32, (parts, *problem[name].shape))
        problem = problem.with_scratch(part)
    keys = replace(keys, step_tiles=2)
    exchange_bytes = keys.d_splits * keys.exchanged_tiles * WARP * 16
    sums = CudaLaunch(
        gpu(problem),
        Path(__file__).with_suffix(".cu"),
        "attention_extra_gradient",
        arguments.operand_settings(problem, is_forward=False)
        | arguments.packing_settings(problem)
        | {
            "OWNS_KEYS": True,
            "REGISTERS": keys.registers,
            "D_SPLITS": keys.d_splits,
            "EXCHANGED_TILES": keys.exchanged_tiles,
            "SPARE_BYTES": keys.spare_bytes,
        },
        arguments.pointers(problem),
        arguments.operand_fields(problem, 0, 0, problem.key_heads, 0)
        + i32(parts=parts, positions=tuple(window.group_length() for window in axes_of(problem)))
        + i32(batches=problem.batches)
        + u32(queries=queries),
        blocks=tiles * parts,
        threads=keys.d_splits * WARP,
        shared_bytes=2 * TILE_TOKENS * record_bytes(problem, keys) + exchange_bytes,
        pdl=False,
    )
    return [sums, *(add_parts(problem, problem[f"{x}_parts"], x) for x in ("dextra_k", "dextra_v"))]
