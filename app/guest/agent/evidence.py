"""Weighs what the probes see. What could not be read is never taken for idleness."""

from __future__ import annotations

import logging
import subprocess
from collections.abc import Callable, Iterable
from typing import NamedTuple

log = logging.getLogger(__name__)

MISSED_INTERVALS = 3  # After which the hub takes the agent for broken.


class Sign(NamedTuple):
    status: str  # "active" or "awake"
    what: str


# A probe tells what has happened since it was last called, or raises.
Probe = Callable[[], Iterable[Sign]]


class Observer:
    def __init__(self, probes: dict[str, Probe]) -> None:
        self._probes = probes
        self._failures = dict.fromkeys(probes, 0)

    def look(self) -> list[Sign] | None:
        """None if nothing can be said: the hub then keeps the VM, and raises an alert."""
        signs: list[Sign] = []
        for name, probe in self._probes.items():
            try:
                signs += probe()
            except (OSError, ValueError, LookupError, subprocess.SubprocessError) as error:
                if not self._failures[name]:
                    log.error("cannot read %s, so idleness goes unreported: %s", name, error)
                self._failures[name] += 1
                continue
            if self._failures[name]:
                log.info("%s can be read again", name)
            if self._failures[name] >= MISSED_INTERVALS:
                signs.append(Sign("active", f"{name} could not be read for a while"))
            self._failures[name] = 0
        return None if any(self._failures.values()) and status(signs) != "active" else signs


def status(signs: list[Sign]) -> str:
    found = {sign.status for sign in signs}
    return "active" if "active" in found else "awake" if found else "idle"
