"""Attention on a grid that is sharded among processes.

Each process extends its shard to a slab that also holds the halo, runs the usual kernels on that as
if it were the grid, and keeps its own queries' results. Those queries' windows lie inside the slab,
so its borders shift only those that the grid's borders shift too.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from rafters.attention.halo_exchange import Interval, Slab, exchanged, padded
from rafters.attention.window import Window
from rafters.core.axes import Sharding
from rafters.core.integers import round_up
from rafters.core.plan_cache import Options, Tensors


def call_with_halos(
    run: Callable[[Tensors, Options], Any],
    tensors: Tensors,
    options: Options,
    shardings: Mapping[int, Sharding],
) -> tuple[Tensor, Tensor]:
    """Takes the forward's local tensors, and the sharded axes of the grid. A second axis's halo
    comes from slabs that have the first one's, which fills the corners."""
    q, k, v, rpb, mask, *extra = tensors
    *window, _, heads_first = options[:6]
    wrap, own = [*options[6]] if options[6:] else [False] * (q.ndim - 3), []
    for axis, sharding in shardings.items():
        whole = Window(sharding.length, *[option[axis] for option in (*window, wrap)])
        slabs = [slab_of(whole, sharding.shard(rank)) for rank in range(sharding.processes)]
        slab, dim = slabs[sharding.rank], 1 + axis
        k, v, mask = (x if x is None else exchanged(x, dim, slabs, sharding) for x in (k, v, mask))
        q = padded(q, dim, slab)
        wrap[axis] = whole.wrap and slab.keys.size == whole.length
        own.append((dim, slab.own.start - slab.extent.start, slab.own.size))

    out, lse = run((q, k, v, rpb, mask, *extra), (*options[:6], tuple(wrap))[: len(options)])
    for part in own:
        out, lse = out.narrow(*part), lse.narrow(*part)
    out = out.movedim(-2, 1).contiguous().movedim(1, -2) if heads_first else out.contiguous()
    return out, lse.contiguous()


def slab_of(window: Window, shard: tuple[int, int]) -> Slab:
    own = Interval(*shard)
    if not own.size:
        return Slab(own, own, own)
    keys = _keys_of(window, own)
    if window.wrap and keys.size >= window.length:  # the slab is the ring itself
        return Slab(own, Interval(0, window.length), Interval(0, window.length))
    if window.stride == 1:
        return Slab(own, keys, keys)
    # Queries must share windows as they do on the grid. A causal window also depends on where the
    # last query that shares it lies.
    period = window.stride * window.dilation
    stop = min(round_up(own.stop, period), window.length) if window.causal else keys.stop
    return Slab(own, keys, Interval(keys.start // period * period, stop))


def _keys_of(window: Window, queries: Interval) -> Interval:
    """From the first token that they see to the last.

    Both ends of a window rise from one token to the next, except at dilation group 0, and at the
    first of the shorter groups. So the extremes lie beside the nearest such tokens.
    """
    dilation, first, last = window.dilation, queries.start, queries.stop - 1
    candidates = [first, last]
    for group in (0, window.length % dilation):
        candidates += [first + (group - first) % dilation, last - (last + 1 - group) % dilation]
    tokens = []
    for query in candidates:
        if first <= query <= last:
            lo, hi = window.bounds(query // dilation, query % dilation)
            tokens += [query % dilation + dilation * position for position in (lo, hi - 1)]
    return Interval(min(tokens), max(tokens) + 1)
