"""How a box of a tensor lies in shared memory. box.cuh has the terms."""

from typing import NamedTuple

from rafters.core.integers import ceil_div, round_up

Dims = tuple[int, ...]
"""A number for the columns, and one for each of the first two batch axes."""


class Level(NamedTuple):
    stride: int
    pitch: int
    weights: Dims = (0, 0, 0)
    size: int = 1


class Layout(NamedTuple):
    levels: tuple[Level, ...]
    shared_strides: Dims
    packs: int  # that a run can touch
    shared_bytes: int


def layout_of(strides: Dims, extents: Dims, itemsize: int, across: int | None) -> Layout:
    """If no stride is 0 or 1, an extent must be 1. A warp's lanes read `across` that dimension, so
    it is padded where they would share a few banks."""
    levels, shared_strides = [Level(itemsize, itemsize)], [0, 0, 0]
    span = run = itemsize  # in shared memory: of all the levels so far, and of the first
    for stride, d in sorted([(strides[d] * itemsize, d) for d in range(3)]):
        if not stride or extents[d] == 1:
            continue
        merged = levels[-1].pitch * levels[-1].size
        conflicts = d == across and merged % 32 == 0 and merged > 32
        if conflicts or stride != levels[-1].stride * levels[-1].size:
            levels.append(Level(stride, _pitch(span, stride)))
        stride, pitch, weights, size = levels[-1]
        levels[-1] = Level(
            stride, pitch, (*weights[:d], size, *weights[d + 1 :]), size * extents[d]
        )
        shared_strides[d] = size * pitch
        span += (extents[d] - 1) * shared_strides[d]
        run = span if len(levels) == 1 else run
    levels += [Level(0, 0)] * (3 - len(levels))
    packs = ceil_div(run + 16 - itemsize, 16)
    return Layout(tuple(levels), tuple(shared_strides), packs, round_up(span + 14, 16))


def _pitch(span: int, stride: int) -> int:
    """No two runs may share a pack. A multiple of 32 would leave banks unused."""
    pitch = span + 14
    pitch += (stride - pitch) % 16
    return pitch + 16 * (pitch % 32 == 0)
