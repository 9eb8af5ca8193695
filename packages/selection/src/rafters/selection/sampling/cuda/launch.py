"""Launches sample.cu."""

from pathlib import Path

import torch

from rafters.core.arguments import f64, i64, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.integers import ceil_div, previous_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.selection.sampling.problem import POINTERS, STRIDED, Problem
from rafters.selection.sampling.settings import ATTEMPTS, INTEGERS, PER_ROW, SEED_STEP

_THREADS, _CHUNK = 512, 1024
_BYTES_PER_CHUNK, _STATIC_BYTES = 32 * 6, 26 * 1024  # of shared memory


def refusal(problem: Problem) -> str | None:
    fitting = (gpu(problem).shared_bytes_per_block - _STATIC_BYTES) // _BYTES_PER_CHUNK
    most = min(fitting, 2 * _THREADS) * _CHUNK
    if problem.width > most:
        return f"it takes up to {most} columns in this GPU's shared memory, not {problem.width}"
    return None


def _cluster(problem: Problem, chunks: int) -> int:
    """As many blocks as the GPU has SMs for. Each repeats the steps between the passes."""
    tuned, target = tuning(problem.gpu, "sampling"), gpu(problem)
    size = previous_power_of_two(target.sm_count // problem.rows)
    if size > 2:  # clusters lie within a GPC, and leave some of its SMs over
        size = previous_power_of_two(target.sm_count * 7 // 8 // problem.rows)
    useful = previous_power_of_two(chunks // tuned.least_chunks)
    return min(size, useful, target.largest_cluster)


def _dtype(problem: Problem, setting: str) -> torch.dtype:
    """Of its tensor, or the usual one."""
    if setting in problem.tensors:
        return problem.tensors[setting].dtype
    return torch.int64 if setting in INTEGERS else torch.float32


def launches(problem: Problem) -> list[CudaLaunch]:
    logits, tensors, options = problem.logits, problem.tensors, problem.options
    chunks = ceil_div(problem.width, _CHUNK)
    cluster = _cluster(problem, chunks)
    settings: dict[str, Setting] = {
        "T": logits.dtype,
        **{name.title().replace("_", ""): _dtype(problem, name) for name in PER_ROW},  # as `TopK`
        "AXES": len(logits.batch_sizes),
        "UNIT_STRIDE": logits.column_stride == 1,
        "PACKED": logits.is_packed,
        "THREADS": _THREADS,
        "CLUSTER": cluster,
        "JOINT": options.joint,
        "PROBS": "probs" in tensors,
        "LOGPROB": "logprob" in tensors,
        "ATTEMPTS": ATTEMPTS,
        "SEED_STEP": SEED_STEP,
    }
    fields = (
        i64(sizes=logits.batch_sizes)
        + i64(strides=[tensors.get(name, logits).row_strides for name in STRIDED])
        + i64(top_k=options.top_k, seed=options.seed, offset=options.offset)
        + f64(temperature=options.temperature, top_p=options.top_p, min_p=options.min_p)
        + u32(width=problem.width)
    )
    launch = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("sample.cu"),
        "sample_tokens",
        settings,
        {name: tensors.get(name) for name in POINTERS},
        fields,
        blocks=problem.rows * cluster,
        threads=_THREADS,
        shared_bytes=chunks * _BYTES_PER_CHUNK,
        cluster=cluster,
    )
    return [launch]
