"""The disk cache of compiled kernels: a file for each, which anyone may copy or read."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

# `cache_dir()` may be a folder that the user shares with other things.
_OWN_SUBFOLDER = "rafters-cubins"
_MAX_BYTES = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    """`$RAFTERS_CACHE_DIR`, or `rafters` in the user's cache folder."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("RAFTERS_CACHE_DIR") or os.path.join(caches, "rafters")
    # Unlike Path.expanduser, this does not raise for a user who has no home.
    return Path(os.path.expanduser(chosen))


def load(key: bytes) -> bytes | None:
    """None if the entry is missing, unreadable or damaged."""
    with contextlib.suppress(OSError):
        entry = _file(key).read_bytes()
        if entry == _sealed(key, payload := entry[:-_DIGEST_BYTES]):
            return payload
    return None


def store(key: bytes, payload: bytes) -> None:
    """Raises OSError. A full cache loses the entries that were used longest ago."""
    file, draft = _file(key), _file(uuid.uuid4().bytes)
    file.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(_sealed(key, payload))
    draft.replace(file)
    with contextlib.suppress(OSError):  # another process is evicting too, or owns the file
        entries = [(other, other.stat()) for other in file.parent.glob("*.cubin")]
        room = _MAX_BYTES
        for other, status in sorted(entries, key=lambda entry: -entry[1].st_atime):
            if (room := room - status.st_size) < 0 and other != file:
                other.unlink()


def _file(key: bytes) -> Path:
    return cache_dir() / _OWN_SUBFOLDER / f"{key.hex()}.cubin"


def _sealed(key: bytes, payload: bytes) -> bytes:
    """The driver runs a cubin with flipped bits, so each entry ends in a checksum."""
    return payload + hashlib.sha256(key + payload).digest()
