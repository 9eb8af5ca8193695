"""Launches warp.cu."""

from dataclasses import replace

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.softmax.cuda.launch import Slice, launch, max_packs, row_pack, slice_of
from rafters.softmax.problem import Problem


def refusal(problem: Problem) -> str | None:
    held = choose_slice(problem)
    if held.packs > max_packs(problem, held.pack):
        return f"a warp's registers cannot hold a row of {problem.width}"
    return None


def is_preferred(problem: Problem) -> bool:
    return bool(problem.width // problem.pack <= tuning(problem.gpu, "softmax").warp_max_packs)


def choose_slice(problem: Problem) -> Slice:
    """As few lanes as keep a row's accesses coalesced, so that each has enough bytes in flight."""
    pack = row_pack(problem)
    packs = problem.width // pack
    if pack * problem.dtypes[0].itemsize < 16:
        per_lane = min(8, max_packs(problem, pack))
    else:
        per_lane = 1 if packs <= 8 else 2
    edge_columns = 2 * (pack - 1) if problem.width % pack else 0
    lanes = clamp(next_power_of_two(max(ceil_div(packs, per_lane), edge_columns)), 1, WARP)
    return replace(slice_of(problem, pack, ceil_div(packs, lanes), lanes), line=1)


def launches(problem: Problem) -> list[CudaLaunch]:
    held, threads = choose_slice(problem), tuning(problem.gpu, "softmax").warp_threads
    blocks = ceil_div(problem.rows * held.lanes, threads)
    return [launch(problem, "warp", held, blocks=blocks, threads=threads)]
