"""The fitted constants: one record per architecture, with a section for each kernel family."""

import functools
import tomllib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from rafters.core.device import GPUS, Gpu

_T = TypeVar("_T")
_searches: list[Any] = []


def tuning(gpu: Gpu | None, section: str) -> SimpleNamespace:
    """Triton's interpreter, which has no GPU, gets Hopper's."""
    return record_of(gpu or GPUS["H100"])[section]


def cached_search(search: Callable[..., _T]) -> Callable[..., _T]:
    """Caches a function that reads a record, until `forget_searches`."""
    _searches.append(cached := functools.lru_cache(maxsize=4096)(search))
    return cached


def forget_searches() -> None:
    for search in _searches:
        search.cache_clear()


def record_of(gpu: Gpu) -> dict[str, SimpleNamespace]:
    return _record_for(*gpu.capability)


@functools.cache
def _record_for(major: int, minor: int) -> dict[str, SimpleNamespace]:
    """An architecture without a record gets that of its major version, or else of sm_80."""
    names = (f"sm_{major}{minor}", f"sm_{major}0", "sm_80")
    return _record(next(name for name in names if _file(name).exists()))


def _file(arch: str) -> Path:
    return Path(__file__).with_name(f"{arch}.toml")


@functools.cache
def _record(arch: str) -> dict[str, SimpleNamespace]:
    own = tomllib.loads(_file(arch).read_text(encoding="utf-8"))
    parent = _record(own.pop("extends")) if "extends" in own else {}
    sections = {name: vars(section) | own.get(name, {}) for name, section in parent.items()} or own
    return {name: SimpleNamespace(**values) for name, values in sections.items()}
