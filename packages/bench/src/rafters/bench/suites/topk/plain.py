"""The job of `topk` on a matrix, with any of its options."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rafters.bench.suites.topk.check import right_rows
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import backend_of, is_ours
from rafters.selection import ops, topk


class PlainJob:
    is_gradient = False

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        k: int,
        dtype: str,
        sort: bool,
        largest: bool,
        distinct: bool,
    ) -> None:
        """With `distinct` scores, all implementations choose the same columns."""
        self._k, self._sort, self._largest = k, sort, largest
        x = torch.randn(shape, generator=generator, device=generator.device)
        self.inputs: Inputs = ((x.argsort() if distinct else x).to(getattr(torch, dtype)),)

    def _ranked(self, x: Tensor) -> Tensor:
        """So that the largest win."""
        return x if self._largest else -x

    def oracle(self) -> Result:
        return self._ranked(self.inputs[0]).topk(self._k).values

    def fault(self, results: Inputs, oracle: Inputs, is_ours: bool) -> str | None:
        (x,), (values, indices), (best,) = self.inputs, results, oracle
        ends = torch.full(x.shape[:1], x.shape[1], device=x.device)
        if wrong := int((~right_rows(self._ranked(x), ends, indices, best, ties=is_ours)).sum()):
            return f"{wrong:,} of {len(x):,} rows are wrong"
        if not torch.equal(values, x.gather(1, indices)):
            return "its values are not those at its indices"
        if self._sort and not torch.equal(self._ranked(values), best):
            return "its values are not sorted"
        return None

    def kernel(self, backend: str) -> str:
        options = (self._k, 1, self._largest, self._sort)
        return ops.TOPK.select(self.inputs, options, backend)[0].name

    def call(self, implementation: str) -> Call:
        options, backend = (self._k, 1, self._largest, self._sort), backend_of(implementation)
        if is_ours(implementation):
            return lambda x: tuple(topk(x, *options, backend=backend))
        return lambda x: tuple(torch.topk(x, *options))
