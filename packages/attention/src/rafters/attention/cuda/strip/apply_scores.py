"""The launch of the float32 key pass on saved scores."""

import functools
from pathlib import Path

from rafters.attention.cuda.strip import arguments
from rafters.attention.cuda.strip.variants import longest_halo, token_bytes
from rafters.attention.problem import Problem
from rafters.core.arguments import i32
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp
from rafters.core.launch import CudaLaunch
from rafters.core.symbolic import lift, specialized

_KEYS = 4  # a warp's columns
_MOST_TILES = 4  # of so many columns, in a block
_STAGES = 2
_START_ROWS = 2  # as long as a block waits for its first row
_UNHIDDEN_WARPS = 4  # an SM waits as if it had so many more


def launch(problem: Problem) -> CudaLaunch:
    rows, columns = problem.windows
    saved_bytes, target = problem["saved"].shape[-1], gpu(problem)
    sums = specialized(rows.size) * _KEYS * problem.dim // WARP
    strips = columns.tiles(_MOST_TILES * _KEYS)
    warps = 2 * ceil_div(columns.tiles(_KEYS), strips)
    staged = longest_halo(columns, warps // 2 * _KEYS, True)
    stage_bytes = staged * (2 * token_bytes(problem) + saved_bytes)
    all_strips = problem.batches * problem.key_heads * rows.dilation * columns.dilation * strips
    parts = lift(_parts, all_strips, warps, rows.group_length(), rows.size - 1, target.sm_count)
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
            "REGISTERS": 128 if sums <= 80 else 168 if sums <= 112 else 255,
        },
        arguments.pointers(problem),
        arguments.operand_fields(problem, 0, 0, problem.key_heads, 0)
        + i32(strips=strips, parts=parts, part_rows=ceil_div(rows.group_length(), parts))
        + i32(staged=staged),
        blocks=all_strips * parts,
        threads=warps * WARP,
        shared_bytes=_STAGES * stage_bytes + warps * 4 * WARP * rows.size,
        pdl=False,
    )


@functools.lru_cache(1024)
def _parts(strips: int, warps: int, rows: int, halo_rows: int, sms: int) -> int:
    """Of each strip. Each part reads its own halo, so more than fill the SMs seldom pay."""

    def time(parts: int) -> int:
        queue = ceil_div(strips * parts, sms) * warps + _UNHIDDEN_WARPS
        return queue * (ceil_div(rows, parts) + halo_rows + _START_ROWS)

    return min((clamp(blocks * sms // strips, 1, rows) for blocks in range(1, 9)), key=time)
