"""`precompile`: fills the kernel cache from calls on meta tensors."""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from rafters.core.compiler import Program
from rafters.core.device import gpu_named
from rafters.core.inspection import Call, Calls, observing, planning_for
from rafters.core.launch import CudaLaunch
from rafters.core.triton_launch import TritonLaunch


@contextmanager
def precompile(gpu: str | None = None) -> Iterator[Calls]:
    """Compiles the CUDA kernels that the block's calls on meta tensors would run, backwards too.

    It needs no GPU. The kernels compile in parallel, and are in `cache_dir()` when the block ends.
    It gives the calls, as `explain` does, and warns of those that would go to Triton.

    Args:
        gpu: a name that `rafters info` lists, such as `"H100"`. By default, the current GPU.
    """

    target, calls, in_triton = gpu_named(gpu), Calls(), Calls()
    compiling: dict[Program, Future[bytes]] = {}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # NVRTC releases the GIL

    def compile_for(call: Call) -> None:
        launches = call.launches()
        calls.append(call)
        if any(isinstance(x, TritonLaunch) for x in launches):
            in_triton.append(call)
        for program in (x.program for x in launches if isinstance(x, CudaLaunch)):
            if program not in compiling:
                compiling[program] = pool.submit(program.cubin, must_store=True)

    try:
        with planning_for(target), observing(compile_for):
            yield calls
        for future in compiling.values():
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    if in_triton:
        warnings.warn(f"Triton will compile these when they first run:\n{in_triton}", stacklevel=3)
    if not any(call.is_planned_for_gpu for call in calls):
        message = "precompile saw no call of an operator on meta tensors, and compiled nothing"
        warnings.warn(message, stacklevel=3)
