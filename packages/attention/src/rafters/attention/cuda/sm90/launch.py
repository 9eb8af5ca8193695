"""The launcher of the large-window forward."""

from pathlib import Path

from rafters.attention.cuda.sm90 import arguments
from rafters.attention.cuda.sm90.tiling import TILE_M, tiling_of
from rafters.attention.problem import Problem
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.launch import CudaLaunch
from rafters.core.plan import TILE_COUNTER
from rafters.core.tuning import tuning

_SOURCE = Path(__file__).with_name("forward.cu")
_THREADS = 384
_MOST_STAGES = 8
_OUTPUT_OFFSET_BYTES, _BARRIER_BYTES = 32, 256


def _shared_memory(problem: Problem, width: int) -> dict[str, int]:
    """The settings that size `SharedStorage` in `storage.cuh`."""
    q_in_registers = width <= 128  # wider scores leave no room for them
    mask_bytes, token_bytes = 16 if width <= 128 else 32, 2 * int(problem.dim)
    suffix_masks = width + 2 * len(problem.windows) - 1 + (width + 1) * bool(problem.extra_keys)
    queries = (1 if q_in_registers else 2) * TILE_M * (token_bytes + _OUTPUT_OFFSET_BYTES)
    fixed = queries + suffix_masks * mask_bytes + _BARRIER_BYTES
    stage = width * token_bytes + TILE_M * mask_bytes
    stages = min(_MOST_STAGES, (gpu(problem).shared_bytes_per_block - fixed) // stage)
    return {
        "Q_IN_REGISTERS": q_in_registers,
        "SUFFIX_MASKS": suffix_masks,
        "STAGES": stages,
        "SHARED_BYTES": fixed + stages * stage,
    }


def forward(problem: Problem) -> list[CudaLaunch]:
    tiling = tiling_of(problem)
    memory = _shared_memory(problem, tiling.width)
    settings: dict[str, Setting] = {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "RANK": len(problem.windows),
        "CAUSAL": sum(window.causal << axis for axis, window in enumerate(problem.windows)),
        "HAS_EXTRA": problem.extra_keys > 0,
        "FOLD_SCALE": 1e-20 < problem.scale < 1e20,  # into the exponent's FMA
        "TILE_N": tiling.width,
        **memory,
    }
    work_tiles = arguments.work_tiles(problem, tiling)
    blocks = min(work_tiles, gpu(problem).sm_count)
    least = tuning(problem.gpu, "sm90_attention").dynamic_steps
    is_dynamic = work_tiles > blocks and work_tiles * tiling.steps >= least * blocks
    pointers = {name: problem.tensors[name] for name in (*arguments.INPUTS, "out", "lse")}
    launch = CudaLaunch(
        gpu(problem),
        _SOURCE,
        "attention_large_forward",
        settings,
        pointers | {"tile_counter": TILE_COUNTER if is_dynamic else None},
        arguments.fields(problem, tiling),
        blocks,
        _THREADS,
        memory["SHARED_BYTES"],
        maps=arguments.maps(problem, tiling),
    )
    return [launch]
