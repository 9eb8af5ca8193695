"""The loss of a linear layer, a piece at a time: cuBLAS's products with our kernels between them,
or our own product for the logits. pieces.py has the two ways to cut them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rafters.core.integers import round_up
from rafters.core.precision import accumulator_dtype
from rafters.softmax.loss import reference
from rafters.softmax.loss.linear import epilogue
from rafters.softmax.loss.linear.pieces import PITCH, Sizes
from rafters.softmax.loss.linear.scatter import scatter_add
from rafters.softmax.loss.options import Options
from rafters.softmax.loss.registration import BACKWARD_OUT, FORWARD, FUSED


class Layer(NamedTuple):
    """With the rows along one axis."""

    x: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    class_weight: Tensor | None
    options: Options
    backend: str

    @property
    def sizes(self) -> Sizes:
        (rows, features), is_in_torch = self.x.shape, self.backend == "torch"
        return Sizes(rows, features, len(self.weight), self.x.itemsize, is_in_torch)

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        """For the operators of epilogue.py."""
        matrices = map(epilogue.mappable, (self.x, self.weight))
        bias = None if self.bias is None else self.bias.contiguous()
        return *matrices, self.target.contiguous(), bias, self.class_weight

    def of_rows(self, rows: slice) -> "Layer":
        return self._replace(x=self.x[rows], target=self.target[rows])

    def of_classes(self, classes: slice) -> "Layer":
        return self._replace(
            weight=self.weight[classes],
            bias=None if self.bias is None else self.bias[classes],
            options=self.options._replace(first_class=self.options.first_class + classes.start),
        )

    def logits(self, out: Tensor) -> Tensor:
        if self.bias is None:
            return torch.mm(self.x, self.weight.T, out=out)
        return torch.addmm(self.bias, self.x, self.weight.T, out=out)

    def counted_x(self, out: Tensor | None = None) -> Tensor:
        """An ignored row has no gradient, but zero times a NaN in it would reach the weight's."""
        is_counted = reference.is_counted(self.target[:, None], self.options)
        return torch.where(is_counted, self.x, self.x.new_zeros(()), out=out)


def _with_memory(pieces: Sequence[Layer]) -> Iterator[tuple[Layer, Tensor]]:
    """Each with the same memory for its logits. The first is the largest."""
    x, weight, *_ = pieces[0]
    memory = x.new_empty(len(x), round_up(len(weight), PITCH))
    return ((piece, memory[: len(piece.x), : len(piece.weight)]) for piece in pieces)


def _add_product(sums: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """`sums` may be wider than the factors. Only cuBLAS takes that."""
    beta = 0 if is_first else 1
    if sums.dtype != a.dtype and sums.is_cuda:
        torch.addmm(sums, a, b, sums.dtype, beta=beta, out=sums)
    else:
        sums.addmm_(a.to(sums.dtype), b.to(sums.dtype), beta=beta)


def _group_statistics(layer: Layer) -> Tensor:
    if layer.backend == epilogue.KERNEL:
        return epilogue.FORWARD.call(layer.inputs, (*layer.options,), layer.backend)  # type: ignore[no-any-return]
    operator, rest = FORWARD["logit_statistics"], (layer.target, layer.class_weight)
    parts = [
        operator.call((block.logits(memory), *rest), (*block.options,), layer.backend)
        for block, memory in _with_memory([*map(layer.of_classes, layer.sizes.blocks())])
    ]
    return parts[0] if len(parts) == 1 else reference.merged(torch.stack(parts), layer.options)


def statistics(layer: Layer) -> Tensor:
    return torch.cat([_group_statistics(layer.of_rows(rows)) for rows in layer.sizes.groups()])


def _write_logits_gradient(layer: Layer, rows: Tensor, grad: Tensor, out: Tensor) -> None:
    options, backend = (*layer.options,), layer.backend
    if backend == epilogue.KERNEL:
        epilogue.BACKWARD_OUT.call((*layer.inputs, rows, grad, out), options, backend)
    else:
        saved = layer.logits(out), layer.target, layer.class_weight, rows, None
        BACKWARD_OUT["logit_statistics"].call((*saved, grad, None, None, out), options, backend)


def gradients(layer: Layer, rows: Tensor, grad: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    """Of x, the weight and the bias, from the statistics and their gradient. One that it does not
    `need` is empty."""
    x, weight, wide = layer.x, layer.weight, accumulator_dtype(layer.x)
    rows, grad, groups = rows.contiguous(), grad.contiguous(), layer.sizes.groups()
    dx = x.new_empty(x.shape if needs[0] else 0)
    dweight = x.new_empty(weight.shape if needs[1] else 0, dtype=wide if groups[1:] else x.dtype)
    dbias = x.new_zeros(len(weight) if needs[2] else 0, dtype=wide)

    def add(own: slice) -> None:
        group, sums = layer.of_rows(own), torch.empty_like(dx[own], dtype=wide)
        if layer.backend == epilogue.KERNEL:  # so that the blocks share any copy
            group = group._replace(x=epilogue.mappable(group.x))
        counted_x, blocks = group.counted_x() if needs[1] else x, group.sizes.blocks()
        each = _with_memory([*map(group.of_classes, blocks)])
        for classes, (block, dlogits) in zip(blocks, each, strict=True):
            _write_logits_gradient(block, rows[own], grad[own], dlogits)
            if needs[0]:
                _add_product(sums, dlogits, block.weight, classes.start == 0)
            if needs[1]:
                _add_product(dweight[classes], dlogits.T, counted_x, own.start == 0)
            if needs[2]:
                dbias[classes] += dlogits.sum(0, dtype=wide)
        dx[own] = sums

    for own in groups:
        add(own)
    return [dx, dweight.to(x.dtype), dbias.to(x.dtype)]


def loss_and_gradients(layer: Layer, needs: Sequence[bool]) -> list[Tensor]:
    """The sum or the mean, then its `gradients`."""
    x, weight, target, _, class_weight, options, backend = layer
    divisor = x.new_ones((), dtype=(wide := accumulator_dtype(x)))
    if options.reduction == "mean":
        divisor = reference.target_weights(target, class_weight, options, wide).sum()
    if backend == epilogue.KERNEL or (cut := layer.sizes.chunks(needs[1])) is None:
        whole = statistics(layer), target, class_weight, len(weight), options
        (losses,) = reference.row_results("cross_entropy", *whole)
        grad = reference.statistics_gradient("cross_entropy", *whole, [1 / divisor])
        return [losses.sum() / divisor, *gradients(layer, whole[0], grad, needs)]

    chunks, has_wide_sums = cut
    losses, dx = x.new_empty(len(x), dtype=wide), x.new_empty(x.shape)
    dweight = x.new_empty(weight.shape if needs[1] else 0, dtype=wide if has_wide_sums else x.dtype)
    dbias = x.new_zeros(len(weight) if needs[2] else 0, dtype=wide)
    # The targets' terms are the largest by far. 16-bit sums would round them again in each chunk,
    # so they are held back until the end. Rows without a target are spread over the classes.
    if holds_back := needs[1] and len(chunks) > 1 and dweight.itemsize == 2:
        has_target = reference.is_counted(target, options) & (target >= 0) & (target < len(weight))
        spread = torch.arange(len(x), device=x.device) % len(weight)
        classes, terms = torch.where(has_target, target, spread)[:, None], x.new_empty(len(x), 1)
    each = _with_memory([*map(layer.of_rows, chunks)])
    for rows, (chunk, logits) in zip(chunks, each, strict=True):
        tensors = chunk.logits(logits), chunk.target, class_weight, divisor, losses[rows], logits
        FUSED.call(tensors, (*options,), backend)
        if holds_back:
            torch.gather(logits, 1, classes[rows], out=terms[rows])
            logits.scatter_(1, classes[rows], 0)
        if needs[1]:  # `dx` is free until its own product
            _add_product(dweight, logits.T, chunk.counted_x(dx[rows]), rows.start == 0)
        if holds_back:
            logits.scatter_(1, classes[rows], terms[rows])
        if needs[0]:
            torch.mm(logits, weight, out=dx[rows])
        if needs[2]:
            dbias += logits.sum(0, dtype=wide)
    del logits, tensors, each
    if holds_back:
        scatter_add(dweight, classes[:, 0], terms[:, 0], x, backend)
    dx = dx if needs[0] else x.new_empty(0)
    return [losses.sum() / divisor, dx, dweight.to(x.dtype), dbias.to(x.dtype)]
