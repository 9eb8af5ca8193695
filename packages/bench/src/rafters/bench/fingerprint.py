"""The hash that ties a saved run to the code that it measured."""

import hashlib
from collections.abc import Mapping

SUFFIXES = (".py", ".cu", ".cuh")


def is_measured(name: str) -> bool:
    """Whether a file, by its path below `rafters`, is outside the package that measures."""
    return not name.startswith("bench/")


def fingerprint(files: Mapping[str, bytes]) -> str:
    """Of every package but this one. `files` are named by their path below `rafters`."""
    digest = hashlib.sha256()
    for name in sorted(files):
        if name.endswith(SUFFIXES) and is_measured(name):
            digest.update(name.encode() + b"\0" + files[name] + b"\0")
    return digest.hexdigest()
