"""Celery's prefork pool, mended to survive a child's death just before a broker outage."""

from typing import Any

from celery.concurrency.asynpool import AsynPool
from celery.concurrency.prefork import TaskPool
from celery.worker.consumer import Gossip, Mingle


class Pool(AsynPool):
    def _track_child_process(self, proc: Any, hub: Any) -> None:
        """A reconnect watches every child again, and would crash on one that awaits reaping."""
        if getattr(proc, "_sentinel_poll", True) is not None:
            super()._track_child_process(proc, hub)  # type: ignore[misc]


def install() -> None:
    TaskPool.Pool = Pool
    # Workers have nothing to tell each other, and mingling adds a second to every reconnect.
    Gossip.compatible_transports = Mingle.compatible_transports = set()
