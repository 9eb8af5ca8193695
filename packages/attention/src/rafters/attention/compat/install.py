"""Makes `import natten` find this library.

For each API, `site/` has a folder to put on `sys.path`: a package `natten` that calls
`become_natten`, and its metadata. So whatever hands on the path hands on the choice.
"""

import importlib.abc
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

VERSIONS = {"0.14": "0.14.6", "0.17": "0.17.5", "0.21": "0.21.7"}
SITE = Path(__file__).with_name("site")
_NAME = "natten"


def install_as_natten(api: str = "0.21") -> None:
    """From now on, `natten` is this library in this process and in the workers that
    `multiprocessing` starts from it, even if NATTEN is installed.

    Call it before importing any code that uses NATTEN. A later call replaces an earlier one. The
    command `rafters natten` does the same for every process of an environment.

    Args:
        api: the release of NATTEN that the code was written for: `"0.21"`, `"0.17"`, or `"0.14"`,
            which serves 0.15 too. They differ in what follows `kernel_size`, and in whether a
            module has a bias by default.
    """
    api = _checked(api)
    sys.path[:] = [str(folder_of(api)), *(x for x in sys.path if Path(x).parent != SITE)]
    _put_first(api)
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    transformers = sys.modules.get("transformers.utils.import_utils")
    if getattr(transformers, "_natten_available", True) is False:
        warnings.warn(
            "transformers has already looked for natten; install it before importing transformers",
            stacklevel=2,
        )


def become_natten(api: str) -> None:
    """Fills the package `natten`, which is being imported from that API's folder."""
    _put_first(api).exec_module(sys.modules[_NAME])


def folder_of(api: str) -> Path:
    return SITE / f"api_{_checked(api).replace('.', '_')}"


def path_file() -> Path:
    """Python runs the lines of such a file at each start, if they begin with `import`."""
    return Path(sysconfig.get_path("purelib"), "rafters-natten.pth")


def path_file_text(api: str) -> str:
    return f"import sys; sys.path.insert(0, {str(folder_of(api))!a})\n"


def _checked(api: str) -> str:
    if not isinstance(api, str) or api not in (*VERSIONS, "0.15"):
        kind = ValueError if isinstance(api, str) else TypeError
        raise kind(f"api={api!r} is unknown; use one of {', '.join(map(repr, VERSIONS))}")
    return "0.14" if api == "0.15" else api


def _put_first(api: str) -> "_Finder":
    finder = _Finder(api)
    sys.meta_path[:] = [finder, *(x for x in sys.meta_path if not isinstance(x, _Finder))]
    return finder


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Every module is a package, so that `from natten.x import y` comes here for a missing y."""

    def __init__(self, api: str) -> None:
        from rafters.attention.compat.surface import MODULES  # most programs never need it

        self._api, self._modules, self._of_each_api = api, MODULES[api], MODULES

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, part = fullname.partition(".")
        if top != _NAME:
            return None
        if part in self._modules:
            return ModuleSpec(fullname, self, origin=__file__, is_package=True)
        # An import gets the reason. `importlib.util.find_spec` only asks, and must get None.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(self._refusal(fullname))
        return None

    def exec_module(self, module: ModuleType) -> None:
        part = module.__name__.partition(".")[2]
        names = own() if callable(own := self._modules[part]) else own
        missing = partial(self._missing, module.__name__)
        vars(module).update(names, __all__=list(names), __file__=__file__, __getattr__=missing)
        if part in ("", "version"):
            vars(module)["__version__"] = VERSIONS[self._api]
        if part == "":
            for other, contents in self._modules.items():
                if other and not callable(contents):
                    importlib.import_module(f"{_NAME}.{other}")

    def _missing(self, module: str, name: str) -> NoReturn:
        raise AttributeError(self._refusal(f"{module}.{name}"))

    def _refusal(self, path: str) -> str:
        part = path.partition(".")[2]
        if part in self._modules:
            return f"{path} is a module that must be imported first"
        home, _, name = part.rpartition(".")
        others = [
            f"api={api!r}"
            for api, modules in self._of_each_api.items()
            if part in modules or (not callable(own := modules.get(home, {})) and name in own)
        ]
        hint = f"It is offered under {' and '.join(others)}. " if others else ""
        return (
            f"{path} is not offered by rafters, which stands in for NATTEN {VERSIONS[self._api]} "
            f"here. {hint}See docs/migration.md in rafters"
        )
