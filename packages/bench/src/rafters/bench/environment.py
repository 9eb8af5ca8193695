"""What a figure depends on besides its workload: the device, the libraries, the sources."""

import importlib.metadata
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

import rafters
from rafters.bench.baselines import BASELINES
from rafters.bench.fingerprint import SUFFIXES, fingerprint
from rafters.bench.workload import Device
from rafters.core.device import Gpu, gpu_of


def default_device() -> Device:
    return "cuda" if torch.cuda.is_available() and torch.version.cuda else "cpu"


def gpu() -> Gpu | None:
    return gpu_of(torch.empty(0, device=default_device()).device)


def device_name() -> str:
    if default_device() == "cuda":
        return torch.cuda.get_device_name()
    return f"CPU ({platform.machine()})"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in (
        "rafters",
        "cuda-core",
        "cuda-bindings",
        *(b.distribution for b in BASELINES.values()),
    ):
        try:
            found.setdefault(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:  # it may be on PYTHONPATH
            if version := getattr(
                sys.modules.get(name.removesuffix("-python")), "__version__", None
            ):
                found.setdefault(name, version)
    return found


def source_hash(folders: Iterable[str | Path] = rafters.__path__, suite: str | None = None) -> str:
    """Of the measured code, or of a suite's part. The same in a checkout and in a wheel."""
    files = {
        file.relative_to(folder).as_posix(): file
        for folder in reversed(list(folders))  # as for imports, the first to have a file wins
        for file in Path(folder).rglob("*")
        if file.suffix in SUFFIXES
    }
    return fingerprint({name: file.read_bytes() for name, file in files.items()}, suite)
