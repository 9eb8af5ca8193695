"""CUDA C++ to cubin, through NVRTC. Needs no GPU.

`cuda.core` is imported only to compile: it takes a while, and it patches `rlcompleter`.
"""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from rafters.core import cache

INCLUDE_DIR = Path(__file__).parent / "include"

STANDARD = "c++20"

Setting = bool | int | tuple[int, ...] | torch.dtype

_CUDA_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "rafters::f16",
    torch.bfloat16: "rafters::bf16",
    torch.float8_e4m3fn: "rafters::e4m3",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}

_log = logging.getLogger("rafters")
_importing = threading.Lock()


class CompileError(RuntimeError):
    """NVRTC rejected a kernel, and the message holds its log; or `RAFTERS_NO_COMPILE` forbids
    it."""


@dataclass(frozen=True)
class Program:
    """One `extern "C"` kernel of a `.cu` file, with its compile-time settings.

    The file sees the namespaces `rafters` and `config` opened. The latter holds the settings: a
    dtype as a type, a tuple as an array, the rest as constants. It may include `<rafters/...>`,
    headers by a relative path, and those of `libraries` (`"cudart"`, `"cccl"`), each of which
    defines a macro such as `RAFTERS_USES_CCCL`.
    """

    source: Path
    kernel: str
    arch: str
    settings: tuple[tuple[str, Setting], ...]
    libraries: tuple[str, ...] = ()
    checks: str = ""  # C++ that follows the file

    def cubin(self, *, must_store: bool = False) -> bytes:
        """The machine code, from the disk cache if it is there."""
        key = self._key()
        if (cubin := cache.load(key)) is not None:
            return cubin
        if _is_set("RAFTERS_NO_COMPILE"):
            raise CompileError(
                f"RAFTERS_NO_COMPILE is set, and {cache.cache_dir()} lacks {self.kernel} for "
                f"{self.arch} with {dict(self.settings)}. Make this call under "
                "rafters.core.precompile, with the same versions of rafters and CUDA"
            )
        cubin = self.compile()
        try:
            cache.store(key, cubin)
        except OSError as error:
            if must_store:
                raise
            _log.info("cannot write to the kernel cache: %s", error)
        return cubin

    def include_dirs(self) -> list[Path]:
        return [INCLUDE_DIR, self.source.parent, *map(_library_dir, self.libraries)]

    def compile(self) -> bytes:
        with _importing:  # a second thread could otherwise get it half imported
            import cuda.core

        _log.info("compiling %s for %s: %s", self.kernel, self.arch, dict(self.settings))
        options = cuda.core.ProgramOptions(
            name=self.source.name,
            arch=self.arch,
            std=STANDARD,
            lineinfo=_is_set("RAFTERS_LINEINFO") or None,
            include_path=[str(folder) for folder in self.include_dirs()],
        )
        program = cuda.core.Program(self._code(), "c++", options)
        try:
            return bytes(program.compile("cubin").code)
        except Exception as error:  # cuda.core does not export its error classes
            raise CompileError(f"{self.source} does not compile: {error}") from None

    def _code(self) -> str:
        code = "".join(f"#define RAFTERS_USES_{name.upper()}\n" for name in self.libraries)
        # A profiler finds the source by this name. Without it, machines share cache entries.
        name = self.source.resolve().as_posix() if _is_set("RAFTERS_LINEINFO") else self.source.name
        code += f'{_prelude(dict(self.settings))}#line 1 "{name}"\n'
        return code + f'{self.source.read_text(encoding="utf-8")}\n#line 1 "launch"\n{self.checks}'

    def _key(self) -> bytes:
        """Covers the code, our headers, and the header that holds each library's version. PyTorch's
        CUDA version stands for NVRTC's, which it pins: asking NVRTC would load 100 MB."""
        code = self._code()
        files = [*included_headers(code, self.source.parent, {})]
        for folder in map(_library_dir, self.libraries):
            files += [*folder.glob("cub/version.cuh"), *folder.glob("cuda_runtime_api.h")]
        digest = hashlib.sha256(f"{torch.version.cuda} {self.arch} {STANDARD} {code}".encode())
        for file in files:
            digest.update(file.name.encode() + b"\0" + file.read_bytes())
        return digest.digest()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def _prelude(settings: Mapping[str, Setting]) -> str:
    lines = ["#include <rafters/numeric.cuh>", "namespace config {"]
    for name, value in settings.items():
        if isinstance(value, torch.dtype):
            lines.append(f"using {name} = {_CUDA_TYPES[value]};")
        elif isinstance(value, tuple):
            lines.append(f"constexpr long long {name}[] = {{{', '.join(map(str, value))}}};")
        else:
            lines.append(f"constexpr auto {name} = {str(value).lower()};")
    return "\n".join([*lines, "}", "using namespace rafters;", "using namespace config;\n"])


def missing_headers(libraries: tuple[str, ...]) -> str | None:
    """What to install before a program that uses `libraries` can compile; None if nothing."""
    try:
        for name in libraries:
            _library_dir(name)
    except CompileError as error:
        return str(error)
    return None


def _library_dir(name: str) -> Path:
    from cuda.pathfinder import find_nvidia_header_directory

    if (folder := find_nvidia_header_directory(name)) is None:
        package = {"cudart": "nvidia-cuda-runtime"}.get(name, f"nvidia-cuda-{name}")
        raise CompileError(f"the headers of {name} are missing: install {package}")
    return Path(folder)


def included_headers(code: str, folder: Path, found: dict[Path, None]) -> dict[Path, None]:
    """Adds our headers that `code` includes, directly or not, to the ordered set `found`."""
    for core, relative in re.findall(r'(?m)^\s*#\s*include\s*(?:<(rafters/.*?)>|"(.*?)")', code):
        file = (INCLUDE_DIR / core if core else folder / relative).resolve()
        if file not in found and file.exists():  # NVRTC reports a missing one
            found[file] = None
            included_headers(file.read_text(encoding="utf-8"), file.parent, found)
    return found
