"""The inputs, the check and each implementation's call for one top-k workload."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.bench.backward import BackwardJob
from rafters.bench.suites.topk import rivals
from rafters.bench.suites.topk.check import masked, right_rows
from rafters.bench.suites.topk.plain import PlainJob
from rafters.bench.suites.topk.scores import fill, slice_length
from rafters.bench.timer import Call, Inputs, Result
from rafters.bench.workload import backend_of, is_ours
from rafters.selection import ops, topk, topk_indices
from rafters.selection.compat import TopkSelectorOp


class Indexer:
    """The inputs are `[rows, width, groups]` scores, and the end of each row's window."""

    is_gradient = False

    def __init__(
        self,
        generator: torch.Generator,
        shape: Sequence[int],
        k: int,
        dtype: str,
        function: str,
        distribution: str,
        causal: bool,
    ) -> None:
        self._k, self._function, self._causal = k, function, causal
        self._sort = function == "sorted indices"
        rows, width, _ = shape
        scores = torch.empty(shape, dtype=getattr(torch, dtype), device=generator.device)
        ends = torch.full((rows,), width, dtype=torch.int32, device=generator.device)
        if causal:  # the last `rows` queries of a sequence
            ends -= torch.arange(rows - 1, -1, -1, dtype=torch.int32, device=generator.device)
        self.inputs: Inputs = (fill(scores, distribution, generator), ends)

    def _slices(self) -> Iterator[tuple[Tensor, Tensor]]:
        """`[rows, groups, width]` scores, and ends that broadcast to the rows."""
        scores, ends = self.inputs
        step = slice_length(scores)
        return zip(scores.movedim(1, -1).split(step), ends[:, None].split(step), strict=True)

    def oracle(self) -> Result:
        """The winning values, for each slice of rows."""
        return tuple(
            (masked(scores, ends) if self._causal else scores).topk(self._k).values
            for scores, ends in self._slices()
        )

    def fault(self, results: Inputs, oracle: Inputs, is_ours: bool) -> str | None:
        """A baseline may settle ties as it likes."""
        rows, _, groups = self.inputs[0].shape
        if self._function == "topk":
            if not torch.equal(results[0], torch.cat(oracle)[:, 0]):
                return "its values are not the sorted winners"
            results = results[1:]
        indices = torch.cat(results).view(rows, groups, self._k)
        if self._sort and not (indices.diff() > 0).all():
            return "its indices do not ascend"
        parts = indices.split(slice_length(self.inputs[0]))
        right = sum(
            int(right_rows(scores, ends, part, best, ties=is_ours).sum())
            for (scores, ends), part, best in zip(self._slices(), parts, oracle, strict=True)
        )
        wrong = rows * groups - right
        return f"{wrong:,} of {rows * groups:,} rows are wrong" if wrong else None

    def kernel(self, backend: str) -> str:
        scores, ends = self.inputs
        if self._function == "topk":
            return ops.TOPK.select((scores,), (self._k, 1, True, True), backend)[0].name
        tensors, options = (scores, None, ends[:, None], None), (self._k, 1, self._sort, 1, False)
        return ops.TOPK_INDICES.select(tensors, options, backend)[0].name

    def call(self, implementation: str) -> Call:
        k = self._k
        if is_ours(implementation):
            return self._ours(backend_of(implementation))
        if implementation != "torch":
            scores, ends = self.inputs
            return rivals.sglang_family(implementation, scores, ends, k, self._sort)
        if self._function == "topk":
            return lambda scores, _: tuple(scores[..., 0].topk(k))
        return rivals.torch_indices(k, self._causal, self._sort)

    def _ours(self, backend: str) -> Call:
        k, sort, (like, like_ends) = self._k, self._sort, self.inputs
        if self._function == "topk":
            return lambda scores, _: tuple(topk(scores[..., 0], k, backend=backend))
        if self._function == "selector":
            rows, width, groups = like.shape
            op = TopkSelectorOp(1, rows, width, groups, k, like.dtype, torch.int32, backend=backend)
            starts = torch.zeros_like(like_ends)[None]
            return lambda scores, ends: op(scores[None], starts, ends[None])
        return lambda scores, ends: topk_indices(
            scores[..., 0], k, ends=ends, sort_indices=sort, backend=backend
        )


def Job(
    generator: torch.Generator, function: str, backward: bool = False, **options: Any
) -> Indexer | PlainJob | BackwardJob:
    if function != "plain":
        return Indexer(generator, function=function, **options)
    job = PlainJob(generator, **options, distinct=backward)
    if backward:
        return BackwardJob(job, generator, (options["shape"][0], options["k"]), reference="torch")
    return job
