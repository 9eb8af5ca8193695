"""Exact top-k: for sparse attention's indexer, for sampling, and for routing to experts."""

from rafters.selection.ops import topk, topk_indices

__all__ = ["topk", "topk_indices"]
