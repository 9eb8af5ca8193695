"""What a GPU can do, and the facts about it that tile choices rest on."""

import functools
from dataclasses import dataclass
from enum import Enum

import torch

WARP = 32
MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
MAX_CLUSTER = 16
_PORTABLE_CLUSTER = 8
_MAX_GPCS = 8
_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024  # the driver's share of each block, from sm_80


class Feature(Enum):
    CLUSTERS = "thread block clusters"
    TMA = "TMA"
    WGMMA = "wgmma"
    PDL = "programmatic dependent launch"
    FP64_MMA = "the float64 mma of shape m16n8k8"


_FEATURES = {(9, 0): frozenset(Feature)}  # by compute capability: those that our kernels use there


@dataclass(frozen=True)
class Gpu:
    """Plain data, so that kernels can be planned and compiled for a GPU that is not there."""

    index: int
    capability: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    shared_bytes_per_sm: int

    def has(self, feature: Feature) -> bool:
        return feature in _FEATURES.get(self.capability, ())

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
        has_large_gpc = self.sm_count > _MAX_GPCS * (MAX_CLUSTER - 1)
        return MAX_CLUSTER if has_large_gpc else _PORTABLE_CLUSTER

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks an SM holds at once. Exact for blocks of whole warpgroups."""
        return min(
            self.threads_per_sm // threads,
            _REGISTERS_PER_SM // (threads * registers),
            self.shared_bytes_per_sm // (shared_bytes + _RESERVED_SHARED_BYTES),
        )


GPUS = {
    "H100": Gpu(0, (9, 0), sm_count=132, threads_per_sm=2048, shared_bytes_per_sm=233_472),
    "A100": Gpu(0, (8, 0), sm_count=108, threads_per_sm=2048, shared_bytes_per_sm=167_936),
}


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
    )
