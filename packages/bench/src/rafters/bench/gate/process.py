"""A running `worker.py`, seen from the gate."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, Self

_SCRIPT = Path(__file__).with_name("worker.py")


class WorkerError(RuntimeError):
    """The process died or hung."""


class Worker:
    """Imports `rafters` from `folder`. Leaving its context ends it, and all that it started."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._timeout = timeout
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._log.closed:
            self._kill()
            self._process.communicate()  # closes the pipes and waits
            self._log.close()

    def fileno(self) -> int:
        """For `select`: it is readable once there is a reply, or the process has ended."""
        assert self._process.stdout
        return self._process.stdout.fileno()

    def ask(self, request: str, *arguments: object) -> Any:
        self.send(request, *arguments)
        return self.receive()

    def send(self, request: str, *arguments: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why
            self._process.stdin.write(json.dumps([request, arguments]).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        hung = threading.Event()

        def give_up() -> None:
            hung.set()
            self._kill()

        watchdog = threading.Timer(self._timeout, give_up)
        watchdog.start()
        try:
            if (line := self._process.stdout.readline()).endswith(b"\n"):
                return json.loads(line)
            code = self._process.wait()
        finally:
            watchdog.cancel()
        if hung.is_set():
            raise WorkerError(f"no result within {self._timeout:g} s")
        if code < 0:
            raise WorkerError(f"the process died: {signal.strsignal(-code)}")
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise WorkerError(last_line or f"the process exited with {code}")

    def _kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
