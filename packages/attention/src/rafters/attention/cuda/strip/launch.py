"""The launchers of the strip kernels."""

from dataclasses import replace
from math import frexp, prod
from pathlib import Path

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip import arguments, cost
from rafters.attention.cuda.strip.layout import layout_of
from rafters.attention.cuda.strip.splits import Split
from rafters.attention.cuda.strip.variants import Kernel, Variant, axes_of, variant_of
from rafters.attention.problem import Problem
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.launch import CudaLaunch, Launch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift

_POINTERS = (
    *("q", "k", "v", "rpb", "out", "lse"),
    *("grad", "grad_lse", "statistics", "dq", "dk", "dv", "drpb", "drpb_parts"),
)


def forward(problem: Problem) -> list[CudaLaunch]:
    return [_launch(problem, *_choose(problem, "forward"), pdl=True)]


def backward(problem: Problem) -> list[Launch]:
    passes = [_choose(problem, "query_gradient"), _choose(problem, "key_gradient")]
    # Copying is much faster than reading element by element.
    problem, copies = packing.packed(problem, [] if problem["grad"].is_packed else ["grad"])
    scratch = {"statistics": arguments.statistics_shape(problem)}
    if "drpb" in problem.outputs:
        split = passes[0][1]
        scratch["drpb_parts"] = (split.strips * split.parts // problem.heads, *problem["rpb"].shape)
    operands = dict(problem.operands) | {
        name: TensorSpec.contiguous(name, torch.float32, shape) for name, shape in scratch.items()
    }
    # Blocks that start among many others, or among others of another size, leave gaps in the SMs.
    pdl = [cost.blocks_at_once(problem, split) for _, split in passes] in ([1, 1], [2, 2])
    return [*copies, *(_launch(replace(problem, operands=operands), *x, pdl) for x in passes)]


def _choose(problem: Problem, kernel: Kernel) -> tuple[Variant, Split]:
    variant = variant_of(problem, kernel)
    return variant, cost.best_split(problem, variant)


def _launch(problem: Problem, variant: Variant, split: Split, pdl: bool) -> CudaLaunch:
    return CudaLaunch(
        gpu(problem),
        Path(__file__).with_name(f"{variant.kernel}.cu"),
        f"attention_{variant.kernel}",
        _settings(problem, variant),
        dict.fromkeys(_POINTERS) | {k: x for k, x in problem.tensors.items() if k in _POINTERS},
        arguments.fields(problem, variant, split),
        blocks=split.strips * split.parts,
        threads=prod(split.tiles) * variant.d_splits * WARP,
        shared_bytes=layout_of(problem, variant, split.tiles, split.staged).end,
        pdl=pdl,
    )


def _may_fold_scale(scale: float, kernel: Kernel) -> bool:
    return 1e-20 < scale <= 1 and (kernel == "forward" or bool(lift(_is_power_of_two, scale)))


def _is_power_of_two(scale: float) -> bool:
    return frexp(scale)[0] == 0.5


def _settings(problem: Problem, variant: Variant) -> dict[str, Setting]:
    """The window along three axes, and the fields of `Variant`."""
    operands, axes, rpb = problem.operands, axes_of(problem), problem.operands["rpb"]
    packed = {
        f"{name.upper()}_PACKED": not (x := operands.get(name)) or x.is_packed
        for name in ("q", "k", "v", "out")
    }
    return {
        "T": problem["q"].dtype,
        "D": problem.dim,
        "RANK": len(problem.windows),
        "SIZE": tuple(window.size for window in axes),
        "STRIDE": tuple(window.stride for window in axes),
        "CAUSAL": tuple(int(window.causal) for window in axes),
        "GQA": problem.heads != problem.key_heads,
        "BIASED": rpb is not None,
        "BiasType": rpb.dtype if rpb else torch.float32,
        "BIAS_RUN": variant.bias_run,
        "BIAS_GRADIENT": variant.sums_bias_gradient,
        "LSE_GRADIENT": variant.kernel == "query_gradient" and operands["grad_lse"] is not None,
        "OWNS_KEYS": variant.owns_keys,
        "TILE": variant.tile,
        "BOX": variant.box,
        "STEP_TILES": variant.step_tiles,
        "REGISTERS": variant.registers,
        "D_SPLITS": variant.d_splits,
        "EXCHANGED_TILES": variant.exchanged_tiles,
        "OWN_SLOTS": variant.own_slots,
        "FOLD_SCALE": rpb is None and _may_fold_scale(problem.scale, variant.kernel),
        **packed,
    }
