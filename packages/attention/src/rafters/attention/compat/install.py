"""Makes `import natten` find this library, for Python's import system and its package metadata."""

import importlib.abc
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rafters.attention.compat import heads_first, natten_0_17, natten_0_21, switches, tuning
from rafters.attention.unfused import ops as unfused

_NAME = "natten"
_VERSIONS = {"0.17": "0.17.5", "0.21": "0.21.7"}
_RANKS = (1, 2, 3)

_Contents = dict[str, dict[str, Any]]
"""By module, its names."""


def install_as_natten(api: str = "0.21") -> None:
    """From now on in this process, `natten` is this library, even if NATTEN is installed.

    Call it before importing any code that uses NATTEN. A later call replaces an earlier one.

    Args:
        api: whose signatures the fused functions and the modules have: `"0.21"` or `"0.17"`. After
            `kernel_size`, the first takes `stride`, and the second `dilation`.
    """
    if not isinstance(api, str) or api not in _VERSIONS:
        kind = ValueError if isinstance(api, str) else TypeError
        raise kind(f"api={api!r} is unknown; use one of {', '.join(map(repr, _VERSIONS))}")
    finders = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    sys.meta_path[:] = [_Finder(_VERSIONS[api], _contents(api)), *finders]
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    transformers = sys.modules.get("transformers.utils.import_utils")
    if getattr(transformers, "_natten_available", True) is False:
        warnings.warn(
            "transformers has already looked for natten; install it before importing transformers",
            stacklevel=2,
        )


def _contents(api: str) -> _Contents:
    def pick(module: ModuleType, *patterns: str) -> dict[str, Any]:
        names = {pattern.format(rank) for pattern in patterns for rank in _RANKS}
        return {name: getattr(module, name) for name in sorted(names)}

    home = natten_0_17 if api == "0.17" else natten_0_21
    fused, layers = pick(home, "na{}d"), pick(home, "NeighborhoodAttention{}D")
    functional = {
        **fused,
        **pick(unfused, "na{}d_qk", "na{}d_av"),
        **pick(heads_first, "natten{}dqk", "natten{}dqkrpb", "natten{}dav"),
    }
    top = {**layers, **switches.NAMES}
    if api == "0.17":
        homes = [f"{stem}{rank}d" for stem in ("na", "natten") for rank in _RANKS]
        rest = {"experimental": fused, **dict.fromkeys(homes, layers)}
    else:
        dense = pick(home, "attention", "merge_attentions")
        functional |= dense
        top |= {**fused, **dense, **tuning.CONFIG_GETTERS, "HAS_LIBNATTEN": True}
        rest = {"modules": layers, "types": {"KernelSchedule": tuning.KernelSchedule}}
    parts = {"functional": functional, "context": switches.NAMES, **rest}
    return {_NAME: top, **{f"{_NAME}.{name}": names for name, names in parts.items()}}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, version: str) -> None:
        self._version = version

    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {self._version}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def __init__(self, version: str, contents: _Contents) -> None:
        self._version, self._contents = version, contents

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._contents:
            return None
        return ModuleSpec(fullname, self, origin=__file__, is_package=fullname == _NAME)

    def exec_module(self, module: ModuleType) -> None:
        names = self._contents[module.__name__]
        vars(module).update(names, __all__=list(names), __file__=__file__)
        if module.__name__ == _NAME:
            vars(module)["__version__"] = self._version
            for part in self._contents:
                importlib.import_module(part)

    def find_distributions(self, context: Any = None) -> Iterable[_Distribution]:
        name = getattr(context, "name", None) or _NAME
        return [_Distribution(self._version)] if name.lower() == _NAME else []
