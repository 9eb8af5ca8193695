"""The loss of a linear layer in pieces: cuBLAS's products, with our kernels on the logits between.

There are two ways to cut the logits:

- Blocks of classes. Their statistics merge, and the backward multiplies each block again: four
  products in all. It serves any upstream gradient, and one product gives a block of the weight's.
- Chunks of rows. A chunk's gradient is known at once if the loss is a sum or a mean, so three
  products do. But each chunk adds to all of the weight's gradient.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rafters.core.integers import ceil_div, round_up
from rafters.softmax.loss import reference
from rafters.softmax.loss.options import Options
from rafters.softmax.loss.registration import BACKWARD_OUT, FORWARD, FUSED

_BLOCK_BYTES, _CHUNK_BYTES = 512 * 2**20, 1008 * 2**20
_TORCH_SHARE = 16  # plain PyTorch holds many float32 temporaries of a piece
_GRAIN = 256  # rows or classes, for cuBLAS's tiles
_LEAST_BLOCK = 1024  # classes. More rows than leave room for that go in groups.
_PITCH = 64  # of rows of logits, in elements. cuBLAS is much slower on misaligned ones.
_MOST_16_BIT_SUMS = 5


class Layer(NamedTuple):
    """With the rows along one axis."""

    x: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    class_weight: Tensor | None
    options: Options
    backend: str

    def pieces(self, count: int, size: int, most_bytes: int) -> list[slice]:
        """Cuts `count` rows or classes, of `size` logits each, into few and even pieces."""
        most_bytes //= _TORCH_SHARE if self.backend == "torch" else 1
        most = max(most_bytes // (max(size, 1) * self.x.itemsize) // _GRAIN, 1) * _GRAIN
        step = round_up(ceil_div(count, ceil_div(count, most)), _GRAIN) if count else 1
        return [slice(start, min(start + step, count)) for start in range(0, count or 1, step)]

    def groups(self) -> list[tuple[slice, "Layer"]]:
        """Of rows, with the layer on each. Below a quarter of a million rows there is one."""
        cut = self.pieces(len(self.x), _LEAST_BLOCK, _BLOCK_BYTES)
        return [(rows, self._replace(x=self.x[rows], target=self.target[rows])) for rows in cut]

    def logits(self, pieces: Sequence[tuple[slice, slice]]) -> Iterator[Tensor]:
        """Those of each piece's rows and classes, in the same memory. The first is the largest."""
        rows, classes = (span.stop for span in pieces[0])
        memory = self.x.new_empty(rows, round_up(classes, _PITCH))
        for own_rows, own_classes in pieces:
            x, weight = self.x[own_rows], self.weight[own_classes]
            out = memory[: len(x), : len(weight)]
            if self.bias is None:
                yield torch.mm(x, weight.T, out=out)
            else:
                yield torch.addmm(self.bias[own_classes], x, weight.T, out=out)

    def blocks(self) -> Iterator[tuple[slice, Tensor, tuple[object, ...]]]:
        """Each block's classes, its logits, and the options that go with them."""
        blocks, rows = self.pieces(len(self.weight), len(self.x), _BLOCK_BYTES), slice(len(self.x))
        for block, logits in zip(blocks, self.logits([(rows, x) for x in blocks]), strict=True):
            first_class = self.options.first_class + block.start
            yield block, logits, (*self.options._replace(first_class=first_class),)

    def counted_x(self, rows: slice, out: Tensor | None = None) -> Tensor:
        """An ignored row has no gradient, but zero times a NaN in it would reach the weight's."""
        is_counted = reference.is_counted(self.target[rows, None], self.options)
        return torch.where(is_counted, self.x[rows], self.x.new_zeros(()), out=out)


def _add_product(sums: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """`sums` may be wider than the factors. Only cuBLAS takes that."""
    beta = 0 if is_first else 1
    if sums.dtype != a.dtype and sums.is_cuda:
        torch.addmm(sums, a, b, sums.dtype, beta=beta, out=sums)
    else:
        sums.addmm_(a.to(sums.dtype), b.to(sums.dtype), beta=beta)


def _group_statistics(layer: Layer) -> Tensor:
    operator, rest = FORWARD["logit_statistics"], (layer.target, layer.class_weight)
    parts = [operator.call((x, *rest), own, layer.backend) for _, x, own in layer.blocks()]
    return parts[0] if len(parts) == 1 else reference.merged(torch.stack(parts), layer.options)


def statistics(layer: Layer) -> Tensor:
    return torch.cat([_group_statistics(group) for _, group in layer.groups()])


def gradients(layer: Layer, rows: Tensor, grad: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    """Of x, the weight and the bias, from the statistics and their gradient. One that it does not
    `need` is empty."""
    x, weight, groups, wide = layer.x, layer.weight, layer.groups(), reference.result_dtype(layer.x)
    dx = x.new_empty(x.shape if needs[0] else 0)
    dweight = x.new_empty(weight.shape if needs[1] else 0, dtype=wide if groups[1:] else x.dtype)
    dbias = x.new_zeros(len(weight) if needs[2] else 0, dtype=wide)

    def add(own: slice, group: Layer) -> None:
        sums = torch.empty_like(dx[own], dtype=wide)
        counted_x = group.counted_x(slice(None)) if needs[1] else x
        for block, logits, options in group.blocks():
            saved = group.target, group.class_weight, rows[own], None
            tensors = logits, *saved, grad[own], None, None, logits
            BACKWARD_OUT["logit_statistics"].call(tensors, options, layer.backend)
            if needs[0]:
                _add_product(sums, logits, weight[block], block.start == 0)
            if needs[1]:
                _add_product(dweight[block], logits.T, counted_x, own.start == 0)
            if needs[2]:
                dbias[block] += logits.sum(0, dtype=wide)
        dx[own] = sums

    for group in groups:
        add(*group)
    return [dx, dweight.to(x.dtype), dbias.to(x.dtype)]


def _row_chunks(layer: Layer, needs_dweight: bool) -> tuple[list[slice], torch.dtype] | None:
    """With the dtype in which they sum the weight's gradient. That is float32 if the sums leave
    half of the room to the logits. In 16 bits each chunk rounds once, so there must be few."""
    x, weight = layer.x, layer.weight
    cut = len(x), round_up(len(weight), _PITCH)
    chunks, wide = layer.pieces(*cut, _CHUNK_BYTES), reference.result_dtype(x)
    if len(chunks) == 1 or x.dtype == wide or not needs_dweight:
        return chunks, x.dtype
    if (sums_bytes := weight.numel() * wide.itemsize) <= _CHUNK_BYTES // 2:
        return layer.pieces(*cut, _CHUNK_BYTES - sums_bytes), wide
    return (chunks, x.dtype) if len(chunks) <= _MOST_16_BIT_SUMS else None


def loss_and_gradients(layer: Layer, needs: Sequence[bool]) -> list[Tensor]:
    """The sum or the mean, then its `gradients`."""
    x, weight, target, _, class_weight, options, backend = layer
    divisor = x.new_ones((), dtype=(wide := reference.result_dtype(x)))
    if options.reduction == "mean":
        divisor = reference.target_weights(target, class_weight, options, wide).sum()
    if (cut := _row_chunks(layer, needs[1])) is None:
        whole = statistics(layer), target, class_weight, len(weight), options
        (losses,) = reference.row_results("cross_entropy", *whole)
        grad = reference.statistics_gradient("cross_entropy", *whole, [1 / divisor])
        return [losses.sum() / divisor, *gradients(layer, whole[0], grad, needs)]

    chunks, sums_dtype = cut
    losses, dx = x.new_empty(len(x), dtype=wide), x.new_empty(x.shape)
    dweight = x.new_empty(weight.shape if needs[1] else 0, dtype=sums_dtype)
    dbias = x.new_zeros(len(weight) if needs[2] else 0, dtype=wide)
    each = layer.logits([(chunk, slice(len(weight))) for chunk in chunks])
    for logits, chunk in zip(each, chunks, strict=True):
        tensors = logits, target[chunk], class_weight, divisor, losses[chunk], logits
        FUSED.call(tensors, (*options,), backend)
        if needs[1]:  # `dx` is free until its own product
            _add_product(dweight, logits.T, layer.counted_x(chunk, dx[chunk]), chunk.start == 0)
        if needs[0]:
            torch.mm(logits, weight, out=dx[chunk])
        if needs[2]:
            dbias += logits.sum(0, dtype=wide)
    del logits, tensors
    dx = dx if needs[0] else x.new_empty(0)
    return [losses.sum() / divisor, dx, dweight.to(x.dtype), dbias.to(x.dtype)]
