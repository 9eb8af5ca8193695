"""Which Triton kernels a call runs, with their grids, arguments and scratch memory."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from rafters.attention.problem import Problem, dense
from rafters.attention.triton import arguments, tiling
from rafters.attention.triton.arguments import Heads, divisor, option_divisor
from rafters.attention.triton.backward import attention_dkdv, attention_dq
from rafters.attention.triton.forward import attention_forward
from rafters.attention.triton.shared_gradients import add_parts, attention_dextra, attention_drpb
from rafters.attention.triton.tiling import Tiling
from rafters.attention.window import Window
from rafters.core.integers import ceil_div, clamp
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import Integer, TritonLaunch
from rafters.core.tuning import tuning

_SCRATCH_RATIO = 64  # of the gradients' size to that of each kind of partial sum
_SUM_TILE = {"ROWS": 32, "COLUMNS": 32}

# The key of a kernel in Triton's disk cache depends on which of its helpers were hashed before it.
for _kernel in (attention_forward, attention_dq, attention_dkdv, attention_drpb, attention_dextra):
    hash(_kernel)


def forward(problem: Problem) -> list[TritonLaunch]:
    return [per_tile(problem, attention_forward, tiling.choose(problem, "forward"), problem.heads)]


def backward(problem: Problem) -> list[TritonLaunch]:
    pieces = ceil_div(problem.value_dim, tiling.piece_of(problem))
    delta = dense("delta", torch.float32, (*problem["q"].shape[:-1], pieces), heads_first=True)
    problem = problem.with_scratch(delta)
    launches = [
        per_tile(problem, attention_dq, tiling.choose(problem, "dq"), problem.heads),
        per_tile(problem, attention_dkdv, tiling.choose(problem, "dkdv"), problem.key_heads),
    ]
    if "drpb" in problem.outputs:
        launches += bias_gradient(problem, attention_drpb, tiling.choose(problem, "drpb"))
    tiles, results = tiling.choose(problem, "dextra"), {"dk": "dextra_k", "dv": "dextra_v"}
    return launches + extra_gradients(problem, attention_dextra, tiles, **results)


def _launch(
    problem: Problem, kernel: Any, tiles: Tiling, programs: int, **named: Any
) -> TritonLaunch:
    """A kernel's parameter NAME_ptr gets the tensor NAME, from `named` or else from the problem.
    The tensors' layouts follow, and then scalars, which it also takes by name."""
    named = {
        **problem.tensors,
        "scale": problem.scale,
        "extra": Integer(problem.extra_keys),
    } | named
    names = [name.removesuffix("_ptr") for name in kernel.arg_names if name.endswith("_ptr")]
    tensors = [x and _as_tokens(x) for x in map(named.get, names)]
    scalars = [*map(arguments.layout, tensors), *(named[x] for x in kernel.arg_names if x in named)]
    constants: dict[str, Any] = {"OWN": tiles.own, "OTHER": tiles.other}
    constants |= {"D": problem.dim, "DV": problem.value_dim, "PIECE": tiles.piece}
    return TritonLaunch(problem.gpu, kernel, tensors, scalars, constants, programs, *tiles[3:])


def per_tile(
    problem: Problem, kernel: Any, tiles: Tiling, heads: int, **named: Any
) -> TritonLaunch:
    """A program for each own tile of each head."""
    # Heads that share cache lines run together, unless their halos would thrash the cache.
    keys = problem["k"].steps
    inner = heads if keys[-2] < max(keys[1:-2]) and tiling.has_small_window(problem) else 1
    axes, count = _axes(problem.windows, tiles.own)
    named |= {"axes": axes, "heads": _heads(problem, heads // inner, inner)}
    return _launch(problem, kernel, tiles, problem.batches * heads * count, **named)


def bias_gradient(
    problem: Problem, kernel: Any, tiles: Tiling, slices: int = 1
) -> list[TritonLaunch]:
    """`slices` programs share each head's table."""
    table, (axes, count) = problem["rpb"], _axes(problem.windows, tiles.own)
    most = _affordable_parts(problem, prod(table.shape), problem.heads * slices)
    tile_parts = min(count, most)
    batch_parts = min(problem.batches, most // tile_parts)
    shape = (tile_parts * batch_parts, *table.shape[1:], problem.heads, 1)
    parts = dense("parts", torch.float32, shape, heads_first=True)
    launch = _launch(
        problem,
        kernel,
        tiles,
        shape[0] * problem.heads * slices,
        parts=parts,
        axes=axes,
        heads=_heads(problem, 1, problem.heads),
        batches=Integer(problem.batches),
        batch_parts=divisor(batch_parts),
        tiles_per_head=Integer(count),
        tile_parts=Integer(tile_parts),
        entries=Integer(prod(table.shape[1:])),
        slices=divisor(slices),
    )
    return [launch, _add_parts(problem, parts, problem.outputs["drpb"])]


def extra_gradients(
    problem: Problem, kernel: Any, tiles: Tiling, **results: str
) -> list[TritonLaunch]:
    """Of the extra keys, if any. `results` names the output for each parameter of the kernel."""
    if not problem.extra_keys:
        return []
    whole_axes = [Window(w.length, w.size, 1, 1, False) for w in problem.windows]
    axes, count = _axes(whole_axes, tiles.other)
    key_tiles = ceil_div(problem.extra_keys, tiles.own[0])
    programs = problem.batches * problem.key_heads * key_tiles
    targets = sums = {parameter: problem.outputs[name] for parameter, name in results.items()}
    floats = sum(prod(x.shape) for x in sums.values())
    parts = min(_affordable_parts(problem, floats, programs), count)
    if parts > 1:
        targets = {parameter: _stacked(x, parts) for parameter, x in sums.items()}
    named: dict[str, Any] = {"axes": axes, "heads": _heads(problem, 1, problem.key_heads)} | targets
    named |= {"key_tiles": divisor(key_tiles), "batches": divisor(problem.batches)}
    named |= {"tiles_per_head": Integer(count), "part_count": Integer(parts)}
    launch = _launch(problem, kernel, tiles, parts * programs, **named)
    return [launch, *(_add_parts(problem, targets[p], x) for p, x in sums.items() if parts > 1)]


def _stacked(x: TensorSpec, parts: int) -> TensorSpec:
    """float32 copies, one after another."""
    shape = (parts * x.shape[0], *x.shape[1:])
    return TensorSpec(f"{x.name}_parts", torch.float32, shape, x.strides)


def _add_parts(problem: Problem, parts: TensorSpec, result: TensorSpec) -> TritonLaunch:
    size = prod(result.shape)
    scalars, programs = [prod(parts.shape) // size, size], ceil_div(size, _SUM_TILE["COLUMNS"])
    return TritonLaunch(problem.gpu, add_parts, [parts, result], scalars, _SUM_TILE, programs, 4)


def _affordable_parts(problem: Problem, floats: int, programs: int) -> int:
    """How many partial sums to keep, if each has this size and takes this many programs."""
    trained = filter(None, map(problem.operands.get, ("q", "k", "v", "attn")))
    gradients = sum(prod(x.shape) * x.dtype.itemsize for x in trained)
    per_sm = tuning(problem.gpu, "triton_attention").programs_per_sm
    wanted = ceil_div(per_sm * (problem.gpu.sm_count if problem.gpu else 1), programs)
    return clamp(gradients // (_SCRATCH_RATIO * 4 * floats), 1, wanted)


def _heads(problem: Problem, outer: int, inner: int) -> Heads:
    return Heads(divisor(outer), divisor(inner), option_divisor(problem.gqa_group))


def _axes(windows: Sequence[Window], tile: Sequence[int]) -> tuple[tuple[Any, ...], int]:
    """The kernel's `axes`, and how many tiles cover one head of one image."""
    return tuple(map(arguments.axis, windows, tile)), prod(map(arguments.tile_count, windows, tile))


def _as_tokens(x: TensorSpec) -> TensorSpec:
    """Gives a tensor the axes of `[B, *grid, H, D]` that it lacks."""
    if x.name == "rpb":
        shape, strides = ((1, *sizes[1:], sizes[0], 1) for sizes in (x.shape, x.strides))
    else:
        missing = (1,) * {"lse": 1, "grad_lse": 1, "mask": 2}.get(x.name, 0)
        shape, strides = (*x.shape, *missing), (*x.strides, *missing)
    return replace(x, shape=shape, strides=strides)
