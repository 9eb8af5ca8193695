"""The calls of other libraries. They take heads first, `[B, H, *grid, D]`, and apply no scale."""

from rafters.attention.compat.heads_first import (
    natten1d,
    natten1dav,
    natten1dqk,
    natten1dqkrpb,
    natten2d,
    natten2dav,
    natten2dqk,
    natten2dqkrpb,
    natten3dav,
    natten3dqk,
    natten3dqkrpb,
)
from rafters.attention.compat.install import install_as_natten
from rafters.attention.unfused.ops import na1d_av, na1d_qk, na2d_av, na2d_qk, na3d_av, na3d_qk

__all__ = [
    "install_as_natten",
    "na1d_av",
    "na1d_qk",
    "na2d_av",
    "na2d_qk",
    "na3d_av",
    "na3d_qk",
    "natten1d",
    "natten1dav",
    "natten1dqk",
    "natten1dqkrpb",
    "natten2d",
    "natten2dav",
    "natten2dqk",
    "natten2dqkrpb",
    "natten3dav",
    "natten3dqk",
    "natten3dqkrpb",
]
