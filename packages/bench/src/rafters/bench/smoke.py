"""Tries a tiny kernel in each language. Kernels compile on first use, so pip cannot tell."""

from collections.abc import Callable
from pathlib import Path

import torch

from rafters.core.arguments import f32
from rafters.core.compiler import Program
from rafters.core.device import GPUS, WARP, Gpu
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec


def faults(gpu: Gpu | None) -> dict[str, str | None]:
    """For each family that can be tried here, what went wrong; None if nothing."""
    if gpu:
        return {"cuda": _fault(lambda: _run_cuda(gpu)), "triton": _fault(_run_triton)}
    if torch.version.cuda:
        return {"cuda": _fault(_launch(GPUS["H100"]).cubin)}
    return {}


def _fault(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Exception as error:  # a library that does not match another raises anything
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


class _UncachedProgram(Program):
    def cubin(self, *, must_store: bool = False) -> bytes:
        return self.compile()


class _Uncached(CudaLaunch):
    @property
    def program(self) -> Program:
        return _UncachedProgram(**vars(super().program))


def _launch(gpu: Gpu) -> CudaLaunch:
    source, x = Path(__file__).with_suffix(".cu"), TensorSpec("x", torch.float32, (WARP,), (1,))
    return _Uncached(gpu, source, "smoke_test", {}, {"x": x}, f32(value=1), 1, WARP, pdl=False)


def _run_cuda(gpu: Gpu) -> None:
    x = torch.zeros(WARP, device="cuda")
    _launch(gpu).bind()((x,))
    _expect_ones(x)


def _run_triton() -> None:
    from rafters.bench.read_kernel import read

    _expect_ones(read(-torch.ones(WARP, device="cuda")))


def _expect_ones(x: torch.Tensor) -> None:
    if not x.eq(1).all():
        raise RuntimeError("the kernel ran, and its result is wrong")
