"""A child process that cannot outlive its parent, even one that is killed with SIGKILL.

Each child has a process group of its own, led by a *tether*: a shell that waits on a pipe from
this process. However this process ends, the pipe closes and the tether ends the group.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from app.core.errors import Unavailable

MAX_LOG_BYTES = 10 * 2**20

_WAIT_FOR_PARENT = "trap '' HUP INT TERM; read _"
_END_GROUP = 'kill -s "$1" 0; kill -s CONT 0; sleep 3; kill -s KILL 0'


class Child:
    """Can be started again once it has ended. `options` go to `subprocess.Popen`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        logs: Path,
        *,
        stop_signal: signal.Signals = signal.SIGTERM,
        locks: Sequence[int] = (),
        **options: Any,
    ) -> None:
        self.name = name
        self.log = logs / f"{name}.log"
        self._command = command
        self._stop_signal = stop_signal
        self._locks = locks  # Stay held until the group has ended.
        self._options = options
        self._asked_to_stop = False
        self._tether: subprocess.Popen[bytes] | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self._process, f"{self.name} was never started"
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    @property
    def running(self) -> bool:
        return self._process is not None and self.exit_code is None

    def start(self) -> None:
        self.kill()
        self._asked_to_stop = False
        stop = self._stop_signal.name.removeprefix("SIG")
        self._tether = _tether(_END_GROUP, stop, locks=self._locks)
        self.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.log, "ab", opener=private) as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._tether.pid,
                **self._options,
            )

    def wait_until(self, ready: Callable[[], object], limit: float = 120) -> None:
        deadline = time.monotonic() + limit
        while not ready():
            if not self.running or time.monotonic() > deadline:
                raise Unavailable(f"{self.name} did not start: {self.last_words()}")
            time.sleep(0.05)

    def wait(self, limit: float | None = None) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(limit)

    def ask_to_stop(self) -> None:
        if self._process and not self._asked_to_stop:  # A second signal would mean "at once".
            self._asked_to_stop = True
            self._process.send_signal(self._stop_signal)
            self._process.send_signal(signal.SIGCONT)

    def stop(self, patience: float = 20) -> None:
        try:
            self.ask_to_stop()
            self.wait(patience)
        finally:
            self.kill()

    def signal_group(self, number: signal.Signals) -> None:
        """Signals the child and what it forked, as SIGSTOP and SIGCONT need."""
        if self._tether:
            os.killpg(self._tether.pid, number)
            self._tether.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        if self._tether:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._tether.pid, signal.SIGKILL)
            self._tether.communicate()
            self._tether = None
        self.wait()

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines() or ["no output"]
        causes = [line for line in lines[-3:] if "FATAL" in line or "error:" in line]
        return f"{(causes or lines)[-1][:300]} (see {self.log})"

    def trim_log(self) -> None:
        """Keeps one older file. The child appends, so it carries on at the new end."""
        with contextlib.suppress(OSError):  # A deleted log or a full disk must not stop anything.
            if self.log.stat().st_size > MAX_LOG_BYTES:
                try:
                    shutil.copy(self.log, f"{self.log}.1")
                finally:
                    os.truncate(self.log, 0)


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def write_private(path: Path, text: str) -> None:
    """Replaces the file whole, so that neither a reader nor a crash finds half of it."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as draft:
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)


@contextlib.contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A private temporary folder, removed even if this process is killed."""
    folder = tempfile.mkdtemp(prefix=prefix)
    tether = _tether('sleep 4; rm -rf -- "$1"', folder)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        tether.kill()
        tether.communicate()


def _tether(script: str, argument: str, locks: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", f"{_WAIT_FOR_PARENT}; {script}", "ebbtide-tether", argument],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
        pass_fds=locks,
    )
