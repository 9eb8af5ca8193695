"""What a GPU can do, and the facts about it that tile choices rest on."""

import functools
from dataclasses import dataclass
from enum import Enum

import torch

WARP = 32
MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
MAX_CLUSTER = 16
PORTABLE_CLUSTER = 8
_MAX_GPCS = 8
_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024  # the driver's share of each block, from sm_80


class Feature(Enum):
    CLUSTERS = "thread block clusters"
    TMA = "TMA"
    WGMMA = "wgmma"
    PDL = "programmatic dependent launch"
    STMATRIX = "stmatrix"
    FP64_MMA = "the float64 mma of shape m16n8k8"


# From sm_90 on. Our kernels use the rest on it alone.
_PORTABLE = (Feature.CLUSTERS, Feature.PDL, Feature.STMATRIX)


@dataclass(frozen=True)
class Gpu:
    """Plain data, so that kernels can be planned and compiled for a GPU that is not there."""

    index: int
    capability: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    shared_bytes_per_sm: int
    is_h200: bool = False  # which has the SMs of an H100, and faster memory

    def has(self, feature: Feature) -> bool:
        return self.capability >= (9, 0) if feature in _PORTABLE else self.capability == (9, 0)

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability) + "a" * self.has(Feature.WGMMA)

    @property
    def shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_sm - _RESERVED_SHARED_BYTES

    @property
    def largest_cluster(self) -> int:
        """Of blocks that fill an SM each. It lies in one GPC, and a cut-down GPU's are small."""
        if not self.has(Feature.CLUSTERS):
            return 1
        # Only the data-centre chips have GPCs of 16 SMs, and then one of their eight must be whole.
        if self.capability[0] in (9, 10) and self.sm_count > _MAX_GPCS * (MAX_CLUSTER - 1):
            return MAX_CLUSTER
        return PORTABLE_CLUSTER

    def shared_bytes_for(self, blocks: int) -> int:
        """Of each, if an SM is to hold so many blocks."""
        return self.shared_bytes_per_sm // blocks // 128 * 128 - _RESERVED_SHARED_BYTES

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks an SM holds at once. Exact for blocks of whole warpgroups."""
        return min(
            self.threads_per_sm // threads,
            _REGISTERS_PER_SM // (threads * registers),
            self.shared_bytes_per_sm // (shared_bytes + _RESERVED_SHARED_BYTES),
        )


GPUS = {
    name: Gpu(0, capability, sm_count, threads_per_sm, shared_kib * 1024, name == "H200")
    for capability, threads_per_sm, shared_kib, sm_counts in (
        ((8, 0), 2048, 164, {"A100": 108, "A30": 56}),
        ((8, 6), 1536, 100, {"A10": 72, "A40": 84, "RTX 3090": 82}),
        ((8, 9), 1536, 100, {"L4": 58, "L40S": 142, "RTX 4090": 128}),
        ((9, 0), 2048, 228, {"H100": 132, "H200": 132, "H100 PCIe": 114, "H20": 78}),
        ((9, 0), 2048, 228, {"H100 MIG 1g": 16}),
        ((10, 0), 2048, 228, {"B200": 148}),
        ((10, 3), 2048, 228, {"B300": 148}),
        ((12, 0), 1536, 100, {"RTX 5090": 170, "RTX PRO 6000": 188}),
    )
    for name, sm_count in sm_counts.items()
}
"""Those that can be planned for by name. Only the H100 and the H200 were checked on a card."""


def gpu_named(name: str | None) -> Gpu:
    """One of `GPUS`, or for None the current one."""
    has_gpu = name is None and torch.cuda.is_available()
    if has_gpu and (gpu := gpu_of(torch.device("cuda", torch.cuda.current_device()))):
        return gpu
    if not isinstance(name, str) or name not in GPUS:
        problem = "needs a GPU, and there is none" if name is None else "is unknown"
        raise ValueError(f"gpu={name!r} {problem}; use one of {', '.join(GPUS)}")
    return GPUS[name]


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """The NVIDIA GPU behind a tensor's device; None for any other device."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        index=device.index,
        capability=(properties.major, properties.minor),
        sm_count=properties.multi_processor_count,
        threads_per_sm=properties.max_threads_per_multi_processor,
        shared_bytes_per_sm=properties.shared_memory_per_multiprocessor,
        is_h200="H200" in properties.name,
    )
