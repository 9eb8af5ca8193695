"""The host's side of <rafters/rows/staging.cuh>, which has the terms."""

from math import prod
from typing import NamedTuple

from rafters.core.integers import ceil_div
from rafters.core.layout import TensorSpec, contiguous_strides


class Staging(NamedTuple):
    run_rows: int
    packs: int

    def shared_bytes(self, rows: int) -> int:
        return ceil_div(rows, self.run_rows) * (self.packs | 1) * 16


NOT_STAGED = Staging(0, 0)


def staging_of(x: TensorSpec, rows: int) -> Staging:
    """For tiles of so many rows. `x` has contiguous rows, or else interleaves those along its
    innermost batch axis, and then a tile holds whole multiples of that axis."""
    pack, width = 16 // x.dtype.itemsize, x.shape[-1]
    inner = int(x.column_stride != 1)  # batch axes within a run
    run_rows, steps = prod(x.batch_sizes[:inner]), x.batch_strides[inner:]
    is_dense = steps == contiguous_strides((*x.shape[: -1 - inner], run_rows * width))[-2::-1]
    if is_dense and run_rows * width % pack:  # without padding, these have few bank conflicts
        return Staging(rows, ceil_div(rows * width + pack - 1, pack))
    offsets = (*steps, run_rows * width)
    is_aligned = x.misalignment == 0 and all(offset % pack == 0 for offset in offsets)
    return Staging(run_rows, ceil_div(run_rows * width + (0 if is_aligned else pack - 1), pack))
