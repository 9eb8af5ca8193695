"""How a layer's logits are cut, so that only a bounded piece of them is held.

- Blocks of classes. Their statistics merge, and the backward multiplies each block again: four
  products in all. It serves any upstream gradient, and one product gives a block of the weight's.
- Chunks of rows. A chunk's gradient is known at once if the loss is a sum or a mean, so three
  products do. But each chunk adds to all of the weight's gradient.
"""

from typing import NamedTuple

from rafters.core.integers import ceil_div, round_up

PITCH = 64  # of rows of logits, in elements. cuBLAS is much slower on misaligned ones.

_BLOCK_BYTES, _CHUNK_BYTES = 512 * 2**20, 1008 * 2**20
_TORCH_SHARE = 16  # plain PyTorch holds many float32 temporaries of a piece
_GRAIN = 256  # rows or classes, for cuBLAS's tiles
_LEAST_BLOCK = 1024  # classes. More rows than leave room for that go in groups.
_MOST_16_BIT_SUMS = 5


class Sizes(NamedTuple):
    rows: int
    features: int
    classes: int
    itemsize: int
    is_in_torch: bool = False

    def _cut(self, count: int, size: int, most_bytes: int) -> list[slice]:
        """Cuts `count` items of `size` elements each into few and even pieces."""
        most_bytes //= _TORCH_SHARE if self.is_in_torch else 1
        most = max(most_bytes // (max(size, 1) * self.itemsize) // _GRAIN, 1) * _GRAIN
        step = round_up(ceil_div(count, ceil_div(count, most)), _GRAIN) if count else 1
        return [slice(start, min(start + step, count)) for start in range(0, count or 1, step)]

    def groups(self) -> list[slice]:
        """Of rows. Below a quarter of a million there is one."""
        return self._cut(self.rows, _LEAST_BLOCK, _BLOCK_BYTES)

    def blocks(self) -> list[slice]:
        return self._cut(self.classes, self.rows, _BLOCK_BYTES)

    def feature_spans(self) -> list[slice]:
        """In which a few float32 copies of `x` fit."""
        return self._cut(self.features, 8 * self.rows, _CHUNK_BYTES)

    def chunks(self, needs_dweight: bool) -> tuple[list[slice], bool] | None:
        """With whether they sum the weight's gradient in a float32 copy: if that leaves half of the
        room to the logits. In 16 bits each chunk rounds once, so many chunks give None."""
        cut = (self.rows, round_up(self.classes, PITCH))
        sums_bytes = self.classes * self.features * 4
        chunks = self._cut(*cut, _CHUNK_BYTES)
        if len(chunks) == 1 or self.itemsize > 2 or not needs_dweight:
            return chunks, False
        if sums_bytes <= _CHUNK_BYTES // 2:
            return self._cut(*cut, _CHUNK_BYTES - sums_bytes), True
        return (chunks, False) if len(chunks) <= _MOST_16_BIT_SUMS else None

    def has_chunks(self, needs_dweight: bool) -> bool:
        return self.chunks(needs_dweight) is not None
