"""Measures the two sides in turns, each round in a fresh process."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.gate.rule import Key, Reading, Rounds

_MAX_CRASHES = 3  # in one round; each costs a new process, and a hang costs the timeout


@dataclass(frozen=True)
class Side:
    name: str
    folder: Path
    """It holds a `rafters` package."""
    trusted: set[Key] = field(default_factory=set)
    """The cases whose results need no further check."""


@dataclass(frozen=True)
class Sides:
    base: Side
    head: Side
    timeout: float
    tell: Callable[[str], None]

    def measure(self, keys: Sequence[Key], rounds: int) -> dict[Key, Rounds]:
        taken = {key: Rounds([], []) for key in keys}
        turns = [(i, side) for i in range(rounds) for side in (self.base, self.head)]
        with contextlib.ExitStack() as stack:
            # All import torch at once, which takes seconds, and are idle before any is timed.
            workers = [stack.enter_context(self._start(side)) for _, side in turns]
            for worker in workers:
                worker.send("ping")
            _await(workers)
            for (i, side), worker in zip(turns, workers, strict=True):
                self.tell(f"measuring {len(keys)} cases on {side.name}, round {i + 1} of {rounds}")
                so_far = {k: taken[k].head if side is self.head else taken[k].base for k in keys}
                sound = [key for key in keys if not any(m.is_fault for m in so_far[key])]
                for key, reading in self._round(side, worker, sound).items():
                    so_far[key].append(reading)
        return taken

    def _start(self, side: Side) -> Worker:
        return Worker(side.folder, self.timeout)

    def _round(self, side: Side, worker: Worker, keys: Sequence[Key]) -> dict[Key, Reading]:
        """Ends the worker. A crash is charged to its case, and a new process goes on."""
        results, crashes = {}, 0
        try:
            for key in keys:
                try:
                    results[key] = _parse(worker.ask("measure", *key, key not in side.trusted))
                except WorkerError as error:
                    results[key] = Reading(key.implementation, "failed", str(error))
                    crashes += 1
                    if crashes == _MAX_CRASHES:
                        break
                    worker.close()
                    worker = self._start(side)
        finally:
            worker.close()
        return results


def _await(workers: Sequence[Worker]) -> None:
    for worker in workers:
        with contextlib.suppress(WorkerError):  # measuring will meet the cause, and report it
            worker.receive()


def _parse(reply: dict[str, Any]) -> Reading:
    """The base may be newer than this release, and know more fields."""
    return Reading(**{f.name: reply[f.name] for f in fields(Reading) if f.name in reply})
