"""Which suites a change can affect."""

import posixpath
from collections.abc import Iterable, Mapping

from rafters.bench.commits import installed_path
from rafters.bench.fingerprint import is_measured


def measured_files(paths: Iterable[str]) -> list[str]:
    """Those that the sides do not share, as installed. They share the libraries and the bench."""
    return [name for name in map(installed_path, paths) if name and is_measured(name)]


def benchmark_files(paths: Iterable[str]) -> list[str]:
    """Those of the package that measures, as installed."""
    return [name for name in map(installed_path, paths) if name and not is_measured(name)]


def benchmarked(files: Iterable[str], suites: Iterable[str]) -> list[str]:
    """A file of the benchmarks belongs to the suite whose folder holds it, or else to all."""
    return affected(files, {suite: f"rafters.bench.suites.{suite}" for suite in suites})


def affected(files: Iterable[str], packages: Mapping[str, str]) -> list[str]:
    """A file belongs to the suites whose package is nearest to it. So `core` belongs to all."""
    chosen: set[str] = set()
    for file in files:
        shared = {
            suite: posixpath.commonpath([f"rafters/{file}", package.replace(".", "/")]).count("/")
            for suite, package in packages.items()
        }
        chosen |= {suite for suite, depth in shared.items() if depth == max(shared.values())}
    return [suite for suite in packages if suite in chosen]
