"""What ours is compared with. Every library but torch is optional."""

import functools
import importlib
import importlib.metadata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from rich.text import Text

from rafters.bench.timer import Call
from rafters.bench.workload import FUSED, PADDED


@dataclass(frozen=True)
class Baseline:
    distribution: str
    modules: tuple[str, ...]
    is_locked: bool = True
    """Whether `INSTALL_COMMAND` brings it."""
    function: str = ""
    """If set, any one of the modules will do that has this."""
    lowers_clocks: bool = False
    """It draws so much power that whatever took turns with it would run slowly."""
    needs_gpu: bool = False
    """Its modules import only where there is one."""


INSTALL_COMMAND = "python scripts/install_baselines.py"
TRACKED = ("natten", "torch", "sgl_kernel")
"""No run may lack one of these without saying so."""

_SGLANG = Baseline("sglang", ("sglang.kernels.ops.attention.dsv4",), is_locked=False)
_FLASHINFER = Baseline("flashinfer-python", ("flashinfer.sampling",), is_locked=False)
_SGLANG_HADAMARD = Baseline(
    "sglang",
    ("sglang.kernels.ops.quantization.hadamard", "sglang.jit_kernel.hadamard", "sgl_kernel"),
    is_locked=False,
    function="hadamard_transform",
)

BASELINES = {
    "torch": Baseline("torch", ()),
    "torch.compile": Baseline("triton", ("triton",)),
    "liger": Baseline("liger-kernel", ("liger_kernel.ops",)),
    "liger cutedsl": Baseline("liger-kernel", ("liger_kernel.functional", "cutlass")),
    "quack": Baseline("quack-kernels", ("quack",)),
    "natten": Baseline("natten", ("natten.libnatten",), needs_gpu=True),  # not its fallback
    "flex": Baseline("triton", ("triton",)),
    FUSED: Baseline("triton", ("triton",)),
    PADDED: Baseline("torch", ()),
    "sgl_kernel": Baseline("sglang-kernel", ("sgl_kernel",), needs_gpu=True),
    "sglang paged": _SGLANG,
    "sglang ragged": _SGLANG,
    "sglang router": Baseline(
        "sglang", ("sglang.kernels.ops.moe.moe_fused_gate",), is_locked=False
    ),
    "flashinfer": _FLASHINFER,
    "flashinfer probs": _FLASHINFER,
    "flashinfer cake": replace(_FLASHINFER, modules=("flashinfer.cake_sampling",)),
    "sglang": _SGLANG_HADAMARD,
    "sglang separate": _SGLANG_HADAMARD,
    "separate": Baseline("triton", ("triton",)),
    "dense": Baseline("torch", (), lowers_clocks=True),
}

# A copy reads and writes its first input's size. Which of a pair is faster depends on that size.
CEILING_CALLS: dict[str, Call] = {
    "copy": lambda first, *_: first.clone(),
    "copy kernel": lambda first, *_: first.neg(),
    "read": lambda first, *_: first.amax(),
    "read kernel": lambda first, *_: importlib.import_module("rafters.bench.read_kernel").read(
        first
    ),
}


@functools.cache
def why_missing(name: str) -> str | None:
    """Why a baseline cannot be imported; None if it can."""
    baseline = BASELINES[name]
    try:
        if baseline.function:
            home_of(name)
        else:
            for module in baseline.modules:
                importlib.import_module(module)
    except Exception as error:  # a library built for another torch raises anything
        return f"{summary(error)} (it comes with {baseline.distribution})"
    return None


def why_unready(name: str) -> str | None:
    """As `why_missing`, but without a GPU it is enough that one which needs a GPU is installed."""
    baseline = BASELINES[name]
    if not baseline.needs_gpu or torch.cuda.is_available():
        return why_missing(name)
    is_installed = any(importlib.metadata.distributions(name=baseline.distribution))
    return None if is_installed else f"{baseline.distribution} is not installed"


def warnings_for(implementations: Iterable[str] = TRACKED) -> list[str]:
    """A sentence for each tracked baseline among these that is not ready."""
    return [
        f"the baseline {name} is missing, so nothing is compared with it: {reason}. "
        f"In a checkout, `{INSTALL_COMMAND}` installs it."
        for name in dict.fromkeys(implementations)
        if name in TRACKED and (reason := why_unready(name))
    ]


def home_of(name: str) -> ModuleType:
    """The first of a baseline's modules that has its function, which moves between releases."""
    baseline, errors = BASELINES[name], []
    for path in baseline.modules:
        try:
            module = importlib.import_module(path)
            getattr(module, baseline.function)
        except Exception as error:
            errors.append(error)
        else:
            return module
    raise errors[0]


def compiled(function: Call) -> Call:
    """`torch.compile` at its best: for one shape, with its tiles tuned."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")


def summary(error: Exception) -> str:
    first_line = Text.from_ansi(str(error)).plain.strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"
