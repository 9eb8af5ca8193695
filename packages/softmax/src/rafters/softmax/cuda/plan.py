"""What the CUDA launchers share: tile arithmetic, and the settings and arguments of a launch."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

from rafters.core.backend import gpu as gpu
from rafters.core.compiler import Program, Setting
from rafters.core.device import MAX_THREADS as MAX_THREADS
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.softmax.problem import Problem


@dataclass(frozen=True)
class Tile:
    """What each thread holds; tile.cuh explains the terms."""

    pack: int
    packs: int
    lanes: int = WARP
    keep: bool = False
    registers: int = 64
    line: int = 8

    def slack(self, width: int) -> int:
        """The packs that a ragged row may leave idle, to begin on a cache line."""
        return self.line - 1 if width % self.pack else 0

    def threads(self, width: int, blocks: int = 1) -> int:
        """The block size at which `blocks` blocks hold a row."""
        packs = width // self.pack + self.slack(width)
        return round_up(max(ceil_div(packs, self.packs * blocks), 1), WARP)


def row_pack(problem: Problem) -> int:
    """Columns per access. Rows that would be mostly edge take a pack that divides them."""
    is_short = problem.width < 16 * problem.pack
    return math.gcd(problem.width, problem.pack) if is_short else problem.pack


def full_packs(problem: Problem, pack: int) -> int:
    """The most packs that a thread can hold in 32 registers."""
    words = ceil_div(pack * problem.inputs[0].dtype.itemsize, 4)
    return min(32 // words, 16) // len(problem.inputs)


def tile_of(problem: Problem, pack: int, packs: int, lanes: int = WARP) -> Tile:
    """Keeps the exponentials if they fit in those 32 registers too."""
    keep = not problem.backward and not problem.log and pack * packs <= 32
    return Tile(pack, packs, lanes, keep)


def dense_views(problem: Problem, pack: int) -> list[bool]:
    return [view.aligns_with(problem.output, pack) for view in problem.rows.views]


def program(
    problem: Problem, name: str, pack: int, libraries: tuple[str, ...] = (), **more: Setting
) -> Program:
    """The kernel of `name`.cu, with the settings of layout.cuh and scale.cuh."""
    settings: dict[str, Setting] = {
        "In": problem.inputs[0].dtype,
        "Out": problem.output.dtype,
        "BACKWARD": problem.backward,
        "AXES": len(problem.rows.batch_sizes),
        "UNIT": sum((view.column_stride == 1) << t for t, view in enumerate(problem.rows.views)),
        "DENSE": sum(dense << t for t, dense in enumerate(dense_views(problem, pack))),
        "EXTREME": problem.extreme,
        "SIGN": problem.sign,
        "LOG": problem.log,
        "PACK": pack,
        **more,
    }
    source = Path(__file__).with_name(f"{name}.cu")
    return Program(source, f"softmax_{name}", gpu(problem).arch, tuple(settings.items()), libraries)


def arguments(
    problem: Problem, parts: int = 1, chunk: int = 0, phases: int = 0, patience: int = 0
) -> bytes:
    """The bytes of `Arguments` in layout.cuh."""
    rows, scale = problem.rows, problem.remaining_scale
    integers = [rows.count, rows.width, *rows.batch_sizes]
    for view in rows.views:
        integers += [view.column_stride, *view.batch_strides]
    narrow = 0.0 if problem.extreme else scale
    scales = (scale, narrow, 2 * math.log2(math.e) * narrow)
    return struct.pack(
        f"{len(integers)}q dff 4I", *integers, *scales, parts, chunk, phases, patience
    )


def launch(
    problem: Problem,
    name: str,
    tile: Tile,
    *,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    parts: int = 1,
    chunk: int = 0,
    phases: int = 0,
    patience: int = 0,
    **more: Setting,
) -> CudaLaunch:
    """A launch of a kernel that is built on math.cuh."""
    tiled = program(
        problem,
        name,
        tile.pack,
        (),
        PACKS=tile.packs,
        LANES=tile.lanes,
        RAGGED=problem.width % tile.pack != 0,
        LINE=tile.line,
        KEEP=tile.keep,
        REGISTERS=tile.registers,
        **more,
    )
    packed = arguments(problem, parts, chunk, phases, patience)
    return CudaLaunch(gpu(problem), tiled, blocks, threads, packed, shared_bytes, overlap=True)
