"""Celery's in-memory scheduler: there is nothing to lose, and no file."""

from typing import Any

from celery import beat


class Scheduler(beat.Scheduler):
    def adjust(self, n: Any, drift: float = 0) -> Any:
        """Celery wakes 10 ms early and spins until the tick is due, which is 1% of a core."""
        return n
