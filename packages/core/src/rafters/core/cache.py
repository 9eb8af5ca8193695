"""The disk cache of compiled kernels. No failure here costs more than a recompile."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

# cuda.core's cache deletes files below the folder that it is given, and `cache_dir()` may be a
# folder that the user shares with other things.
_OWN_SUBFOLDER = "rafters-cubins"
_MAX_BYTES = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger("rafters")


def cache_dir() -> Path:
    """`$RAFTERS_CACHE_DIR`, or `rafters` in the user's cache folder."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("RAFTERS_CACHE_DIR") or os.path.join(caches, "rafters")
    # Unlike Path.expanduser, this does not raise for a user who has no home.
    return Path(os.path.expanduser(chosen))


def cached(key: bytes, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built and stored first if they are missing or damaged."""
    from cuda.core.utils import FileStreamProgramCache

    folder = cache_dir() / _OWN_SUBFOLDER
    with contextlib.suppress(OSError, KeyError):
        entry: bytes = FileStreamProgramCache(folder)[key]
        payload = entry[:-_DIGEST_BYTES]
        if entry == _sealed(key, payload):
            return payload
    payload = build()
    try:
        FileStreamProgramCache(folder, max_size_bytes=_MAX_BYTES)[key] = _sealed(key, payload)
    except OSError as error:
        _log.info("cannot write to the kernel cache: %s", error)
    return payload


def _sealed(key: bytes, payload: bytes) -> bytes:
    """The driver runs a cubin with flipped bits, so each entry ends in a checksum."""
    return payload + hashlib.sha256(key + payload).digest()
