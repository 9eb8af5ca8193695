"""The launchers of the strip kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import frexp, prod
from pathlib import Path
from typing import Any

import torch

from rafters.attention.builder import Builder
from rafters.attention.cuda import arguments, cost, variants
from rafters.attention.cuda.layout import layout_of
from rafters.attention.cuda.splits import Split
from rafters.attention.cuda.variants import Kernel, Variant, axes_of
from rafters.attention.problem import BACKWARD_INPUTS, FORWARD_INPUTS, Operand, Problem
from rafters.core.backend import gpu
from rafters.core.compiler import Program, Setting
from rafters.core.device import WARP
from rafters.core.launch import CudaLaunch
from rafters.core.layout import contiguous_strides
from rafters.core.plan import ChainPlan, Plan, Step

_FORWARD_TENSORS = ("q", "k", "v", "rpb", "out", "lse")
_TENSORS = (
    *_FORWARD_TENSORS,
    *("grad", "grad_lse", "statistics", "dq", "dk", "dv", "drpb", "drpb_parts"),
)


class _Builder(Builder):
    def choose(self, kernel: Kernel) -> tuple[Variant, Split]:
        variant = variants.variant_of(self.problem, kernel)
        return variant, cost.best_split(self.problem, variant)

    def launch(self, variant: Variant, split: Split, names: Sequence[str], overlap: bool) -> None:
        problem, parts = self.problem, self.tensors.get("drpb_parts")
        launch = CudaLaunch(
            gpu(problem),
            _program(problem, variant),
            blocks=split.strips * split.parts,
            threads=prod(split.tiles) * variant.slices * WARP,
            arguments=arguments.pack(
                problem, self.tensors, variant, split, parts.shape[0] if parts else 0
            ),
            shared_bytes=layout_of(problem, variant, split.tiles, split.staged).end,
            overlap=overlap,
        )
        self.steps.append(Step(launch, [name if name in self.tensors else None for name in names]))


def forward(problem: Problem) -> ChainPlan:
    builder = _Builder(problem)
    results = builder.allocate_outputs()
    builder.launch(*builder.choose("forward"), _FORWARD_TENSORS, overlap=True)
    return builder.plan(FORWARD_INPUTS, results)


@dataclass(frozen=True)
class _CopyingGrad:
    """Reading a gradient element by element takes much longer than copying it."""

    plan: ChainPlan
    distinct: tuple[slice, ...]

    def bind(self) -> Callable[..., Any]:
        run = self.plan.bind()

        def copy_and_run(*tensors: Any) -> Any:
            *others, grad, grad_lse = tensors
            copy = grad.detach()[self.distinct].clone(memory_format=torch.contiguous_format)
            return run(*others, copy, grad_lse)

        return copy_and_run


def backward(problem: Problem) -> Plan:
    """A gradient whose rows are not packed is copied, but stays broadcast over tokens."""
    if (grad := problem["grad"]).is_packed:
        return _backward(problem)
    *outer, _ = (size if step else 1 for size, step in zip(grad.shape, grad.steps, strict=True))
    shape = (*outer, problem.dim)
    steps = Operand(shape, contiguous_strides(shape), grad.dtype).steps
    copy = Operand(grad.shape, steps, grad.dtype)
    plan = _backward(replace(problem, operands={**problem.operands, "grad": copy}))
    return _CopyingGrad(plan, tuple(map(slice, shape)))


def _backward(problem: Problem) -> ChainPlan:
    builder = _Builder(problem)
    results = builder.allocate_gradients()
    builder.allocate("statistics", arguments.statistics_shape(problem), torch.float32)
    variant, split = builder.choose("query_gradient")
    if problem.needs_drpb:
        table = problem["rpb"]
        parts = split.strips * split.parts // problem.heads
        builder.allocate("drpb", table.shape, table.dtype)
        builder.allocate("drpb_parts", (parts, *table.shape), torch.float32)
        results.append("drpb")
    key_variant, key_split = builder.choose("key_gradient")
    # Blocks that start among many others, or among others of another size, leave gaps in the SMs.
    overlap = {cost.blocks_at_once(problem, x) for x in (split, key_split)} in ({1}, {2})
    builder.launch(variant, split, _TENSORS, overlap)
    builder.launch(key_variant, key_split, _TENSORS, overlap)
    return builder.plan(BACKWARD_INPUTS, results)


def _may_scale_late(scale: float, kernel: Kernel) -> bool:
    is_power_of_two = frexp(scale)[0] == 0.5
    return 1e-20 < scale <= 1 and (kernel == "forward" or is_power_of_two)


def _program(problem: Problem, variant: Variant) -> Program:
    operands, axes, rpb = problem.operands, axes_of(problem), problem.operands["rpb"]
    packed = {
        f"{name.upper()}_PACKED": not (x := operands.get(name)) or x.is_packed
        for name in ("q", "k", "v", "out")
    }
    settings: dict[str, Setting] = {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "RANK": len(problem.windows),
        "SIZE": tuple(window.size for window in axes),
        "STRIDE": tuple(window.stride for window in axes),
        "CAUSAL": tuple(int(window.causal) for window in axes),
        "GROUPED": problem.heads != problem.key_heads,
        "BIASED": rpb is not None,
        "BiasType": rpb.dtype if rpb else torch.float32,
        "BIAS_RUN": variant.bias_run,
        "BIAS_GRADIENT": variant.sums_bias_gradient,
        "LSE_GRADIENT": variant.kernel == "query_gradient" and operands["grad_lse"] is not None,
        "OWNS_KEYS": variant.owns_keys,
        "TILE": variant.tile,
        "BOX": variant.box,
        "BATCH": variant.batch,
        "REGISTERS": variant.registers,
        "SLICES": variant.slices,
        "SHARED_OCTETS": variant.shared_octets,
        "OWN_SLOTS": variant.own_slots,
        "SCALES_LATE": rpb is None and _may_scale_late(problem.scale, variant.kernel),
        **packed,
    }
    source = Path(__file__).with_name(f"{variant.kernel}.cu")
    return Program(source, f"attention_{variant.kernel}", gpu(problem).arch, (*settings.items(),))
