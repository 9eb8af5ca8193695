"""A throwaway git repository that holds this checkout's sources."""

import shutil

from harness import ROOT, run

_SOURCES = ("packages", "asv_benches", "asv.conf.json", "pyproject.toml", "README.md", "LICENSE")


def new_repository(folder):
    folder.mkdir()
    for name in _SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)
    run("git", "init", "--initial-branch=main", cwd=folder)
    commit(folder)
    return folder


def commit(folder):
    """Returns the new commit's hash."""
    run("git", "add", *_SOURCES, cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Change", cwd=folder)
    return run("git", "rev-parse", "HEAD", cwd=folder).strip()
