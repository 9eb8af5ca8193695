"""Launches grid.cu."""

from dataclasses import replace

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.plan import KernelPlan, scratch_allocator
from rafters.softmax.cuda.plan import Tile, dense_views, full_packs, gpu, launch, row_pack, tile_of
from rafters.softmax.problem import Problem

_THREADS = 512
_MAX_PARTS = 640
_STATIC_SHARED_BYTES = 8 * (WARP + _MAX_PARTS)


def refusal(problem: Problem) -> str | None:
    tile = choose_tile(problem)
    if _parts(problem, tile, _THREADS) > min(_resident_blocks(problem, tile, _THREADS), _MAX_PARTS):
        return f"the GPU's registers cannot hold a row of {problem.width}"
    return None


def choose_tile(problem: Problem) -> Tile:
    pack = row_pack(problem)
    return tile_of(problem, pack, full_packs(problem, pack))


def plan(
    problem: Problem,
    tile: Tile | None = None,
    threads: int = _THREADS,
    prefetch: bool = True,
    limit: int = 99,
) -> KernelPlan:
    tile = tile or choose_tile(problem)
    parts = _parts(problem, tile, threads)
    teams = min(
        min(_resident_blocks(problem, tile, threads), limit * gpu(problem).sm_count) // parts,
        problem.rows.count,
    )
    stage_bytes = _stage_bytes(problem, tile, threads) * prefetch
    kernel = launch(
        problem,
        "grid",
        tile,
        blocks=teams * parts,
        threads=threads,
        shared_bytes=stage_bytes,
        parts=parts,
        PREFETCH=stage_bytes > 0,
        MAX_PARTS=_MAX_PARTS,
    )
    posts = scratch_allocator(problem.rows.count * parts, cleared=True)
    return KernelPlan([replace(kernel, cooperative=True, overlap=False)], problem.allocate, posts)


def _parts(problem: Problem, tile: Tile, threads: int) -> int:
    return ceil_div(tile.threads(problem.width), threads)


def _stage_bytes(problem: Problem, tile: Tile, threads: int) -> int:
    """The shared memory that receives the next row; 0 if the inputs cannot be prefetched."""
    pack_bytes = tile.pack * problem.inputs[0].dtype.itemsize
    if pack_bytes < 4 or not all(dense_views(problem, tile.pack)):
        return 0
    return threads * len(problem.inputs) * tile.packs * pack_bytes


def _resident_blocks(problem: Problem, tile: Tile, threads: int) -> int:
    shared_bytes = _STATIC_SHARED_BYTES + _stage_bytes(problem, tile, threads)
    return gpu(problem).sm_count * gpu(problem).blocks_per_sm(threads, tile.registers, shared_bytes)
