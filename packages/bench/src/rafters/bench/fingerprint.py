"""The hashes that tie a saved run to the code that it measured."""

import hashlib
import posixpath
from collections.abc import Mapping

from rafters.bench.suites import package_of

SUFFIXES = (".py", ".cu", ".cuh", ".toml")


def is_measured(name: str) -> bool:
    """Whether a file, by its path below `rafters`, is outside the package that measures."""
    return not name.startswith("bench/")


def fingerprint(files: Mapping[str, bytes], suite: str | None = None) -> str:
    """Of every package but this one, or of a suite's own package and `core`.

    `files` are named by their path below `rafters`.
    """
    digest = hashlib.sha256()
    for name in sorted(files):
        if name.endswith(SUFFIXES) and (_belongs(name, suite) if suite else is_measured(name)):
            digest.update(name.encode() + b"\0" + files[name] + b"\0")
    return digest.hexdigest()


def _belongs(name: str, suite: str) -> bool:
    """The files of an enclosing package, such as `linalg/__init__.py`, count too."""
    own = "/".join(package_of(suite).split(".")[1:]) + "/"
    return name.startswith(("core/", own)) or own.startswith(posixpath.dirname(name) + "/")
