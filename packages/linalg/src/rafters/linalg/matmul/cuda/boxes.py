"""How the copy engine reads or writes a batch of matrices in place, if it can."""

from dataclasses import dataclass, replace
from math import gcd

from rafters.core.tensor_map import ALIGNMENT, MAX_SIZE, MAX_STRIDE_BYTES, ROW_BYTES, TensorMap
from rafters.linalg.matmul.problem import Matrices


@dataclass(frozen=True)
class Boxed:
    """Matrices with aligned lines, as a tensor of three axes.

    The third steps by the greatest common divisor of the batch strides, so it reaches every matrix
    of any number of batch axes.
    """

    matrices: Matrices
    transposed: bool
    """Whether the map sees the transposes."""

    @property
    def _seen(self) -> Matrices:
        return self.matrices.transposed() if self.transposed else self.matrices

    @property
    def _strides(self) -> tuple[int, int]:
        x, run = self._seen, ALIGNMENT // self.matrices.dtype.itemsize
        return x.line_stride if x.lines > 1 else run, gcd(*x.batch_strides) or run

    @property
    def in_steps(self) -> Matrices:
        """With batch strides that count steps along the third axis."""
        steps = tuple(stride // self._strides[1] for stride in self.matrices.batch_strides)
        return replace(self.matrices, batch_strides=steps)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        x = self.in_steps
        last = sum((n - 1) * step for n, step in zip(x.batch_sizes, x.batch_strides, strict=True))
        return self._seen.length, self._seen.lines, last + 1

    @property
    def is_possible(self) -> bool:
        x = self._seen
        return (
            x.has_aligned_lines
            and (x.lines == 1 or x.line_stride >= x.length)
            and max(self._sizes) <= MAX_SIZE
            and max(self._strides) * x.dtype.itemsize <= MAX_STRIDE_BYTES
        )

    def map(self, tensor: int, lines: int, offset: int = 0, tf32: bool = False) -> TensorMap:
        """A box holds 128 bytes of that many lines. A transposed one is square."""
        dtype = self.matrices.dtype
        row = ROW_BYTES // dtype.itemsize
        box = (row, row if self.transposed else lines, 1)
        return TensorMap(tensor, dtype, self._sizes, self._strides, box, offset, tf32)


def readable(x: Matrices) -> Boxed | None:
    """`wgmma` transposes 16-bit operands only."""
    ways = [Boxed(x, False), *([Boxed(x, True)] if x.dtype.itemsize == 2 else [])]
    return next((way for way in ways if way.is_possible), None)


def writable(x: Matrices) -> Boxed | None:
    way = Boxed(x, False)
    return way if way.is_possible and x.length * x.dtype.itemsize % ALIGNMENT == 0 else None
