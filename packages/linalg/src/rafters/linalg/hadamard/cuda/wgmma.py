"""Launches wgmma.cu, with the arguments and settings of tile.cu."""

from dataclasses import replace
from pathlib import Path

from rafters.core.backend import missing_feature
from rafters.core.device import Feature
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.linalg.hadamard import passes
from rafters.linalg.hadamard.cuda import groups, tile
from rafters.linalg.hadamard.cuda.schedule import Schedule
from rafters.linalg.hadamard.problem import Problem

_LEAST_ORDER, _LARGEST_TILE = 80, 448 * 64
_BITS = (5, 6, 7)


def refusal(problem: Problem) -> str | None:
    order, bits = problem.transform.order or 1, problem.transform.bits
    fits = bits in _BITS and order << max(bits, 6) <= _LARGEST_TILE
    if order < _LEAST_ORDER or not fits or problem.x.dtype.itemsize != 2:
        return (
            "it takes 16-bit blocks of 32 or 64 times an order from 80 to 448, "
            "or of 128 times one up to 224"
        )
    return missing_feature(problem, Feature.WGMMA)


def launches(problem: Problem) -> list[CudaLaunch]:
    work = passes.unfused_pass(problem)
    columns, m_tiles = max(1 << work.bits, 64), ceil_div(work.order, 64)
    warpgroups = ceil_div(m_tiles, ceil_div(m_tiles, 4))
    blocks_per_sm = 2 if columns * warpgroups <= 128 else 1  # more would spill
    segments, threads = columns >> work.bits, 128 * warpgroups
    schedule = Schedule((7,), 0, segments, threads, persistent=True, blocks_per_sm=blocks_per_sm)
    launch = tile.launch(work, schedule)
    rotation = replace(
        launch,
        source=Path(__file__).with_suffix(".cu"),
        kernel="hadamard_wgmma",
        pointers={**launch.pointers, "tile_counter": None},
        shared_bytes=2 * round_up(work.order, 16) * columns * 2,
    )
    return [rotation, *groups.following(work)]
