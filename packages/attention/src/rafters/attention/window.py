"""The window along one axis. A query sees the product of its axes' windows.

Dilation d splits an axis into d groups that never meet: token i is at position i // d of group
i % d. Everything here counts positions within a group. On a wrapped axis they run on past both
ends, and position t stands for t mod n.
"""

from typing import Any, NamedTuple

from torch import Tensor, sym_min

from rafters.core.integers import bucket, ceil_div, clamp


class Window(NamedTuple):
    length: int
    size: int
    stride: int
    dilation: int
    causal: bool
    wrap: bool = False

    @property
    def is_short(self) -> bool:
        """Whether a group has fewer positions than the window, and so is seen whole."""
        return self.length < self.size * self.dilation

    @property
    def is_clipped(self) -> bool:
        """Whether a window can end at a short group's end. A causal one ends at its query."""
        return self.is_short and not self.causal

    def group_length(self, group: Any = 0) -> int:
        """Group 0 is the longest."""
        return ceil_div(self.length - group, self.dilation)

    def bucketed(self, bits: int) -> "Window":
        """On a slightly longer axis, which stands for many in a search for tiles."""
        return self._replace(length=self.dilation * bucket(self.group_length(), bits))

    def tiles(self, side: int) -> int:
        """How many tiles of this side cover the longest group."""
        return ceil_div(self.group_length(), side)

    def bounds(self, query: Any, group: Any = 0) -> tuple[Any, Any]:
        """The half-open interval of keys that a query sees. Neither end falls as `query` grows.

        `query` is an int or a tensor of them, and with a tensor `group` may be one too.
        """
        clip: Any = clamp if isinstance(query, int) else _clamp_tensor
        first_query, length = query - query % self.stride, self.group_length(group)
        if self.causal:
            return clip(first_query + self.stride - self.size, 0, length - self.size), query + 1
        first = first_query + self.stride // 2 - self.size // 2
        if self.wrap:
            return first, first + self.size
        first = clip(first, 0, length - self.size)
        return first, clip(first + self.size, 0, length)

    def halo(self, queries: range, group: int = 0) -> range:
        """All keys that these queries see."""
        return range(self.bounds(queries[0], group)[0], self.bounds(queries[-1], group)[1])

    def queries_of(self, keys: range, group: int = 0) -> range:
        """All queries that see any of these keys."""
        length, first, last = self.group_length(group), keys[0], keys[-1]
        reach = self.size if self.causal else self.size // 2 - self.stride // 2 + self.stride
        start, stop = (x - x % self.stride for x in (first - self.size + reach, last + reach))
        if self.wrap:
            return range(start, stop)
        return range(
            first if self.causal else start * (first >= self.size),
            length if last >= length - self.size else min(stop, length),
        )


def count_pairs(length: int, size: int, dilation: int) -> int:
    """Of a query and a key of its window, causal or not."""
    shorter, longer_groups = length // dilation, length % dilation
    groups = (shorter, dilation - longer_groups), (shorter + 1, longer_groups)
    return sum(count * n * sym_min(size, n) for n, count in groups)


def _clamp_tensor(x: Tensor, low: int, high: Any) -> Tensor:
    """One call of `clamp` takes numbers or tensors for its bounds, but not one of each."""
    return x.clamp(max=high).clamp(min=low)
