"""Chooses the schedule of a pass, by rules from the sweeps behind the tuning record."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, clamp, log2, round_up
from rafters.core.tuning import tuning
from rafters.linalg.hadamard.cuda.schedule import Schedule, part_size, shared_bytes
from rafters.linalg.hadamard.passes import Pass
from rafters.linalg.hadamard.transform import LARGEST_TENSOR_BASE

_LARGEST_TILE = 1 << 16
_STATIC_SHARED_BYTES = 16


def schedule_of(work: Pass, cluster: int = 1) -> Schedule | None:
    """None if no tile fits in a block."""
    if work.size > _LARGEST_TILE * cluster:
        return None
    if work.base:
        candidates = [*_with_tensor_base(work), _with_plain_base(work)]
    else:
        candidates = [_without_base(work, cluster)]
    limit = gpu(work.problem).shared_bytes_per_block - _STATIC_SHARED_BYTES
    for schedule in candidates:
        is_held = schedule.segments * work.size <= _LARGEST_TILE * cluster
        if is_held and shared_bytes(work, schedule) <= limit:
            return _with_occupancy(work, schedule)
    return None


def _without_base(work: Pass, cluster: int) -> Schedule:
    slot_bits, lanes = _first_round_shape(work, cluster)
    first, lanes, todo = _first_round(work, slot_bits, lanes)
    later = _later_rounds(work, todo, slot_bits, cluster)
    slots = 1 << first.bit_count()
    per_thread = max(slots, min(4 * slots, 32 // work.source.dtype.itemsize))
    sizes = _sizes(work, per_thread, 64 if later else 128, cluster)
    # Only one block with 128 slots fits on an SM, so none could work while it waits for memory.
    return Schedule((first, *later), lanes, *sizes, cluster=cluster, persistent=slot_bits == 7)


def _first_round_shape(work: Pass, cluster: int) -> tuple[int, int]:
    """Its slot bits, and the most lane stages.

    Fewer slots mean more threads to hide latency, as long as they need no further round.
    """
    bits, run = work.bits, _run_bits(work)
    if work.skipped:
        return clamp(ceil_div(bits - work.skipped, 2) + run, 4, 6), 0
    if cluster > 1:
        is_spread = work.segment_count * cluster <= 2 * gpu(work.problem).sm_count
        return (5, 3) if is_spread or run == 2 else (6, 3 if cluster < 8 else 4)
    if work.quantizer and 7 <= bits <= 10:
        return 5 if bits == 7 else 6, 5  # each shuffle of an amax serves more values
    if bits <= 9:
        return clamp(bits - 3, run, 4), 5
    two_rounds = ceil_div(bits - 3 + _least_last_run(work), 2)
    if run == 2:
        return min(two_rounds, 5), 3 if bits < 13 else 2
    return (7, 2) if bits == 15 and not work.quantizer else (min(two_rounds, 6), 3)


def _with_tensor_base(work: Pass) -> Iterator[Schedule]:
    order, bits = work.order, work.bits
    if work.source.dtype.itemsize != 2 or bits == 0 or order % 4 or order > LARGEST_TENSOR_BASE:
        return
    # A thread holds a quarter of the base's rows, so a larger base leaves it fewer columns.
    most_for_16_slots = 12 if work.signs else 28
    slot_bits = min(4 - sum(order > most for most in (most_for_16_slots, 60, 120)), bits)
    is_few = work.segment_count <= gpu(work.problem).sm_count * (1 if order > 120 else 2)
    if is_few:  # SMs are idle, so each segment gets up to 256 threads
        slot_bits = min(slot_bits, max(bits - 6, 1 if order > 60 else 2))
    todo, run = range(slot_bits, bits), min(_least_last_run(work), bits)
    if not todo:
        later = [_mask(range(min(bits, 3)))]
    elif slot_bits == 4 and len(todo) + run <= (7 if run == 1 else 6):
        later = [_mask(range(run), todo)]
    else:  # The last round's lanes must hold the low bits, or its stores would scatter.
        split = clamp(slot_bits + ceil_div(len(todo), 2), min(5, bits), bits)
        run = max(run, clamp(5 - (bits - split), 1, 3))
        later = [
            _mask(range(2), range(slot_bits, split)),
            _mask(range(min(run, bits)), range(split, bits)),
        ]

    # A large base takes long to load, so more rows share it, and blocks persist.
    least_threads = (512, 384, 256, 128, 32) if order > 120 else (128, 32)
    for least in (32,) if is_few else least_threads:
        segments, threads = _sizes(work, order // 4 << slot_bits, least)
        is_alone = segments * work.size > _tuned(work).smem_bytes // 8 and threads <= 256
        rounds, persistent = (_mask(range(slot_bits)), *later), order > 64 or is_alone
        yield Schedule(rounds, 0, segments, threads, persistent=persistent, tensor_base=True)


def _with_plain_base(work: Pass) -> Schedule:
    bits = work.bits
    first, lanes, todo = _first_round(work, clamp(bits - 5, 3, 5), 5)
    last = _mask(range(min(bits, 2)), [bits - 1] * (bits > 2))
    rounds = (first, *_later_rounds(work, todo, 5, 1), last)
    return Schedule(rounds, lanes, *_sizes(work, 32, 128), outputs=min(work.order, 4))


def _first_round(work: Pass, slot_bits: int, lanes: int) -> tuple[int, int, range]:
    """Its registers and lane stages, and the bits that it leaves."""
    run = min(_run_bits(work), work.bits)
    lanes = 0 if work.skipped else clamp(work.bits - slot_bits, 0, lanes)
    todo = range(max(run + lanes, work.skipped), work.bits)
    if run == 3 and slot_bits == 6 and work.bits > 13:
        # Registers are short, and shuffles that come last need fewer: each feeds a store.
        return _mask(range(run), range(run + 2, slot_bits + 2)), lanes, todo[slot_bits - run :]
    return _mask(range(run), todo[: slot_bits - run]), lanes, todo[slot_bits - run :]


def _later_rounds(work: Pass, todo: Sequence[int], slot_bits: int, cluster: int) -> list[int]:
    """Slots that no new bit needs go to low bits, and widen the accesses."""
    if not todo:
        return []
    least_run = _least_last_run(work)
    most = slot_bits - least_run
    last = max(len(todo) if len(todo) <= most else min(len(todo) // 2, most), log2(cluster))
    widest = 2 if cluster > 1 else log2(16 // work.result_dtype.itemsize)
    run = clamp(slot_bits - last, least_run, widest)
    rounds, todo = [_mask(range(run), todo[-last:])], todo[:-last]
    while todo:
        new = min(len(todo), slot_bits)
        rounds.insert(0, _mask(range(min(slot_bits - new, 2)), todo[-new:]))
        todo = todo[:-new]
    return rounds


def _sizes(work: Pass, per_thread: int, least: int, cluster: int = 1) -> tuple[int, int]:
    """The segments and the threads of a tile: whole groups, for `least` threads or more."""
    group = work.quantizer.group_size if work.quantizer else 1
    segments = round_up(ceil_div(least * per_thread, work.size), group // gcd(group, work.size))
    threads = ceil_div(segments * work.size // cluster, per_thread)
    return segments, min(round_up(threads, WARP), _tuned(work).max_threads)


def _with_occupancy(work: Pass, schedule: Schedule) -> Schedule:
    """As many blocks to an SM as leave each thread its registers: a spill costs far more."""
    is_narrow = work.source.dtype.itemsize == 2
    inputs = ceil_div(part_size(work, schedule), schedule.threads) // (1 + is_narrow)
    first, *later = (1 << mask.bit_count() for mask in schedule.rounds)
    first_round = inputs + first // 2 * is_narrow
    if schedule.tensor_base:
        first_round = 2 * inputs + first
    values = max(later, default=0) * max(schedule.outputs, 1) * (2 if work.order > 64 else 1)
    live = first_round + values if schedule.persistent else max(first_round, values)
    is_plain = not (work.signs or work.quantizer or schedule.persistent or schedule.outputs)
    registers = min(round_up(live + (16 if is_plain else 32), 8), 256)

    smem = shared_bytes(work, schedule)
    blocks = gpu(work.problem).blocks_per_sm(schedule.threads, registers, smem)
    blocks = min(blocks, max(_tuned(work).smem_bytes // (smem + 1024), 3))
    return replace(schedule, blocks_per_sm=clamp(blocks, 1, 16))


def _tuned(work: Pass) -> Any:
    return tuning(work.problem.gpu, "hadamard")


def _run_bits(work: Pass) -> int:
    return log2(16 // work.source.dtype.itemsize)


def _least_last_run(work: Pass) -> int:
    """In bits. A thread finds each group's scale, so it should have several values of one."""
    return 3 if work.quantizer else 1


def _mask(*groups: Iterable[int]) -> int:
    return sum(1 << bit for bit in {bit for group in groups for bit in group})
