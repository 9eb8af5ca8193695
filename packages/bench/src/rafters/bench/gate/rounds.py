"""Measures the two sides in turns, each round in a fresh process."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.gate.rule import Key, Reading, Rounds

_MAX_CRASHES = 3  # in one round; each costs a new process, and a hang costs the timeout
_MAX_COMPILERS = 6  # for each side; each holds a workload's inputs on the GPU


@dataclass(frozen=True)
class Sides:
    """Two folders, each of which holds a `rafters` package."""

    base: Path
    head: Path
    timeout: float
    tell: Callable[[str], None]

    def compile_kernels(self, keys: Sequence[Key]) -> None:
        """In parallel. Left to the first round, this would take most of the gate's time."""
        self.tell("compiling")
        count = min(_MAX_COMPILERS, len(keys), (os.cpu_count() or 1) // 2)
        with contextlib.ExitStack() as stack:
            workers = []
            # The sides share most kernels. From opposite ends, each compiles half of those.
            for folder, ordered in ((self.base, keys), (self.head, keys[::-1])):
                for i in range(count):
                    workers.append(stack.enter_context(Worker(folder, self.timeout)))
                    workers[-1].send("compile_kernels", ordered[i::count])
            _await(workers)

    def measure(self, keys: Sequence[Key], rounds: int) -> dict[Key, Rounds]:
        taken = {key: Rounds([], []) for key in keys}
        turns = [(i, side) for i in range(rounds) for side in ("base", "head")]
        with contextlib.ExitStack() as stack:
            # All import torch at once, which takes seconds, and are idle before any is timed.
            workers = [stack.enter_context(self._start(side)) for _, side in turns]
            for worker in workers:
                worker.send("ping")
            _await(workers)
            for (i, side), worker in zip(turns, workers, strict=True):
                self.tell(f"measuring {len(keys)} cases on the {side}, round {i + 1} of {rounds}")
                so_far: dict[Key, list[Reading]] = {k: getattr(taken[k], side) for k in keys}
                sound = [key for key in keys if not any(m.is_fault for m in so_far[key])]
                for key, reading in self._round(side, worker, sound).items():
                    so_far[key].append(reading)
        return taken

    def _start(self, side: str) -> Worker:
        return Worker(getattr(self, side), self.timeout)

    def _round(self, side: str, worker: Worker, keys: Sequence[Key]) -> dict[Key, Reading]:
        """Ends the worker. A crash is charged to its case, and a new process goes on."""
        results, crashes = {}, 0
        try:
            for key in keys:
                try:
                    results[key] = _parse(worker.ask("measure", *key))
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
