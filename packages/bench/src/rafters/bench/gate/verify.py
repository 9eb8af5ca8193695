"""Compiles and checks all cases in parallel. Left to the rounds, that would take far longer."""

import contextlib
import os
import select
from collections.abc import Mapping
from pathlib import Path

from rafters.bench.gate.process import Worker, WorkerError
from rafters.bench.gate.rule import Key

_MAX_WORKERS = 14
_CONTEXT_BYTES = 1 << 30


def verified(folder: Path, traffic: Mapping[Key, int], free_bytes: int, timeout: float) -> set[Key]:
    """The cases that gave a right result. `traffic` holds each one's `Workload.bytes`.

    Nothing is charged to the others here: a neighbour may have taken their memory.
    """
    count = min(_MAX_WORKERS, len(traffic), os.cpu_count() or 1)
    # A check holds several float64 copies of a workload, but takes a huge one in slices.
    needs = {key: min(6 * size, size + (16 << 30)) for key, size in traffic.items()}
    waiting = sorted(needs, key=needs.__getitem__, reverse=True)
    running: dict[Worker, Key] = {}
    right = set()
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(Worker(folder, timeout)) for _ in range(count)]
        while running or (idle and waiting):
            room = free_bytes - count * _CONTEXT_BYTES - sum(needs[k] for k in running.values())
            key = next((k for k in waiting if needs[k] <= room or not running), None)
            if idle and key:
                waiting.remove(key)
                running[worker := idle.pop()] = key
                worker.send("verify", *key)
                continue
            ready, _, _ = select.select(list(running), [], [], timeout)
            if not ready:  # all hang
                break
            for worker in ready:
                key = running.pop(worker)
                with contextlib.suppress(WorkerError):
                    if worker.receive():
                        right.add(key)
                    idle.append(worker)
    return right
