"""Launches warp.cu."""

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import Tile, full_packs, launch, row_pack, tile_of
from rafters.softmax.problem import Problem

_THREADS = 128
_PACKS = 2  # per thread, as long as a warp has lanes to spare


def refusal(problem: Problem) -> str | None:
    tile = choose_tile(problem)
    if tile.packs > full_packs(problem, tile.pack):
        return f"a warp's registers cannot hold a row of {problem.width}"
    return None


def choose_tile(problem: Problem) -> Tile:
    pack = row_pack(problem)
    slack = Tile(pack, 1).slack(problem.width)
    packs = next_power_of_two(problem.width // pack + slack)
    lanes = clamp(packs // _PACKS, 16 if problem.width % pack else 1, WARP)
    return tile_of(problem, pack, ceil_div(packs, lanes), lanes)


def plan(problem: Problem, tile: Tile | None = None, threads: int = _THREADS) -> KernelPlan:
    tile = tile or choose_tile(problem)
    blocks = ceil_div(problem.rows.count * tile.lanes, threads)
    return KernelPlan(
        [launch(problem, "warp", tile, blocks=blocks, threads=threads)], problem.allocate
    )
