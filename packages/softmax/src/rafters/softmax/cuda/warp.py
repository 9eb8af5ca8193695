"""Launches warp.cu."""

from dataclasses import replace

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import Tile, full_packs, launch, row_pack, tile_of
from rafters.softmax.problem import Problem

_THREADS = 128


def refusal(problem: Problem) -> str | None:
    tile = choose_tile(problem)
    if tile.packs > full_packs(problem, tile.pack):
        return f"a warp's registers cannot hold a row of {problem.width}"
    return None


def is_fastest(problem: Problem) -> bool:
    return problem.width // problem.pack <= 4 * WARP


def choose_tile(problem: Problem) -> Tile:
    """As few lanes as keep a row's accesses coalesced, so that each has enough bytes in flight."""
    pack = row_pack(problem)
    packs = problem.width // pack
    if pack * problem.inputs[0].dtype.itemsize < 16:
        per_lane = min(8, full_packs(problem, pack))
    else:
        per_lane = 1 if packs <= 8 else 2
    edge_columns = 2 * (pack - 1) if problem.width % pack else 0
    lanes = clamp(next_power_of_two(max(ceil_div(packs, per_lane), edge_columns)), 1, WARP)
    return replace(tile_of(problem, pack, ceil_div(packs, lanes), lanes), line=1)


def plan(problem: Problem) -> KernelPlan:
    tile = choose_tile(problem)
    blocks = ceil_div(problem.rows.count * tile.lanes, _THREADS)
    kernel = launch(problem, "warp", tile, blocks=blocks, threads=_THREADS)
    return KernelPlan([kernel], problem.result)
