"""The launch of the float32 key pass on saved scores."""

import functools
from pathlib import Path

from rafters.attention.cuda.strip import arguments
from rafters.attention.cuda.strip.splits import most_warps
from rafters.attention.cuda.strip.variants import longest_halo, token_bytes
from rafters.attention.problem import Problem
from rafters.core.arguments import i32
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp
from rafters.core.launch import CudaLaunch
from rafters.core.symbolic import lift, specialized

_KEYS = 4  # a warp's columns
_STAGES, _MOST_WARPS, _UNROLL, _REGS = 3, 16, 1, 128
_START_ROWS = 2  # as long as a block waits for its first row


def launch(problem: Problem) -> CudaLaunch:
    rows, columns = problem.windows
    saved_bytes, target = problem["saved"].shape[-1], gpu(problem)
    sums = specialized(rows.size) * _KEYS * problem.dim // WARP
    registers = _REGS if sums <= 80 else 168 if sums <= 112 else 255
    record_bytes, weight_bytes = 2 * token_bytes(problem) + saved_bytes, 4 * WARP * rows.size
    most = min(most_warps(registers), _MOST_WARPS)
    room = (target.shared_bytes_per_block - most * weight_bytes) // (_STAGES * record_bytes)
    # A halo adds less than three windows to its keys.
    widest = lift(clamp, (room - 3 * columns.size) // _KEYS, 1, most // 2)
    strips = columns.tiles(widest * _KEYS)
    warps = 2 * ceil_div(columns.tiles(_KEYS), strips)
    staged = longest_halo(columns, warps // 2 * _KEYS, True)
    shared_bytes = _STAGES * staged * record_bytes + warps * weight_bytes
    resident = lift(target.blocks_per_sm, warps * WARP, registers, shared_bytes)
    all_strips = problem.batches * problem.key_heads * rows.dilation * columns.dilation * strips
    slots = max(resident, 1) * target.sm_count
    parts = lift(_parts, all_strips, slots, rows.group_length(), rows.size - 1 + _START_ROWS)
    return CudaLaunch(
        target,
        Path(__file__).with_name("apply_scores.cu"),
        "attention_apply_scores",
        arguments.operand_settings(problem, is_forward=False)
        | {
            "OWNS_KEYS": True,
            "GQA": problem.heads != problem.key_heads,
            "SAVED_BYTES": saved_bytes,
            "STAGES": _STAGES,
            "UNROLL": _UNROLL,
            "REGISTERS": registers,
        },
        arguments.pointers(problem),
        arguments.operand_fields(problem, 0, 0, problem.key_heads, 0)
        + i32(strips=strips, parts=parts, part_rows=ceil_div(rows.group_length(), parts))
        + i32(staged=staged),
        blocks=all_strips * parts,
        threads=warps * WARP,
        shared_bytes=shared_bytes,
        pdl=False,
    )


@functools.lru_cache(1024)
def _parts(strips: int, slots: int, rows: int, extra_rows: int) -> int:
    """Of each strip, for the least time in whole waves of blocks."""
    counts = (min(max(waves * slots // strips, 1), rows) for waves in range(1, 9))
    return min(counts, key=lambda n: ceil_div(strips * n, slots) * (ceil_div(rows, n) + extra_rows))
