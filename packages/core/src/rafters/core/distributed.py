"""Runs an operator on DTensors: each process computes its own shard.

PyTorch moves whatever data must move. That is none if the inputs are sharded along axes that the
operator can split. Importing this module takes a second, so it waits for the first DTensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from rafters.core.axes import Axes, Labels

_Splits = Sequence[str | None]
"""For each axis of the mesh, the label along which it divides the work."""


def call_sharded(
    run: Callable[..., Any],
    fake: Callable[..., Any],
    names: Sequence[str],
    tensors: Sequence[Any],
    axes: Axes,
) -> Any:
    """`run` takes local tensors, and `fake` whole ones. A plain tensor counts as replicated."""
    mesh = _common_mesh(names, tensors)
    present = {name: x for name, x in zip(names, tensors, strict=True) if x is not None}
    spread = {name: _on_mesh(x, mesh) for name, x in present.items()}
    labels, sizes = _unbroadcast(spread, dict(zip(names, axes.inputs, strict=True)))
    splits = _choose_splits(mesh, spread, labels, sizes)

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
        local[name] = x.to_local(grad_placements=_placements(splits, labels[name], Partial()))
    results = run(*[local.get(name) for name in names])

    if "out" in present:
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(present["out"])
        return None
    wholes = fake(*[None if x is None else _meta(x) for x in tensors])
    if isinstance(results, Tensor):
        return _joined(results, wholes, mesh, splits, axes.results[0])
    each = zip(results, wholes, axes.results, strict=True)
    return tuple([_joined(x, whole, mesh, splits, own) for x, whole, own in each])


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
) -> _Splits:
    """Each axis of the mesh follows the first tensor whose sharding can stay, or else `out`."""
    splits: list[str | None] = []
    parts: dict[str | None, int] = {}
    for axis in range(mesh.ndim):
        chosen = None
        for name in ["out"] if "out" in tensors else list(tensors):
            placement = tensors[name].placements[axis]
            label = labels[name][placement.dim] if type(placement) is Shard else None
            count = parts.get(label, 1) * mesh.size(axis)
            if label is not None and _line_up(sizes.get(label, []), count):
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
    local: Tensor, whole: Tensor, mesh: DeviceMesh, splits: _Splits, labels: Labels
) -> DTensor:
    placements = _placements(splits, labels, Partial())
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )
