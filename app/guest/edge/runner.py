"""Starts at most one run for an id: it is on disk before its command starts or the hub is told.

A delivery that is turned away leaves no trace, so its next attempt is a first one.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
import sqlite3
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from app.guest.edge.command import GRACE, Command, environment, write_inputs
from app.guest.edge.delivery import Callback, Delivery
from app.guest.edge.outcome import INTERRUPTED, RUNNING, Outcome
from app.guest.edge.run import Run
from app.guest.edge.store import Store

log = logging.getLogger(__name__)


class BusyError(Exception):
    pass


@dataclass(frozen=True)
class Options:
    argv: list[str]
    data_dir: Path
    heartbeat: float
    max_runs: int
    files_only: bool


class Runner:
    def __init__(self, options: Options) -> None:
        self._options = options
        options.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        self._store = Store(options.data_dir / "edge.sqlite3")
        self._inputs = options.data_dir / "edge-inputs"
        shutil.rmtree(self._inputs, ignore_errors=True)
        self._live: dict[str, Run] = {}  # Those not yet acknowledged; they overrule the store.
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._pruned_at = 0.0

    def resume(self) -> None:
        """Reports what the last edge could not."""
        with self._changed:
            for task_id, callback, outcome in self._store.unacknowledged():
                self._launch(task_id, callback, outcome)

    def accept(self, delivery: Delivery) -> Outcome:
        with self._changed:
            if run := self._live.get(delivery.id):
                run.callback = delivery.callback
                run.rescued |= delivery.previously_accepted
                return run.outcome
            try:
                return self._store.outcome(delivery.id) or self._admit(delivery)
            except (sqlite3.Error, OSError, RuntimeError) as error:
                log.error("task %s turned away: %s", delivery.id, error)
                raise BusyError(f"the edge cannot record a run: {error}") from None

    def stop(self) -> None:
        """Interrupts every run, and gives each a moment to tell the hub."""
        with self._changed:
            self._stopping.set()
            for run in self._live.values():
                if command := run.command:
                    threading.Thread(target=command.stop, daemon=True).start()
            self._changed.wait_for(lambda: not self._live, GRACE + 3)

    def _admit(self, delivery: Delivery) -> Outcome:
        if self._stopping.is_set():
            raise BusyError("the edge is stopping")
        self._prune()
        if delivery.previously_accepted:  # It may have run, on a disk that is gone.
            self._store.add(delivery.id, delivery.callback)
            return self._launch(delivery.id, delivery.callback, INTERRUPTED)
        if sum(run.outcome is RUNNING for run in self._live.values()) >= self._options.max_runs:
            raise BusyError(f"the edge is full (--max-runs {self._options.max_runs})")
        folder = self._inputs / uuid.uuid4().hex
        try:
            write_inputs(folder, delivery)
            self._store.add(delivery.id, delivery.callback)
        except (sqlite3.Error, OSError):
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return self._launch(delivery.id, delivery.callback, RUNNING, (folder, delivery))

    def _launch(
        self,
        task_id: str,
        callback: Callback,
        outcome: Outcome,
        work: tuple[Path, Delivery] | None = None,
    ) -> Outcome:
        run = Run(task_id, callback, outcome, self._store, self._stopping)
        threading.Thread(target=self._see_through, args=(run, work), daemon=True).start()
        self._live[task_id] = run
        return outcome

    def _see_through(self, run: Run, work: tuple[Path, Delivery] | None) -> None:
        options = self._options
        try:
            if work:
                folder, delivery = work
                run.outcome = run.execute(
                    lambda: Command(
                        options.argv, folder, environment(folder, delivery, options.files_only)
                    ),
                    options.heartbeat,
                )
                shutil.rmtree(folder, ignore_errors=True)
            run.report()
        finally:
            with self._changed:
                del self._live[run.id]
                self._changed.notify_all()

    def _prune(self) -> None:
        # Only here, where a signed timestamp has just vouched for this machine's clock.
        if (now := time.time()) - self._pruned_at > 3600:
            self._pruned_at = now
            with contextlib.suppress(sqlite3.Error):
                self._store.prune(now)
