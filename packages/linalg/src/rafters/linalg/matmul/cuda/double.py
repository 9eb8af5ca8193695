"""Launches the kernels that accumulate in float64: double.cu, panel.cu and repair.cu.

Times are estimates in microseconds, like those of costs.py.
"""

from math import floor
from typing import Any, NamedTuple

from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp
from rafters.core.launch import CudaLaunch
from rafters.core.symbolic import fastest, lift
from rafters.core.tuning import tuning
from rafters.linalg.matmul.cuda.launch import K_MAJOR, gemm, launch, layout_of
from rafters.linalg.matmul.cuda.scratch import Scratch
from rafters.linalg.matmul.problem import Problem

TILE, _TILE_WORK = 32, 8
_WARPS, _WARP_K = 8, 16
_SHARED_BYTES = _WARPS * TILE * TILE * 8  # for a split-K reduction, or for the stages of a panel


class Panel(NamedTuple):
    width: int  # a warp's tiles
    resident: int  # blocks on an SM
    step: float  # the time that those take for 16 of K
    ends: float  # and for their prologue and epilogue

    def count(self, problem: Problem) -> int:
        return problem.tiles(4 * TILE, 2 * self.width * TILE)

    def waves(self, problem: Problem) -> int:
        return ceil_div(self.count(problem), self.resident * gpu(problem).sm_count)

    def microseconds(self, problem: Problem) -> float:
        return self.waves(problem) * (ceil_div(problem.k, _WARP_K) * self.step + self.ends)


def panels(problem: Problem) -> list[Panel]:
    return [Panel(*row) for row in tuning(problem.gpu, "matmul").fp64_panels]


def microseconds(problem: Problem) -> float:
    """Without the launch and the writing of the result."""
    estimate = _microseconds_in_panels if _prefers_panels(problem) else _microseconds_in_tiles
    return estimate(problem)


def panel_for(problem: Problem) -> Panel | None:
    """None where single tiles are faster."""
    return _fastest(problem, panels(problem)) if _prefers_panels(problem) else None


def _prefers_panels(problem: Problem) -> bool:
    per_mb = tuning(problem.gpu, "matmul").fp64_read_per_mb
    time = _microseconds_in_panels(problem) + per_mb * (problem.a.megabytes + problem.b.megabytes)
    return bool(time < _microseconds_in_tiles(problem))


def _microseconds_in_panels(problem: Problem) -> float:
    time: float = lift(min, tuple(panel.microseconds(problem) for panel in panels(problem)))
    return time


def _fastest(problem: Problem, among: list[Panel]) -> Panel:
    return fastest(among, tuple(panel.microseconds(problem) for panel in among))


def launches(problem: Problem) -> list[CudaLaunch]:
    if panel := panel_for(problem):
        settings = {"WIDTH": panel.width, "RESIDENT": panel.resident}
        return [_launch(problem, "panel", settings, gemm(problem), panel.count(problem))]
    tiles, sharing = problem.tiles(TILE, TILE), _sharing(problem)
    fields, blocks = {"gemm": gemm(problem), "tiles": tiles}, ceil_div(tiles, _WARPS // sharing)
    return [_launch(problem, "double", {"SHARING": sharing}, fields, blocks)]


def repair(problem: Problem, scratch: Scratch) -> CudaLaunch:
    tiles, sms = problem.tiles(TILE, TILE), gpu(problem).sm_count
    panel = _fastest(problem, [panel for panel in panels(problem) if panel.resident == 1])
    many_tiles = floor(sms * panel.waves(problem) * panel.step / _repair_step(problem))
    fields = {"gemm": gemm(problem), "tiles": tiles, "panels": panel.count(problem)}
    fields |= {"many_tiles": many_tiles, "bf16x6_blocks": scratch.blocks}
    fields |= {"repaired_offset": problem.partials, "layout": scratch.layout(problem)}
    settings = {"WIDTH": panel.width}
    return _launch(problem, "repair", settings, fields, min(tiles, sms), scratch=scratch.tensor)


def repair_work_in(problem: Problem, time: float) -> int:
    """How much of a `RepairInfo`'s `work` takes so long, tile by tile. At least 1."""
    tile = ceil_div(problem.k, _WARP_K) * _repair_step(problem)
    return floor(_TILE_WORK * gpu(problem).sm_count * time / tile) + 1


def _repair_step(problem: Problem) -> float:
    tuned = tuning(problem.gpu, "matmul")
    is_cached = problem.a.megabytes + problem.b.megabytes < tuned.l2_megabytes
    return float(tuned.repair_tile_step * (1 if is_cached else 2))


def _sharing(problem: Problem) -> int:
    """Warps share a tile while some are idle. Even with no K left, they share its writing."""
    idle = gpu(problem).sm_count * _WARPS // problem.tiles(TILE, TILE)
    return 1 << lift(clamp, idle, 1, _WARPS).bit_length() - 1


def _microseconds_in_tiles(problem: Problem) -> float:
    sharing = _sharing(problem)
    waves = ceil_div(problem.tiles(TILE, TILE) * sharing, _WARPS * gpu(problem).sm_count)
    reading: float = tuning(problem.gpu, "matmul").fp64_read_per_mb * problem.megabytes
    return waves * ceil_div(problem.k, _WARP_K * sharing) + reading


def _launch(
    problem: Problem,
    name: str,
    settings: dict[str, int],
    fields: dict[str, Any],
    blocks: int,
    **scratch: Any,
) -> CudaLaunch:
    settings |= {"A_LAYOUT": layout_of(problem.a), "B_LAYOUT": layout_of(problem.b)}
    settings["OUT_PACKED"] = layout_of(problem.out) == K_MAJOR  # its rows take 16-byte stores
    shared_bytes = 0 if settings.get("SHARING") == 1 else _SHARED_BYTES
    grid = {"blocks": blocks, "threads": _WARPS * WARP, "shared_bytes": shared_bytes}
    return launch(problem, name, settings, problem.pointers | scratch, fields, **grid)
