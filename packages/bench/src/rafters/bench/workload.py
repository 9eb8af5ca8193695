"""What is measured, as plain data. asv reads this without importing torch."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

OURS = "rafters"
"""The implementation that users get. "rafters:NAME" stands for `backend="NAME"`."""
YARDSTICKS = FUSED, PADDED = "fused triton", "pad and crop"
"""Those of unfused and of wrapped attention. They are timed as baselines are, but are no rivals."""
CEILINGS = ("copy", "copy kernel")
"""Those of an operator that writes as much as it reads."""
READ_CEILINGS = ("read", "read kernel")
DENSE_CEILING = "cudnn dense"
"""That of a large window's backward: the rate of cuDNN's backward without a window."""
DENSE_TOKENS, DENSE_CHANNELS = 16_384, 2048  # the latter of all heads, as FlashAttention-3 has them
DENSE_FLOPS = 10 * DENSE_TOKENS**2 * DENSE_CHANNELS  # five products
PRODUCTS_CEILING = "bare products"
"""That of a linear layer's loss: cuBLAS's products of the forward and the backward, alone."""
ALL_CEILINGS = (*CEILINGS, *READ_CEILINGS, DENSE_CEILING, PRODUCTS_CEILING)
HOST, FIRST_CALL = "host", "first-call"
"""The name of each suite's series for the host's cost, and the suite of `rafters first-call`."""
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

Unit = Literal["GB/s", "TFLOP/s"]
Device = Literal["cuda", "cpu"]


def is_ours(implementation: str) -> bool:
    return implementation.partition(":")[0] == OURS


def backend_of(implementation: str) -> str:
    return implementation.partition(":")[2] or "auto"


def short_name(implementation: str) -> str:
    return implementation.removeprefix(f"{OURS}:")


def is_baseline(implementation: str) -> bool:
    return not is_ours(implementation) and implementation not in ALL_CEILINGS


@dataclass(frozen=True)
class Workload:
    label: str
    parameters: Mapping[str, Any]
    """All that the suite's `Job` needs, as JSON values."""
    bytes: int
    """The least traffic: each input read once, each result written once."""
    flops: int
    x: int | None = None
    """Its place on the axis of a sweep."""
    quick: bool = False
    eager: bool = False
    """Host cost matters here, so a Python loop is timed too."""
    eager_calls: int | None = None
    """The length of that loop. By default it takes about 10 ms."""
    memory: bool = False
    """asv tracks its peak memory."""

    @property
    def version(self) -> str:
        """Changes only when the work does."""
        described = json.dumps(dict(self.parameters), sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Series:
    """Workloads that share their implementations, a table and a plot."""

    suite: str
    name: str
    title: str
    implementations: tuple[str, ...]
    workloads: tuple[Workload, ...]
    unit: Unit = "GB/s"
    x_label: str | None = None
    """Set for a sweep."""
    device: Device = "cuda"
    rest_seconds: float = 0.0
    """Idle time before each sample, so that one's power draw does not lower the next's clocks."""
    sustained_seconds: float = 0.0
    """Instead, each runs for so long before a sample, as it would in training."""
    seed: int | None = None
    """Set if the workloads were drawn at random."""
    floor: Callable[[Workload, float], float] | None = None
    """In place of a timed ceiling: a workload's least seconds, given a copy's bytes per second."""

    def name_of(self, workload: Workload) -> str:
        return f"{self.suite}/{self.name}/{workload.label}"
