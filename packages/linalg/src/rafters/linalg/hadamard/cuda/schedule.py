"""How tile.cu goes through a segment: which bits of the index each round holds in registers."""

from dataclasses import dataclass

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.linalg.hadamard.passes import Pass


@dataclass(frozen=True)
class Schedule:
    rounds: tuple[int, ...]  # for each, the mask of the index bits that a thread holds in registers
    lane_stages: int  # so many of the lane's low bits are transformed in the first round
    segments: int  # in a tile
    threads: int
    blocks_per_sm: int = 1  # what the compiler must leave registers for
    cluster: int = 1  # blocks that share a segment; the last round holds the bits that number them
    persistent: bool = False
    tensor_base: bool = False  # the first round multiplies by the base, on the tensor cores
    outputs: int = 0  # if not 0, the last round does, and a task has so many of the base's rows


def part_size(work: Pass, schedule: Schedule) -> int:
    """The elements of a tile that one block holds."""
    return schedule.segments * work.size // schedule.cluster


def shared_bytes(work: Pass, schedule: Schedule) -> int:
    amaxes = schedule.segments * work.size // work.quantizer.group_size if work.quantizer else 0
    return 4 * (words_before_amaxes(work, schedule) + amaxes)


def words_before_amaxes(work: Pass, schedule: Schedule) -> int:
    """The block's part of the tile, then the base's fragments."""
    fragments = ceil_div(work.order, 16) * ceil_div(work.order, 8) * WARP * 2
    return part_size(work, schedule) * (len(schedule.rounds) > 1) + fragments * schedule.tensor_base
