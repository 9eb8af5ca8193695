"""Finds a swizzle under which the lanes of every round reach different banks of shared memory."""

import functools

from rafters.core.integers import largest_power_of_two_in, log2
from rafters.linalg.hadamard.cuda.schedule import Schedule

_BANK_BITS = 5
_FLIPS = range(0, 32, 4)  # runs of four words stay together


@functools.cache
def swizzle(schedule: Schedule, bits: int, part: int) -> tuple[int, ...]:
    """For bits 2, 3 and 4 of an index, the mask of the higher bits whose parity flips it.

    Banks are linear in the index's bits over GF(2), so lanes are free of conflicts if the banks of
    their bits are independent. Each higher bit in turn takes the flip that adds the most rank.
    """
    groups = [_lane_bits(schedule, i, bits) for i in range(len(schedule.rounds))]
    # A base's rows are reached by adding, which no flip survives.
    end = bits + 2 if schedule.tensor_base else bits if schedule.outputs else log2(part)
    banks = {bit: 1 << bit for bit in range(_BANK_BITS)}

    def rank(trial: dict[int, int]) -> int:
        return sum(_rank([trial.get(bit, 0) >> run for bit in lanes]) for run, lanes in groups)

    higher = sorted({bit for _, lanes in groups for bit in lanes if _BANK_BITS <= bit < end})
    for bit in higher * 2:
        banks[bit] = max(_FLIPS, key=lambda flip: rank({**banks, bit: flip}))
    return tuple(sum((banks[bit] >> low & 1) << bit for bit in higher) for low in (2, 3, 4))


def _lane_bits(schedule: Schedule, round_: int, bits: int) -> tuple[int, list[int]]:
    """The log2 of a lane's words in an access, and the index bits of the lanes served at once."""
    registers = schedule.rounds[round_]
    run = min(log2(largest_power_of_two_in(~registers)), 2)
    rows = [bits, bits + 1] if schedule.tensor_base and round_ == 0 else []
    free = [bit for bit in range(32) if not registers >> bit & 1 and bit not in rows]
    return run, (rows + free)[: _BANK_BITS - run]


def _rank(vectors: list[int]) -> int:
    basis: list[int] = []
    for vector in vectors:
        for other in basis:
            vector = min(vector, vector ^ other)
        basis += [vector] * bool(vector)
    return len(basis)
