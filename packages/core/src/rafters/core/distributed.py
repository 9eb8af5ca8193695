"""Runs an operator on DTensors: each process computes its own shard.

PyTorch moves whatever data must move. That is none if the inputs are sharded along axes that the
operator can split, but for the halos of a grid, which the operator exchanges itself. Importing this
module takes a second, so it waits for the first DTensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from rafters.core.axes import Axes, Labels, Sharding, all_but

_Splits = Sequence[str | None]
"""For each axis of the mesh, the label along which it divides the work."""


def call_sharded(
    run: Callable[..., Any],
    fake: Callable[..., Any],
    names: Sequence[str],
    tensors: Sequence[Any],
    axes: Axes,
) -> Any:
    """`run` takes local tensors, and a `Sharding` for each split axis of `axes.grid`, by its index
    there. `fake` takes whole tensors. A plain tensor counts as replicated."""
    mesh = _common_mesh(names, tensors)
    present = {name: x for name, x in zip(names, tensors, strict=True) if x is not None}
    spread = {name: _on_mesh(x, mesh) for name, x in present.items()}
    labels, sizes = _unbroadcast(spread, dict(zip(names, axes.inputs, strict=True)))
    splits = _choose_splits(mesh, spread, labels, sizes, axes.grid)

    local = {}
    for name, x in spread.items():
        wanted = _placements(splits, labels[name], Replicate())
        if list(x.placements) != wanted:
            if name == "out":
                raise ValueError(
                    f"out has placements {x.placements}, and this call cannot be split so; "
                    f"give it {tuple(wanted)}"
                )
            x = x.redistribute(placements=wanted)
        local[name] = _to_local(x, _placements(splits, labels[name], Partial()))
    shardings = {}
    for axis, label in enumerate(splits):
        if label in axes.grid and mesh.size(axis) > 1:
            name = names[0]
            dim = labels[name].index(label)
            sharding = _sharding(name, spread[name], local[name], dim, axis)
            shardings[axes.grid.index(label)] = sharding
    results = run(tuple([local.get(name) for name in names]), shardings)

    if "out" in present:
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(present["out"])
        return None
    wholes = fake(*[None if x is None else _meta(x) for x in tensors])
    if isinstance(results, Tensor):
        return _joined(results, wholes, mesh, splits, axes.results[0], axes.grid)
    each = zip(results, wholes, axes.results, strict=True)
    return tuple([_joined(x, whole, mesh, splits, own, axes.grid) for x, whole, own in each])


def call_on_rows(module: torch.nn.Module, x: DTensor, width: int) -> Any:
    """A module that maps each row of `x` to one of this width, on each process's own rows.

    PyTorch's `Linear` flattens the leading axes, which fails if any but the first is sharded.
    """
    parameters = dict(module.named_parameters())

    def run(local: Sequence[Tensor], _: object) -> Any:
        own = dict(zip(parameters, local[1:], strict=True))
        return torch.func.functional_call(module, own, (local[0],))

    rows = all_but(x.ndim - 1, x.ndim)
    return call_sharded(
        run,
        lambda whole, *_: whole.new_empty((*whole.shape[:-1], width)),
        ["x", *[f"the parameter {name}" for name in parameters]],
        [x, *parameters.values()],
        Axes([rows, *[[None] * p.ndim for p in parameters.values()]], [rows]),
    )


def _sharding(name: str, whole: DTensor, local: Tensor, dim: int, axis: int) -> Sharding:
    """`DTensor.from_local` takes any shards, and does not record where they lie."""
    mesh, length, found = whole.device_mesh, whole.shape[dim], local.shape[dim]
    sharding = Sharding(length, mesh.size(axis), mesh.get_local_rank(axis), mesh.get_group(axis))
    start, stop = sharding.shard(sharding.rank)
    if found != stop - start:
        raise ValueError(
            f"{name} has {found} of {length} on axis {dim} in rank {sharding.rank}, where "
            f"torch.chunk would put {stop - start}. Shard it so, and if the shards are uneven, "
            "give DTensor.from_local the whole shape and stride"
        )
    return sharding


def _common_mesh(names: Sequence[str], tensors: Sequence[Any]) -> DeviceMesh:
    pairs = zip(names, tensors, strict=True)
    (first, mesh), *rest = [(name, x.device_mesh) for name, x in pairs if isinstance(x, DTensor)]
    for name, other in rest:
        if other != mesh:
            raise ValueError(f"{name} is on {other}; distribute it over {mesh}, with {first}")
    return mesh


def _on_mesh(x: Tensor, mesh: DeviceMesh) -> DTensor:
    if isinstance(x, DTensor):
        return x
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _to_local(x: DTensor, grad_placements: list[Placement]) -> Any:
    parts = x.device_mesh.size()
    if x.requires_grad and any(type(p) is Shard and x.shape[p.dim] % parts for p in x.placements):
        return _UnevenToLocal.apply(x, grad_placements)  # type: ignore[no-untyped-call]
    return x.to_local(grad_placements=grad_placements)


class _UnevenToLocal(torch.autograd.Function):
    """`to_local` gives its gradient the whole strides that even shards would have. Where those are
    wrong, autograd gathers the gradient to lay it out like its leaf."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, grad_placements: list[Placement]) -> Tensor:
        ctx.mesh, ctx.placements, ctx.shape = x.device_mesh, grad_placements, x.shape
        ctx.order = sorted(range(x.ndim), key=lambda axis: -x.stride()[axis])
        local = x.to_local()
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[DTensor, None]:
        axes = [*range(grad.ndim)]
        grad = grad.permute(ctx.order).contiguous().movedim(axes, ctx.order)
        stride = torch.empty_permuted(ctx.shape, ctx.order, device="meta").stride()
        whole = {"run_check": False, "shape": ctx.shape, "stride": stride}
        return DTensor.from_local(grad, ctx.mesh, ctx.placements, **whole), None


def _unbroadcast(
    tensors: dict[str, DTensor], labels: dict[str, Labels]
) -> tuple[dict[str, Labels], dict[str | None, list[int]]]:
    """The labels without those of axes that broadcast, and the other axes' sizes by label."""
    sizes: dict[str | None, list[int]] = {}
    for name, x in tensors.items():
        for label, size in zip(labels[name], x.shape, strict=True):
            if label is not None and size != 1:
                sizes.setdefault(label, []).append(size)
    kept: dict[str, Labels] = {
        name: [
            None if size == 1 and label in sizes else label
            for label, size in zip(labels[name], x.shape, strict=True)
        ]
        for name, x in tensors.items()
    }
    return kept, sizes


def _choose_splits(
    mesh: DeviceMesh,
    tensors: dict[str, DTensor],
    labels: dict[str, Labels],
    sizes: dict[str | None, list[int]],
    grid: Sequence[str],
) -> _Splits:
    """Each axis of the mesh follows the first tensor whose sharding can stay, or else `out`. Halos
    cross one process group, so an axis of the grid is split only once."""
    splits: list[str | None] = []
    parts: dict[str | None, int] = {}
    for axis in range(mesh.ndim):
        chosen = None
        for name in ["out"] if "out" in tensors else list(tensors):
            placement = tensors[name].placements[axis]
            label = labels[name][placement.dim] if type(placement) is Shard else None
            count = parts.get(label, 1) * mesh.size(axis)
            is_taken = label in grid and parts.get(label, 1) > 1
            if label is not None and not is_taken and _line_up(sizes.get(label, []), count):
                chosen, parts[label] = label, count
                break
        splits.append(chosen)
    return splits


def _line_up(sizes: Sequence[int], parts: int) -> bool:
    """Axes of different sizes, such as query heads and key heads, must divide evenly."""
    return all(size == sizes[0] for size in sizes) or all(size % parts == 0 for size in sizes)


def _placements(splits: _Splits, labels: Labels, if_lacking: Placement) -> list[Placement]:
    placements: list[Placement] = []
    for label in splits:
        if label is None:
            placements.append(Replicate())
        else:
            placements.append(Shard(labels.index(label)) if label in labels else if_lacking)
    return placements


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _joined(
    local: Tensor,
    whole: Tensor,
    mesh: DeviceMesh,
    splits: _Splits,
    labels: Labels,
    grid: Sequence[str],
) -> DTensor:
    splits = [None if x in grid and x not in labels else x for x in splits]
    placements = _placements(splits, labels, Partial())
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )
