"""One run of the command, in a process group that outlives neither the run nor the edge.

Output is held in bounded memory, so neither a flood nor a full disk can harm a run.
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import signal
import subprocess
import threading
import time
from pathlib import Path

from app.guest.edge import outcome
from app.guest.edge.delivery import Delivery

GRACE = 2  # Seconds to obey SIGTERM, and for output to drain after the command exits.
_MAX_VARIABLE = 128 * 1024  # Linux's limit on NAME=value and its closing NUL.

# The shell's stdin is a pipe that the edge holds and never writes to. It closes however the edge
# dies, and a watcher left in the group then kills the group. The shell becomes the command.
_TETHER = """exec 3<&0
(trap '' HUP INT TERM; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 &)
prompt=$1; shift; exec "$@" <"$prompt" 3<&-"""


def write_inputs(folder: Path, delivery: Delivery) -> None:
    folder.parent.mkdir(0o700, exist_ok=True)
    folder.mkdir(0o700)
    for name, value in {"prompt": delivery.prompt, **delivery.context}.items():
        (folder / name).write_bytes(value)


def environment(folder: Path, delivery: Delivery, files_only: bool) -> dict[bytes, bytes]:
    """Raises ValueError rather than let a command start with part of its context."""
    given = {f"{name}_FILE": bytes(folder / name) for name in delivery.context}
    for name, value in ({} if files_only else delivery.context).items():
        if len(name) + len(value) + 2 > _MAX_VARIABLE or b"\0" in value:
            raise ValueError(
                f"{name} ({len(value)} bytes) does not fit in an environment variable: "
                f"have the command read {name}_FILE, and start the edge with --files-only"
            )
        given[name] = value
    inherited = {k: v for k, v in os.environb.items() if not k.startswith(b"EBBTIDE_")}
    return inherited | {name.encode(): value for name, value in (given | delivery.names).items()}


class Command:
    def __init__(self, argv: list[str], folder: Path, env: dict[bytes, bytes]) -> None:
        self._stdout, self._stdout_size, self._stderr = bytearray(), 0, b""
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "ebbtide", str(folder / "prompt"), *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            start_new_session=True,
        )
        self.ended = threading.Event()
        self.stopped = False
        try:
            threading.Thread(target=self._attend, daemon=True).start()
        except RuntimeError:
            self._clear_up()
            raise

    def progress(self) -> dict[str, int]:
        elapsed = round(time.monotonic() - self._started)
        return {"elapsed_seconds": elapsed, "stdout_bytes": self._stdout_size}

    def outcome(self) -> outcome.Outcome:
        status = self._process.returncode
        return outcome.of_exit(status, bytes(self._stdout), self._stdout_size, self._stderr)

    def stop(self) -> None:
        self.stopped = self.stopped or not self.ended.is_set()
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal(number)
            self.ended.wait(GRACE)

    def _signal(self, number: int) -> None:
        if not self.ended.is_set():  # Afterwards the group's id may be somebody else's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _attend(self) -> None:
        assert self._process.stdout and self._process.stderr
        with selectors.PollSelector() as pipes:
            pipes.register(self._process.stdout, selectors.EVENT_READ, self._take_stdout)
            pipes.register(self._process.stderr, selectors.EVENT_READ, self._take_stderr)
            patience = math.inf
            while pipes.get_map() and patience > 0:
                began = time.monotonic()
                for key, _ in pipes.select(0.2):
                    if chunk := os.read(key.fd, 1 << 20):
                        key.data(chunk)
                    else:
                        pipes.unregister(key.fd)
                # A background child may hold the pipes for ever. Time asleep does not count.
                if self._process.poll() is not None:
                    patience = min(patience, GRACE) - min(time.monotonic() - began, 0.2)
        self._process.wait()
        self._clear_up()

    def _take_stdout(self, chunk: bytes) -> None:
        self._stdout_size += len(chunk)
        if len(self._stdout) <= outcome.MAX_RESULT:
            self._stdout += chunk

    def _take_stderr(self, chunk: bytes) -> None:
        self._stderr = (self._stderr + chunk)[-4 * outcome.MAX_REASON :]

    def _clear_up(self) -> None:
        with self._process:
            self._signal(signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:  # As a container's first process, the edge inherits the group's orphans.
                os.waitpid(-self._process.pid, 0)
        self.ended.set()
