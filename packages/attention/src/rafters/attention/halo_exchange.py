"""The halo exchange along one sharded axis: one all-to-all, in which only neighbours send data.

Its gradient sends each halo's gradient back, where it is added in the order of the ranks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rafters.core.axes import Sharding


class Interval(NamedTuple):
    """Of tokens. On a wrapped axis it may run on past the ends."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Slab(NamedTuple):
    """What one process holds of the axis. Each interval contains the one before."""

    own: Interval
    keys: Interval  # no longer than the axis
    extent: Interval  # zeros fill what lies outside `keys`


class _Transfer(NamedTuple):
    """Tokens of another process, as this one's shard or slab counts them."""

    rank: int
    start: int
    size: int


def padded(x: Tensor, dim: int, slab: Slab) -> Tensor:
    """A shard as a slab, with zeros for the rest."""
    margins = slab.own.start - slab.extent.start, slab.extent.stop - slab.own.stop
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + margins) if any(margins) else x


def exchanged(x: Tensor, dim: int, slabs: Sequence[Slab], sharding: Sharding) -> Tensor:
    """A shard as a slab, with its halo. Every process of the group must call this."""
    slab, sent, received = slabs[sharding.rank], [], []
    if all(other.keys.size == other.own.size for other in slabs):
        return padded(x, dim, slab)
    for rank, other in enumerate(slabs):
        if rank != sharding.rank:
            for part, shift in _parts(other.keys, slab.own, sharding.length):
                sent.append(_Transfer(rank, part.start - shift - slab.own.start, part.size))
            for part, _ in _parts(slab.keys, other.own, sharding.length):
                received.append(_Transfer(rank, part.start - slab.extent.start, part.size))
    plan = (dim, slab, sent, received, sharding)
    result: Tensor = _Exchange.apply(x, plan, False)  # type: ignore[no-untyped-call]
    return result


def _parts(keys: Interval, shard: Interval, length: int) -> list[tuple[Interval, int]]:
    """Those keys that lie in the shard, each part with its distance from the true tokens."""
    parts = [
        (Interval(max(keys.start, shard.start + shift), min(keys.stop, shard.stop + shift)), shift)
        for shift in (-length, 0, length)
    ]
    return [(part, shift) for part, shift in parts if part.size > 0]


class _Exchange(torch.autograd.Function):
    """It is linear, so its gradient is its transpose, and that one's is itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Any, is_transposed: bool) -> Tensor:
        ctx.plan, ctx.is_transposed = plan, is_transposed
        dim, slab, sent, received, sharding = plan
        if is_transposed:
            result = x.narrow_copy(dim, slab.own.start - slab.extent.start, slab.own.size)
            sent, received = received, sent
        else:
            result = padded(x, dim, slab) if slab.extent.size > slab.own.size else x.clone()
        for transfer, tokens in zip(
            received, _all_to_all(x, dim, sent, received, sharding), strict=True
        ):
            target = result.narrow(dim, transfer.start, transfer.size)
            (target.add_ if is_transposed else target.copy_)(tokens)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        transpose = (ctx.plan, not ctx.is_transposed)
        return _Exchange.apply(grad, *transpose), None, None  # type: ignore[no-untyped-call]


def _all_to_all(
    x: Tensor, dim: int, sent: list[_Transfer], received: list[_Transfer], sharding: Sharding
) -> list[Tensor]:
    """Sends parts of `x`, and returns the parts that arrive. Both lists go by rank."""
    tokens = x.movedim(dim, 0)
    outgoing = torch.cat([tokens[:0], *[tokens.narrow(0, start, size) for _, start, size in sent]])
    sizes_in, sizes_out = (
        [
            sum([size for other, _, size in transfers if other == rank])
            for rank in range(sharding.processes)
        ]
        for transfers in (received, sent)
    )
    incoming = tokens.new_empty((sum(sizes_in), *tokens.shape[1:]))
    torch.distributed.all_to_all_single(
        incoming, outgoing.contiguous(), sizes_in, sizes_out, sharding.group
    )
    return [*incoming.movedim(0, dim).split([size for _, _, size in received], dim)]
