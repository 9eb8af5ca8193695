"""Launches radix.cu."""

from dataclasses import dataclass, replace
from enum import IntEnum
from math import ceil, sqrt
from typing import Any

import torch

from rafters.core.backend import gpu
from rafters.core.clear import clearing
from rafters.core.compiler import Setting
from rafters.core.device import MAX_THREADS, WARP
from rafters.core.integers import (
    ceil_div,
    clamp,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift
from rafters.core.tuning import tuning
from rafters.selection.cuda.launch import launch, width_refusal
from rafters.selection.problem import Order, Problem

_WHOLE, _PART, _MERGE = range(3)
_REGISTERS = 64
_TILE_BYTES = 2048  # of a warp
_SAMPLES = 4  # of a thread
_SORT_ITEMS = 8
_MIN_SPLIT_THREADS = 256  # one for each digit of the sort
_SM_BYTES_PER_WARP = 6400  # at most, in shared memory


class _Sort(IntEnum):
    NONE = 0
    ALL_PAIRS = 1
    ONE_TILE = 2
    TILES = 3


@dataclass(frozen=True)
class Tile:
    threads: int
    splits: int = 1  # blocks for a row
    cooperative: bool = False  # else each split finds its own top k, and a second launch merges

    @property
    def warps(self) -> int:
        return self.threads // WARP

    @property
    def digit_bits(self) -> int:
        """Of a pass of the sort. Where blocks sort together, each digit needs a thread."""
        return 9 if self.threads >= 512 else 8


def refusal(problem: Problem) -> str | None:
    return width_refusal(problem)


def static_shared_bytes(threads: int) -> int:
    """A bound: `RadixSelect`, the scans' words, and the sort's two counts of each digit."""
    return 16 * threads + 8 * min(threads, 128) + 1536 + 8 * min(threads, 512)


def _warps_per_sm(problem: Problem) -> int:
    fitting = gpu(problem).shared_bytes_per_block // _SM_BYTES_PER_WARP
    return min(fitting // 4 * 4, MAX_THREADS // WARP)


def _most_threads(problem: Problem) -> int:
    return WARP * previous_power_of_two(_warps_per_sm(problem))


def _sorting_threads(problem: Problem) -> int:
    """Enough to sort a row's winners in one tile."""
    return next_power_of_two(problem.k // _SORT_ITEMS + 1) * (problem.order == Order.BY_SCORE)


def choose_tile(problem: Problem) -> Tile:
    """A warp takes one tile or more. Within that, the rows are spread to fill the GPU."""
    tuned, rows, most = tuning(problem.gpu, "topk"), problem.rows, _most_threads(problem)
    tiles = ceil_div(problem.width * problem.scores.dtype.itemsize, _TILE_BYTES)
    sms, per_sm = gpu(problem).sm_count, _warps_per_sm(problem)
    if rows < sms and tiles >= tuned.radix_split_tiles and (tile := _split(problem, tiles)):
        return tile
    to_fill = previous_power_of_two(sms * per_sm // rows)
    warps = max(
        min(to_fill, previous_power_of_two(tiles)),
        min(previous_power_of_two(2 * tiles // tuned.radix_warp_tiles), 4),
        previous_power_of_two(tiles // tuned.radix_warp_tiles),
    )
    # Two blocks on an SM overlap one's selection with the other's reading.
    threads = min(WARP * warps, most, most if rows <= sms else tuned.radix_threads)
    if (sorting := _sorting_threads(problem)) > most:  # it takes several tiles anyway
        sorting = min(most, tuned.radix_threads)
    return Tile(max(threads, sorting))


def _split(problem: Problem, tiles: int) -> Tile | None:
    """The largest blocks, unless halves of them fill a fifth more of the GPU."""
    tuned, most = tuning(problem.gpu, "topk"), _most_threads(problem)
    warps = gpu(problem).sm_count * (most // WARP) // problem.rows
    warps = lift(min, warps, tiles)
    threads = most
    if most > _MIN_SPLIT_THREADS and 5 * (2 * WARP * warps // most) > 12 * (WARP * warps // most):
        threads //= 2
    splits = lift(min, WARP * warps // threads, threads)
    # Sharing a row must repay the exchange, which a large k's sort always does.
    gain = (1 - most / lift(max, threads * splits, most)) * tiles
    if splits < 2 or (gain < tuned.radix_split_tiles and problem.k <= tuned.radix_merge_max_k):
        return None
    merges = problem.k <= tuned.radix_merge_max_k or splits * problem.k <= tuned.radix_merge_entries
    return Tile(threads, splits, cooperative=not merges)


def _listed(length: int, k: int, threads: int, warps: int, sigmas: int, is_dense: bool) -> int:
    """A bound on the entries that a warp lists after a sample, in all but a few rows."""
    share, samples = min(k / length, 1), _SAMPLES * threads
    deviation = sqrt(share * (1 - share) / samples) + 0.5 / samples
    listed = (2.5 * sigmas + 1) * deviation if is_dense else share + (1.25 * sigmas + 2) * deviation
    expected = (listed + (sigmas**2 / 3 + 6) / samples + 0.02 * share) * length / warps
    return min(ceil(expected + 4 * sqrt(expected)) + WARP, length // warps + 128)


def _tile_winners(problem: Problem, tile: Tile) -> int:
    """The most that a block sorts in shared memory. Alone, it keeps them beside its warps' part."""
    spare = gpu(problem).shared_bytes_per_block - tile.warps * _SM_BYTES_PER_WARP
    return min(
        _SORT_ITEMS * tile.threads, MAX_THREADS * _SORT_ITEMS if tile.cooperative else spare // 8
    )


def _sort_of(problem: Problem, tile: Tile) -> _Sort:
    if problem.order != Order.BY_SCORE:
        return _Sort.NONE
    if problem.k > _tile_winners(problem, tile):
        return _Sort.TILES
    threads = tile.threads * (tile.splits if tile.cooperative else 1)
    per_thread = tuning(problem.gpu, "topk").radix_pairs_per_byte * problem.scores.dtype.itemsize
    return _Sort.ALL_PAIRS if problem.k**2 <= per_thread * threads else _Sort.ONE_TILE


def _by_maxima(problem: Problem, tile: Tile, tiles: int) -> dict[str, int]:
    """Each of a warp's tiles adds about k candidates to the block's. See `select_among_few`."""
    most = 64 if tile.threads == WARP else 128 if tile.threads <= 256 else 256
    expects_few = problem.k <= 128 and 5 * problem.k * tiles <= 4 * most
    return {"use_maxima": True, "expects_few": expects_few}


def _lists(problem: Problem, tile: Tile, room: int) -> tuple[dict[str, int], list[TensorSpec]]:
    """How a row's bracket is found, and what warps list. Shared memory has `room` for each."""
    tuned, k, itemsize = tuning(problem.gpu, "topk"), problem.k, problem.scores.dtype.itemsize
    parts = 1 if tile.cooperative else tile.splits
    length, warps = ceil_div(problem.width, parts), tile.warps * tile.splits // parts
    tiles = ceil_div(length * itemsize, warps * _TILE_BYTES)
    # In one wave, a single miss would set the time.
    is_one_wave = problem.rows * tile.warps <= gpu(problem).sm_count * _warps_per_sm(problem)
    fields = {"sigmas": 4 if is_one_wave else 3}
    if (
        not tile.cooperative
        and 2 * k <= tile.threads
        and 4 * (k + warps) * tiles <= 3 * room * warps
    ):
        return fields | _by_maxima(problem, tile, tiles) | {"capacity": room}, []
    sparse, dense = (
        lift(_listed, length, k, tile.threads, warps, fields["sigmas"], x) for x in (False, True)
    )
    is_dense = sparse > room and k * tuned.radix_dense_share > length * itemsize
    capacity = dense if is_dense else sparse
    if capacity <= room:
        return fields | {"is_dense": is_dense, "capacity": room}, []
    capacity = lift(min, capacity, length * itemsize // (12 * warps))
    size = capacity * warps * parts * problem.rows
    return fields | {"is_dense": is_dense, "capacity": capacity}, [_words("lists", size)]


def _words(name: str, count: int) -> TensorSpec:
    return TensorSpec.contiguous(name, torch.int64, (count,))


def _launch(problem: Problem, tile: Tile, stage: int, scratch: list[TensorSpec]) -> CudaLaunch:
    sort = _Sort.NONE if stage == _PART else _sort_of(problem, tile)
    itemsize = problem.scores.dtype.itemsize
    fields: dict[str, Any] = {"splits": tile.splits}
    shared_bytes = 0
    if stage == _MERGE:
        fields |= _by_maxima(problem, tile, 1) if 2 * problem.k <= tile.threads else {}
    else:
        warp_bytes = _TILE_BYTES + 2 * _TILE_BYTES // itemsize
        room = (tuning(problem.gpu, "topk").radix_warp_bytes - warp_bytes) // 8
        listing, lists = _lists(problem, tile, room)
        fields, scratch = fields | listing, scratch + lists
        shared_bytes = tile.warps * (warp_bytes + 8 * room * (not lists))
    if sort != _Sort.NONE:
        offset = round_up(4 * tile.warps * (2**tile.digit_bits + 1), 16)
        if sort != _Sort.TILES and not tile.cooperative:  # winners go straight to the sort's tile
            offset = max(offset, shared_bytes)
        fields["sort_offset"] = offset // 16
        entries = lift(min, problem.k, _SORT_ITEMS * tile.threads)
        shared_bytes = lift(max, shared_bytes, offset + 8 * entries)
    settings: dict[str, Setting] = {
        "THREADS": tile.threads,
        "REGISTERS": _REGISTERS,
        "STAGE": stage,
        "COOPERATIVE": tile.cooperative,
        "SORT": int(sort),
        "DIGIT_BITS": tile.digit_bits,
    }
    blocks = problem.rows * (1 if stage == _MERGE else tile.splits)
    grid: dict[str, Any] = {"blocks": blocks, "threads": tile.threads, "shared_bytes": shared_bytes}
    return launch(
        problem, "radix", settings, scratch=scratch, cooperative=tile.cooperative, **fields, **grid
    )


def launches(problem: Problem, tile: Tile | None = None) -> list[CudaLaunch]:
    tile, rows, k = tile or choose_tile(problem), problem.rows, problem.k
    if tile.splits > 1 and not tile.cooperative:
        parts = [_words("winners", rows * tile.splits * k)]
        wanted = next_power_of_two(tile.splits * k // tuning(problem.gpu, "topk").radix_merge_items)
        threads = clamp(max(wanted, _sorting_threads(problem)), 4 * WARP, MAX_THREADS)
        merge = _launch(problem, replace(tile, threads=threads), _MERGE, parts)
        return [_launch(problem, tile, _PART, parts), merge]
    sort = _sort_of(problem, tile)
    in_global = sort == _Sort.TILES or (sort != _Sort.NONE and tile.cooperative)
    scratch = [_words("winners", 2 * rows * k)] * in_global
    if not tile.cooperative:
        return [_launch(problem, tile, _WHOLE, scratch)]
    words = 16 + 6 * tile.threads + tile.splits * (1 + 2**tile.digit_bits // 2)  # see `RowBlocks`
    exchange = _words("exchange", rows * round_up(words, 2))
    return [clearing(gpu(problem), exchange), _launch(problem, tile, _WHOLE, [*scratch, exchange])]
