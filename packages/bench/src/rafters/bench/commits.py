"""Reads commits of the git repository that holds the working directory. Never writes to it."""

import io
import re
import subprocess
import tarfile

_SOURCE = re.compile(r"packages/[^/]+/src/rafters/(.+)")


class GitError(RuntimeError):
    """A revision or the repository cannot be read."""


def resolve(revision: str) -> str:
    """The full hash of a commit."""
    _git("rev-parse", "--git-dir")  # outside a repository, say that instead
    try:
        return _text("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except GitError:
        is_shallow = _text("rev-parse", "--is-shallow-repository").strip() == "true"
        hint = "; the clone is shallow, so try `git fetch --unshallow`" * is_shallow
        raise GitError(f"{revision!r} is not a commit of this repository{hint}") from None


def first_parents(revision: str, count: int) -> list[str]:
    """A commit and those before it on its branch, newest first."""
    return _text("rev-list", "--first-parent", f"--max-count={count}", resolve(revision)).split()


def changed_files(old: str, new: str) -> list[str]:
    """Paths from the repository's root. A renamed file gives both of its paths."""
    return _entries("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new, "--")


def uncommitted_files(commit: str) -> list[str]:
    """What the working tree changes on top of `commit`; nothing if another one is checked out."""
    try:
        status = _entries("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
        return [entry[3:] for entry in status] if resolve("HEAD") == commit else []
    except GitError:  # a bare repository
        return []


def messages(old: str, new: str) -> dict[str, str]:
    """By hash, of the commits that `new` has and `old` lacks."""
    log = _entries("log", "-z", "--no-show-signature", "--format=%H%n%B", f"{old}..{new}", "--")
    return dict(entry.partition("\n")[::2] for entry in log)


def installed_path(path: str) -> str | None:
    """Where a file of the repository lies below `rafters`; None if it is not installed."""
    return match[1] if (match := _SOURCE.fullmatch(path)) else None


def sources(commit: str) -> dict[str, bytes]:
    """The files that installing a commit would give, by `installed_path`."""
    git_dir = _text("rev-parse", "--absolute-git-dir").strip()  # else: only the current folder
    archive = _git("-C", git_dir, "-c", "core.autocrlf=false", "archive", "--format=tar", commit)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {
            path: file.read()
            for member in tar
            if (path := installed_path(member.name)) and (file := tar.extractfile(member))
        }


def _entries(*arguments: str) -> list[str]:
    return [entry for entry in _text(*arguments).split("\0") if entry]


def _text(*arguments: str) -> str:
    return _git(*arguments).decode(errors="replace")


def _git(*arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], capture_output=True)
    except FileNotFoundError:
        raise GitError("git is not installed") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip().removeprefix("fatal: "))
    return done.stdout
