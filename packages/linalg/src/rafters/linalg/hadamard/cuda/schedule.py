"""How tile.cu goes through a segment: which bits of the index each round holds in registers."""

from dataclasses import dataclass

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.linalg.hadamard.passes import Pass


@dataclass(frozen=True)
class Schedule:
    rounds: tuple[int, ...]
    """For each, the mask of its register bits. The other bits, lowest first, number the tasks."""
    lane_stages: int
    """So many of the lane's low bits are transformed in the first round."""
    segments: int
    """In a tile."""
    threads: int
    blocks_per_sm: int = 1
    """What the compiler must leave registers for."""
    cluster: int = 1
    """The blocks that share a segment. The last round holds the bits that number them."""
    persistent: bool = False
    """A block takes one tile after another."""
    tensor_base: bool = False
    """The first round multiplies by the base. Lane bits 0 and 1 then pick a row of it."""
    outputs: int = 0
    """If not 0, the last round multiplies by the base, and a task has so many of its rows."""


def part_size(work: Pass, schedule: Schedule) -> int:
    """The elements of a tile that one block holds."""
    return schedule.segments * work.size // schedule.cluster


def shared_bytes(work: Pass, schedule: Schedule) -> int:
    peaks = schedule.segments * work.size // work.quantizer.group_size if work.quantizer else 0
    return 4 * (words_before_peaks(work, schedule) + peaks)


def words_before_peaks(work: Pass, schedule: Schedule) -> int:
    """The block's part of the tile, then the base's fragments."""
    fragments = ceil_div(work.order, 16) * ceil_div(work.order, 8) * WARP * 2
    return part_size(work, schedule) * (len(schedule.rounds) > 1) + fragments * schedule.tensor_base
