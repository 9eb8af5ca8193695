"""Tries a tiny kernel in each language. Kernels compile on first use, so pip cannot tell."""

import struct
from collections.abc import Callable
from pathlib import Path

import torch

from rafters.core.compiler import Program
from rafters.core.device import WARP, Gpu
from rafters.core.launch import CudaLaunch


def faults(gpu: Gpu | None) -> dict[str, str | None]:
    """For each family that can be tried here, what went wrong; None if nothing."""
    if gpu:
        return {"cuda": _fault(lambda: _run_cuda(gpu)), "triton": _fault(_run_triton)}
    if torch.version.cuda:
        return {"cuda": _fault(_program("sm_90a").cubin)}
    return {}


def _fault(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Exception as error:  # a library that does not match another raises anything
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def _program(arch: str) -> Program:
    return Program(Path(__file__).with_suffix(".cu"), "smoke_test", arch, (), is_cached=False)


def _run_cuda(gpu: Gpu) -> None:
    x = torch.zeros(WARP, device="cuda")
    CudaLaunch(gpu, _program(gpu.arch), 1, WARP, struct.pack("f", 1)).bind()((x,))
    _expect_ones(x)


def _run_triton() -> None:
    from rafters.bench.read_kernel import read

    _expect_ones(read(-torch.ones(WARP, device="cuda")))


def _expect_ones(x: torch.Tensor) -> None:
    if not x.eq(1).all():
        raise RuntimeError("the kernel ran, and its result is wrong")
