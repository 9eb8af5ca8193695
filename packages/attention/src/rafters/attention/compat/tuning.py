"""NATTEN's arguments that choose a kernel or its tiles. They are accepted, and have no effect."""

import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from rafters.attention.compat.naming import published
from rafters.core.backend import AUTO

OF_DENSE = (
    "backend",
    *(f"{tile}_tile_size" for tile in ("q", "kv", "backward_q", "backward_kv")),
    "backward_kv_splits",
    "backward_use_pt_reduction",
    "run_persistent_kernel",
    "kernel_schedule",
    "torch_compile",
)

_LIBRARIES = ("cutlass", "hopper", "blackwell", "flex")
_BACKENDS = [f"{library}-{kind}" for library in _LIBRARIES for kind in ("fna", "fmha")]


class KernelSchedule(enum.Enum):
    NonPersistent = 0
    WarpSpecializedCooperative = 1
    WarpSpecializedPingpong = 2


def our_backend(name: str | None) -> str:
    """Any of NATTEN's backends means "auto". Our own names pass."""
    return AUTO if name is None or name in _BACKENDS else name


def check_only_tunes(where: str, given: Mapping[str, Any] | None, tuning: Collection[str]) -> None:
    for name in given or ():
        if name not in tuning:
            raise TypeError(
                f"{name} is not supported in {where}; these are, and only tune: {', '.join(tuning)}"
            )


def autotune_fna(
    na_dim: int, input_tensor: Tensor, kernel_size: Any, dilation: Any, is_causal: Any
) -> tuple[Any, Any]:
    """Tiles for the forward and the backward of 0.17."""
    tile = _tile(na_dim)
    return (tile, tile), (tile, tile, (1,) * na_dim, False)


def _tile(rank: int) -> tuple[int, ...]:
    return (1,) * (rank - 1) + (64,)


def _one_config(is_dense: bool, has_schedule: bool) -> Callable[..., list[Any]]:
    def configs(
        query: Tensor, key: Tensor, value: Tensor, torch_compile: bool = False
    ) -> list[Any]:
        """Tiles have no effect, so a search over them has one step."""
        tile = 64 if is_dense else _tile(query.ndim - 3)
        return [((tile, tile), KernelSchedule.NonPersistent) if has_schedule else (tile, tile)]

    return configs


CONFIG_GETTERS = {
    f"get_{way}configs_for_{library}_{kind}": _one_config(
        kind == "fmha", has_schedule=(library, way) == ("cutlass_hopper", "")
    )
    for library in ("cutlass", "cutlass_hopper", "cutlass_blackwell", "flex")
    for kind in ("fna", "fmha")
    for way in ("", "bwd_")
}
published(__name__, CONFIG_GETTERS)
