"""Writes a run's file without harm to what was there."""

import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path


def check_folder(folder: Path) -> None:
    """Creates it, and raises the OSError that writing a new file there would."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def check_file(path: Path) -> None:
    """Raises the OSError that `replace` would, as far as it can be foreseen."""
    if not _is_stream(path):
        check_folder(path.resolve().parent)
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def replace(path: Path, text: str) -> None:
    """Whole or not at all. A link stays a link, and a file keeps its permissions."""
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".rafters-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which a rename would destroy."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False
