"""The launchers of the strip kernels."""

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip import apply_scores, cost, extra_gradient, wide_values
from rafters.attention.cuda.strip.layout import can_save_scores, grouped_queries
from rafters.attention.cuda.strip.orientation import oriented, permuted, permuted_spec
from rafters.attention.cuda.strip.passes import launch_of
from rafters.attention.cuda.strip.single_pass import launch as single_pass
from rafters.attention.cuda.strip.variants import has_wide_values
from rafters.attention.problem import Problem
from rafters.core.launch import CudaLaunch, Launch
from rafters.core.layout import TensorSpec


def forward(problem: Problem) -> list[CudaLaunch]:
    if has_wide_values(problem):
        return wide_values.forward(problem)
    problem, variant, _ = oriented(problem, "forward")
    return [launch_of(problem, variant, cost.best_split(problem, variant), pdl=True)]


def backward(problem: Problem) -> list[Launch]:
    # Copying is much faster than reading element by element.
    problem, copies = packing.packed(
        problem, [] if packing.are_packed(problem, "grad") else ["grad"]
    )
    if has_wide_values(problem):
        return [*copies, *wide_values.backward(problem)]
    saves_scores = can_save_scores(problem)
    one_pass = single_pass.launches_if_faster(problem, saves_scores)
    return [*copies, *(one_pass or _two_passes(problem, saves_scores))]


def _two_passes(problem: Problem, saves_scores: bool) -> list[CudaLaunch]:
    by_query, queries, query_order = oriented(problem, "query_gradient", saves_scores)
    by_key, keys, key_order = oriented(problem, "key_gradient", saves_scores)
    query_split = cost.best_split(by_query, queries)
    # What is saved lies in the key pass's order.
    saved = TensorSpec.contiguous(
        "saved", torch.uint8, (*grouped_queries(by_key), queries.saved_bytes)
    )
    saved = permuted_spec(saved, sorted(range(len(key_order)), key=key_order.__getitem__))
    problem = problem.with_scratch(saved)
    if "drpb" in problem.outputs:
        parts = (query_split.strips * query_split.parts // problem.heads, *problem["rpb"].shape)
        problem = problem.with_scratch(TensorSpec.contiguous("drpb_parts", torch.float32, parts))
    if saves_scores and problem["q"].dtype == torch.float32:
        return [launch_of(problem, queries, query_split, pdl=False), apply_scores.launch(problem)]
    key_split = cost.best_split(by_key, keys)
    # Blocks that start among many others, or among others of another size, leave gaps in the SMs.
    pdl = [cost.blocks_at_once(problem, x) for x in (query_split, key_split)] in ([1, 1], [2, 2])
    return [
        launch_of(permuted(problem, query_order), queries, query_split, pdl),
        launch_of(permuted(problem, key_order), keys, key_split, pdl),
        *extra_gradient.launches(problem, keys),
    ]
