"""Keeps asv's results on the branch asv-results of origin. Leaves the checkout and index alone.

Needs only git and the standard library, so the job that may push installs nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BRANCH = "asv-results"
_REMOTE_BRANCH = f"refs/remotes/origin/{BRANCH}"
_ATTEMPTS = 3


def restore(folder: Path) -> None:
    """Copies the branch, as last fetched, over the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    if tip := _tip():
        with tempfile.TemporaryDirectory() as scratch:
            _git_on(folder, scratch, "read-tree", tip)
            _git_on(folder, scratch, "checkout-index", "--all", "--force")


def store(folder: Path) -> None:
    """Pushes the folder's files on top of the branch. Never deletes one."""
    _require_results(folder)
    for attempts_left in reversed(range(_ATTEMPTS)):
        if _git("ls-remote", "--heads", "origin", f"refs/heads/{BRANCH}"):
            _git("fetch", "--quiet", "origin", f"+refs/heads/{BRANCH}:{_REMOTE_BRANCH}")
        if not (commit := _commit(folder, _tip())):
            return
        try:
            _git("push", "--quiet", "origin", f"{commit}:refs/heads/{BRANCH}")
            return
        except subprocess.CalledProcessError:  # somebody may have pushed meanwhile
            if not attempts_left:
                raise


def _require_results(folder: Path) -> None:
    """They come from a less trusted machine, and a damaged file must not replace a sound one."""
    if not (folder / "benchmarks.json").is_file():
        raise ValueError(f"{folder} holds no asv results")
    for file in folder.rglob("*"):
        if file.is_symlink() or (file.is_file() and file.suffix != ".json"):
            raise ValueError(f"{file} is not an asv result")
        if file.is_file():
            try:
                json.loads(file.read_bytes())
            except ValueError as error:
                raise ValueError(f"{file} is damaged: {error}") from None


def _commit(folder: Path, parent: str) -> str | None:
    """None if nothing would change."""
    with tempfile.TemporaryDirectory() as scratch:
        _git_on(folder, scratch, "read-tree", parent or "--empty")
        _git_on(folder, scratch, "add", "--force", "--ignore-removal", ".")
        tree = _git_on(folder, scratch, "write-tree")
    if parent and tree == _git("rev-parse", f"{parent}^{{tree}}"):
        return None
    identity = ("-c", "user.name=asv", "-c", "user.email=asv@example.invalid")
    parents = ("-p", parent) if parent else ()
    return _git(*identity, "commit-tree", *parents, "-m", "Add asv results", tree)


def _tip() -> str:
    """Empty if the branch does not exist yet."""
    return _git("for-each-ref", "--format=%(objectname)", _REMOTE_BRANCH)


def _git_on(folder: Path, scratch: str, *arguments: str) -> str:
    """With `folder` as the working tree, and an index in `scratch`."""
    return _git(
        "-C",
        str(folder),
        *arguments,
        GIT_DIR=_git("rev-parse", "--absolute-git-dir"),
        GIT_WORK_TREE=".",
        GIT_INDEX_FILE=f"{scratch}/index",
    )


def _git(*arguments: str, **variables: str) -> str:
    output = subprocess.check_output(["git", *arguments], env=os.environ | variables, text=True)
    return output.strip()


if __name__ == "__main__":
    actions = {"restore": restore, "store": store}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(".asv/results"))
    options = parser.parse_args()
    try:
        actions[options.action](options.folder)
    except (OSError, ValueError, subprocess.CalledProcessError) as problem:
        sys.exit(f"results_branch: {problem}")
