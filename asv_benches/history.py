"""Calls `asv run` so that results join the history of a device's model, whatever the host."""

import re
import tempfile
from pathlib import Path
from typing import Any

from asv.commands.run import Run
from asv.config import Config
from asv.machine import MachineCollection
from asv.plugin_manager import plugin_manager
from asv.repo import get_repo
from asv.results import iter_results_for_machine
from asv.util import load_json


def machine_of(device: str) -> str:
    return re.sub(r"\W+", "-", device).strip("-")


def configuration() -> Any:
    conf = Config.load()
    for plugin in conf.plugins:
        plugin_manager.import_plugin(plugin)
    return conf


def unrecorded(conf: Any, machine: str) -> list[str]:
    """The commits of main that lack a result, back to the oldest that has one. Newest first."""
    recorded = {r.commit_hash for r in iter_results_for_machine(conf.results_dir, machine)}
    commits: list[str] = get_repo(conf).get_branch_commits(conf.branches[0])
    oldest = max((i for i, commit in enumerate(commits) if commit in recorded), default=0)
    return [commit for commit in commits[: oldest + 1] if commit not in recorded]


def run(conf: Any, machine: str, commits: list[str], **options: Any) -> int:
    """Returns asv's exit code."""
    # asv starts a new line whenever a fact about the machine changes, such as its kernel's
    # version, and sees no step between two lines. So a new machine gets a name and nothing else.
    stored = Path(conf.results_dir, machine, "machine.json")
    facts = load_json(stored, MachineCollection.api_version) if stored.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "machines.json"))
        MachineCollection.save(machine, {**facts, "machine": machine}, file)
        code: int | None = Run.run(
            conf, commits, machine=machine, _machine_file=file, show_stderr=True, **options
        )
    return code or 0
