"""How TMA reads or writes a batch of matrices in place, if it can."""

from dataclasses import dataclass, replace
from math import gcd

from rafters.core.symbolic import lift
from rafters.core.tensor_map import ALIGNMENT, MAX_SIZE, MAX_STRIDE_BYTES, SWIZZLE_BYTES, TensorMap
from rafters.linalg.matmul.problem import Matrices


@dataclass(frozen=True)
class TmaView:
    """Matrices with aligned rows, as a tensor map of three axes.

    The third steps by the greatest common divisor of the batch strides, so it reaches every matrix
    of any number of batch axes.
    """

    matrices: Matrices
    mn_major: bool  # whether the map sees the transposes

    @property
    def _seen(self) -> Matrices:
        return self.matrices.transposed() if self.mn_major else self.matrices

    @property
    def _strides(self) -> tuple[int, int]:
        x, pack = self._seen, ALIGNMENT // self.matrices.dtype.itemsize
        return x.row_stride if x.rows > 1 else pack, lift(gcd, *x.batch_strides) or pack

    @property
    def in_coordinates(self) -> Matrices:
        """With batch strides in units of the map's third coordinate."""
        *batch, row, column = self.matrices.strides
        strides = (*(n // self._strides[1] for n in batch), row, column)
        return replace(self.matrices, strides=strides)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        x = self.in_coordinates
        last = sum((n - 1) * step for n, step in zip(x.batch_sizes, x.batch_strides, strict=True))
        return self._seen.columns, self._seen.rows, last + 1

    @property
    def is_possible(self) -> bool:
        x = self._seen
        return (
            x.has_aligned_rows
            and (x.rows == 1 or x.row_stride >= x.columns)
            and max(self._sizes) <= MAX_SIZE
            and max(self._strides) * x.dtype.itemsize <= MAX_STRIDE_BYTES
        )

    def map(self, tensor: int, rows: int, offset: int = 0, tf32: bool = False) -> TensorMap:
        """A box holds 128 bytes of that many rows. An MN-major one is square."""
        dtype = self.matrices.dtype
        row = SWIZZLE_BYTES // dtype.itemsize
        box = (row, row if self.mn_major else rows, 1)
        return TensorMap(tensor, dtype, self._sizes, self._strides, box, offset, tf32)


def readable(x: Matrices) -> TmaView | None:
    """`wgmma` takes MN-major operands only in 16 bits."""
    ways = [TmaView(x, False), *([TmaView(x, True)] if x.dtype.itemsize == 2 else [])]
    return next((way for way in ways if way.is_possible), None)


def writable(x: Matrices) -> TmaView | None:
    way = TmaView(x, False)
    return way if way.is_possible and x.columns * x.dtype.itemsize % ALIGNMENT == 0 else None
