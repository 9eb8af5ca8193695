"""Exact top-k: for sparse attention's indexer, for sampling, and for routing to experts."""

from rafters.selection.ops import topk, topk_indices
from rafters.selection.routing.ops import route
from rafters.selection.sampling.ops import sample, sampling_probs

__all__ = ["route", "sample", "sampling_probs", "topk", "topk_indices"]
