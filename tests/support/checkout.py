"""A throwaway git repository that holds this checkout's sources."""

import shutil
import sys

from harness import ROOT, run

_SOURCES = ("packages", "asv_benches", "asv.conf.json", "pyproject.toml", "README.md", "LICENSE")

SOFTMAX = "packages/softmax/src/rafters/softmax"
BENCH = "packages/bench/src/rafters/bench"

_FEWER_ROUNDS = """
import runpy
from rafters.bench.gate import rule
rule.SCREENING_ROUNDS = rule.DECIDING_ROUNDS = 1
runpy.run_module("rafters", run_name="__main__")
"""
GATE = (sys.executable, "-c", _FEWER_ROUNDS, "gate")
"""Each round imports torch twice. `test_gate_rule.py` tests the rule with its real rounds."""


def new_repository(folder):
    folder.mkdir()
    for name in _SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)
    git(folder, "init", "--initial-branch=main")
    commit(folder)
    return folder


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return run("git", *identity, "-c", "commit.gpgsign=false", *arguments, cwd=folder).strip()


def commit(folder, message="Change"):
    """Returns the new commit's hash."""
    git(folder, "add", *_SOURCES)
    git(folder, "commit", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def append(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as stream:
        stream.write(text)


def substitute(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def snapshot(folder):
    """Every file's content, to show that a command changed none."""
    files = (file for file in folder.rglob("*") if "__pycache__" not in file.parts)
    return {file: file.read_bytes() for file in files if file.is_file()}
