"""What the CUDA and the Triton launchers share: a call's results, scratch memory and launches."""

from collections.abc import Sequence

import torch

from rafters.attention.problem import Operand, Problem, dense_strides
from rafters.core.plan import Buffer, ChainPlan, Step


class Builder:
    """Collects a call's buffers and launches."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tensors = dict(problem.operands)
        """The inputs and the buffers."""
        self.buffers: dict[str, Buffer] = {}
        self.steps: list[Step] = []

    def allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, heads_first: bool = False
    ) -> None:
        strides = dense_strides(shape, heads_first)
        self.buffers[name] = Buffer(tuple(shape), dtype, self.problem.device, strides)
        self.tensors[name] = Operand(tuple(shape), strides, dtype)

    def allocate_outputs(self) -> list[str]:
        """Returns their names."""
        problem, q = self.problem, self.problem["q"]
        self.allocate("out", (*q.shape[:-1], problem.value_dim), q.dtype, problem.heads_first)
        self.allocate("lse", q.shape[:-1], torch.float32)
        return ["out", "lse"]

    def allocate_gradients(self) -> list[str]:
        """Those of q, k and v. Returns their names."""
        for name, heads_first in zip("qkv", self.problem.heads_first, strict=True):
            x = self.problem[name]
            self.allocate(f"d{name}", x.shape, x.dtype, heads_first)
        return ["dq", "dk", "dv"]

    def plan(self, inputs: Sequence[str], results: Sequence[str]) -> ChainPlan:
        return ChainPlan(self.problem.device, inputs, self.buffers, self.steps, results)
