"""Which kernels a call launches, and their machine code. Needs no GPU."""

import importlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch

from rafters.core.backend import choose
from rafters.core.device import WARP, Gpu
from rafters.core.launch import CudaLaunch, Launch
from rafters.core.operator import Operator
from rafters.core.triton_launch import TritonLaunch

_PACKAGES = ("attention", "attention.compat", "linalg", "selection", "softmax")
_LAUNCH = """  {}: {} blocks of {} threads, {} bytes of dynamic shared memory
    {}
    {REG} registers, {STACK} bytes of stack (spills)"""


class Call(NamedTuple):
    operator: Operator[Any]
    problem: Any
    backend: str

    def launches(self) -> tuple[str, list[Launch]]:
        """With the full name of the backend that serves it."""
        row = choose(self.operator.table, self.backend, self.problem)
        return row.name, [*getattr(row.plan(self.problem), "launches", ())]


def calls_of(function: Callable[[], object], gpu: Gpu) -> list[Call]:
    """Runs `function`, and lists its calls of operators as they would be planned on `gpu`."""
    with mock.patch.object(Operator, "call", autospec=True, side_effect=Operator.call) as spy:
        function()
    return [
        Call(operator, replace(operator.select(*arguments, "torch")[1], gpu=gpu), backend)
        for (operator, *arguments, backend), _ in spy.call_args_list
    ]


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
        name, launches = call.launches()
        yield f"{call.operator.op.name()} on {gpu.arch}: {name}"
        for x in (x for x in launches if isinstance(x, CudaLaunch | TritonLaunch)):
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
    """The registers (REG) and the spilled bytes (STACK) of a kernel's thread."""
    text = _read_cubin("cuobjdump", "--dump-resource-usage", cubin)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", text)}


def disassembly(cubin: bytes) -> str:
    return _read_cubin("nvdisasm", "--print-code", cubin)


def _read_cubin(tool: str, option: str, cubin: bytes) -> str:
    from triton import knobs  # Triton brings both tools

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        command = [getattr(knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
