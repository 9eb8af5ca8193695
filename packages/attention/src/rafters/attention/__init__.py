"""Neighborhood attention in one, two and three dimensions, fused, forward and backward."""

from rafters.attention import compat  # importing it registers the unfused operators
from rafters.attention.merge import merge_attentions
from rafters.attention.modules import (
    NeighborhoodAttention1D,
    NeighborhoodAttention2D,
    NeighborhoodAttention3D,
)
from rafters.attention.ops import na1d, na2d, na3d

__all__ = [
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "compat",
    "merge_attentions",
    "na1d",
    "na2d",
    "na3d",
]
