"""People and programs: typing, open sessions, named processes and touched files.

Times are compared with their last reading, never with the clock, which jumps when a VM wakes.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from app.guest.agent.evidence import Sign

_PTS_MAJORS = range(136, 144)
_MULTIPLEXERS = ("tmux", "screen", "zellij")


class Process(NamedTuple):
    name: str
    parent: int
    session: int
    terminal: int


class Typing:
    """Linux moves a terminal's access time when input is read; output moves only its mtime."""

    def __init__(self, root: Path) -> None:
        self._dev = root / "dev"
        self._last: dict[str, int] | None = None

    def __call__(self) -> Iterator[Sign]:
        now = {}
        pseudo = [path for path in (self._dev / "pts").iterdir() if path.name.isdecimal()]
        for path in (*pseudo, *self._dev.glob("tty?*"), *self._dev.glob("hvc*")):
            with contextlib.suppress(FileNotFoundError):  # Closed meanwhile.
                now[str(path.relative_to(self._dev))] = path.stat().st_atime_ns
        last, self._last = now if self._last is None else self._last, now
        for name in now:
            if name not in last:
                yield Sign("active", f"terminal opened: {name}")
            elif now[name] != last[name]:
                yield Sign("active", f"terminal input: {name}")


class TouchedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: int | None = None

    def __call__(self) -> Iterator[Sign]:
        try:
            now = self._path.stat().st_ctime_ns
        except FileNotFoundError:
            now = 0
        last, self._last = self._last, now
        if now and last not in (None, now):
            yield Sign("active", f"file touched: {self._path}")


def sessions(root: Path) -> Iterator[Sign]:
    """A detached tmux pane, or the terminal of `docker run -t`, has nobody at it."""
    table = _processes(root)
    for pid, process in table.items():
        if process.name.startswith("sshd"):
            if b"@notty" in b" ".join(_arguments(root, pid)):  # Editors connect this way.
                yield Sign("awake", "open session: ssh")
        elif pid == process.session != 1 and os.major(process.terminal) in _PTS_MAJORS:
            parent = table.get(process.parent)
            if not (parent and parent.name.lower().startswith(_MULTIPLEXERS)):
                yield Sign("awake", f"open session: pts/{os.minor(process.terminal)}")


def named_processes(root: Path, names: list[str]) -> Iterator[Sign]:
    for pid, process in _processes(root).items():
        if pid != os.getpid():
            # A script's name follows its interpreter and that interpreter's flags.
            words = [word for word in _arguments(root, pid) if not word.startswith(b"-")][:2]
            known_as = {process.name, *(os.fsdecode(word).rpartition("/")[2] for word in words)}
            yield from (Sign("active", f"process: {name}") for name in names if name in known_as)


def _processes(root: Path) -> dict[int, Process]:
    table = {}
    for entry in (root / "proc").iterdir():
        if entry.name.isdecimal() and (stat := _read_if_alive(entry / "stat")):
            name, _, rest = stat.partition(b"(")[2].rpartition(b")")
            state, parent, _, session, terminal = rest.split(maxsplit=5)[:5]
            if state != b"Z":
                numbers = int(parent), int(session), int(terminal) & 0xFFFFFFFF
                table[int(entry.name)] = Process(os.fsdecode(name), *numbers)
    if 1 not in table:
        raise PermissionError("/proc hides other users' processes: run the agent as root")
    return table


def _arguments(root: Path, pid: int) -> list[bytes]:
    return _read_if_alive(root / f"proc/{pid}/cmdline").split(b"\0")


def _read_if_alive(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""
