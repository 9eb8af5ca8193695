"""Which kernels a call launches, and their machine code. Needs no GPU."""

import importlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator

import torch

from rafters.core.device import WARP, Gpu
from rafters.core.inspection import Call, explain, planning_for
from rafters.core.launch import CudaLaunch
from rafters.core.triton_launch import TritonLaunch

_PACKAGES = ("attention", "attention.compat", "linalg", "selection", "softmax")
_LAUNCH = """  {}: {} blocks of {} threads, {} bytes of dynamic shared memory
    {}
    {REG} registers, {STACK} bytes of stack (spills)"""


def calls_of(function: Callable[[], object], gpu: Gpu) -> list[Call]:
    """Runs `function`, and lists its calls of operators. Meta tensors count as `gpu`'s."""
    with planning_for(gpu), explain() as calls:
        function()
    return calls


def report(code: str, gpu: Gpu, sass: bool) -> Iterator[str]:
    """`code` sees torch's names and our operators, and its new tensors are meta tensors."""
    names = {**vars(torch), "torch": torch}
    for package in (importlib.import_module(f"rafters.{name}") for name in _PACKAGES):
        names |= {name: getattr(package, name) for name in package.__all__}
    with torch.device("meta"):
        calls = calls_of(lambda: exec(code, names), gpu)
    if not calls:
        raise ValueError("it calls no operator of rafters")
    for call in calls:
        yield f"rafters::{call.operator} on {gpu.arch}: {call.kernel}"
        for x in (x for x in call.launches() if isinstance(x, CudaLaunch | TritonLaunch)):
            if isinstance(x, CudaLaunch):
                grid = x.kernel, x.blocks, x.threads, x.shared_bytes, x.settings
            else:
                shared_bytes = x.compiled().metadata.shared
                grid = x.kernel.__name__, x.programs, WARP * x.warps, shared_bytes, x.constants
            cubin = x.cubin()
            yield _LAUNCH.format(*grid, **resource_usage(cubin))
            if sass:
                yield disassembly(cubin)


def resource_usage(cubin: bytes) -> dict[str, int]:
    """A thread's registers (REG) and spilled bytes (STACK), and static shared bytes (SHARED)."""
    text = _read_cubin("cuobjdump", "--dump-resource-usage", cubin)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|SHARED):(\d+)", text)}


def disassembly(cubin: bytes) -> str:
    return _read_cubin("nvdisasm", "--print-code", cubin)


def _read_cubin(tool: str, option: str, cubin: bytes) -> str:
    from triton import knobs  # Triton brings both tools

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        command = [getattr(knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
