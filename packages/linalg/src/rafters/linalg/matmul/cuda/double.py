"""Launches the kernels that sum in float64: double.cu, panel.cu and repair.cu.

Times are estimates in microseconds, like those of costs.py.
"""

from typing import NamedTuple

from rafters.core.backend import gpu
from rafters.core.compiler import Program
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.plan import ChainPlan, Step
from rafters.linalg.matmul.cuda.launches import packed, product, program, runs
from rafters.linalg.matmul.problem import Problem

TILE = 32
_WARPS, _WARP_DEPTH = 8, 16
_SHARED_BYTES = _WARPS * TILE * TILE * 8
"""For the slices of a tile, or for the stages of a panel."""
_REPAIRED_TILE_STEP = 0.146
_L2_MEGABYTES = 50
"""Beyond this, the single elements that count as a tile take twice its time."""


class Panel(NamedTuple):
    width: int
    """A warp's tiles."""
    resident: int
    """Blocks on an SM."""
    step: float
    """The time in which those sum 16 terms."""
    ends: float

    def count(self, problem: Problem) -> int:
        return problem.tiles(4 * TILE, 2 * self.width * TILE)

    def waves(self, problem: Problem) -> int:
        return ceil_div(self.count(problem), self.resident * gpu(problem).sm_count)

    def microseconds(self, problem: Problem) -> float:
        return self.waves(problem) * (ceil_div(problem.depth, _WARP_DEPTH) * self.step + self.ends)


PANELS = (Panel(2, 1, 1.18, 2.3), Panel(1, 1, 0.74, 1.1), Panel(1, 2, 1.28, 0.5))


def microseconds(problem: Problem) -> float:
    """Without the launch and the writing of the result."""
    panel = panel_for(problem)
    return panel.microseconds(problem) if panel else _microseconds_in_tiles(problem)


def panel_for(problem: Problem) -> Panel | None:
    """None where single tiles are faster."""
    panel = min(PANELS, key=lambda panel: panel.microseconds(problem))
    reading = 0.2 * (problem.a.megabytes + problem.b.megabytes)
    return (
        panel if panel.microseconds(problem) + reading < _microseconds_in_tiles(problem) else None
    )


def plan(problem: Problem) -> ChainPlan:
    if panel := panel_for(problem):
        kernel = _program(problem, "panel", WIDTH=panel.width, RESIDENT=panel.resident)
        launch = _launch(problem, kernel, panel.count(problem), ())
    else:
        tiles, slices = problem.tiles(TILE, TILE), _slices(problem)
        kernel = _program(problem, "double", SLICES=slices)
        blocks = ceil_div(tiles, _WARPS // slices)
        launch = _launch(problem, kernel, blocks, (tiles,), shares=slices > 1)
    return problem.chain([Step(launch, ("a", "b", "out"))])


def repair(problem: Problem, places: tuple[int, ...]) -> Step:
    tiles, sms = problem.tiles(TILE, TILE), gpu(problem).sm_count
    panel = min((p for p in PANELS if p.resident == 1), key=lambda p: p.microseconds(problem))
    is_cached = problem.a.megabytes + problem.b.megabytes < _L2_MEGABYTES
    tile_step = _REPAIRED_TILE_STEP * (1 if is_cached else 2)
    many_tiles = int(sms * panel.waves(problem) * panel.step / tile_step)
    fields = (tiles, panel.count(problem), many_tiles, *places)
    kernel = _program(problem, "repair", WIDTH=panel.width)
    return Step(_launch(problem, kernel, min(tiles, sms), fields), ("a", "b", "out", "scratch"))


def _slices(problem: Problem) -> int:
    """Warps share a tile while some are idle. Even with no depth left, they share its writing."""
    idle = previous_power_of_two(gpu(problem).sm_count * _WARPS // problem.tiles(TILE, TILE))
    return min(idle, _WARPS)


def _microseconds_in_tiles(problem: Problem) -> float:
    slices = _slices(problem)
    waves = ceil_div(problem.tiles(TILE, TILE) * slices, _WARPS * gpu(problem).sm_count)
    return waves * ceil_div(problem.depth, _WARP_DEPTH * slices) + 0.2 * problem.megabytes


def _program(problem: Problem, name: str, **settings: int) -> Program:
    layouts = {"A_RUNS": runs(problem.a), "B_RUNS": runs(problem.b), "OUT_RUNS": runs(problem.out)}
    return program(problem, name, **settings, **layouts)


def _launch(
    problem: Problem, kernel: Program, blocks: int, fields: tuple[int, ...], shares: bool = True
) -> CudaLaunch:
    return CudaLaunch(
        gpu(problem),
        kernel,
        blocks,
        _WARPS * WARP,
        packed((*product(problem), *fields)),
        shared_bytes=_SHARED_BYTES if shares else 0,
        overlap=True,
    )
