"""One task's life on the edge: ask the hub, run the command, report until acknowledged."""

from __future__ import annotations

import logging
import sqlite3
import threading
import time
from collections.abc import Callable

from app.guest import hub
from app.guest.edge.command import Command
from app.guest.edge.delivery import Callback
from app.guest.edge.outcome import ABANDONED, FORGOTTEN, INTERRUPTED, Outcome, failed, refused
from app.guest.edge.store import Store

log = logging.getLogger(__name__)

PATIENCE = 60  # Seconds of failing first heartbeats before a rescue is taken as proof.


class Run:
    def __init__(
        self,
        task_id: str,
        callback: Callback,
        outcome: Outcome,
        store: Store,
        stopping: threading.Event,
    ) -> None:
        self.id, self.callback, self.outcome = task_id, callback, outcome
        self.command: Command | None = None
        self.rescued = False  # The hub is up, and says that it has not heard from this run.
        self._store, self._stopping = store, stopping
        self._saved = INTERRUPTED
        self._last_status = 200

    def execute(self, start: Callable[[], Command], heartbeat: float) -> Outcome:
        if refusal := self._ask_to_start():
            return refusal
        try:
            command = self.command = start()
        except (OSError, ValueError, RuntimeError) as error:
            return failed(f"not_started: {error}")
        log.info("task %s started", self.id)
        while not self._stopping.is_set() and not command.ended.wait(heartbeat):
            if _task_ended(self._call("heartbeat", {"progress": command.progress()})):
                command.stop()
                return ABANDONED
        if command.ended.is_set() and not command.stopped:
            return command.outcome()
        command.stop()
        return INTERRUPTED

    def report(self) -> None:
        """Tells the hub even if the disk is full; returns when both know, or on shutdown."""
        log.info("task %s ended: %r", self.id, self.outcome.reason or self.outcome.state)
        began, told = time.monotonic(), self.outcome == ABANDONED
        while True:
            self._save(acknowledged=False)
            told = told or self._tell()
            if told and self._save(acknowledged=True):
                return
            if self._stopping.wait(hub.retry_delay(time.monotonic() - began)):
                return

    def _ask_to_start(self) -> Outcome | None:
        """A delivery may have waited in a sleeping VM's socket while its task was cancelled."""
        began = time.monotonic()
        while not self._stopping.is_set():
            last_chance = self.rescued and time.monotonic() - began > PATIENCE
            answer = self._call("heartbeat", {})
            if answer.ok:
                return None
            if _task_ended(answer):
                return ABANDONED
            if last_chance:
                return failed(
                    f"not_started: the edge cannot call {self.callback.url} ({answer}): "
                    "set the hub's public_url to an address that this machine can reach"
                )
            self._stopping.wait(hub.retry_delay(time.monotonic() - began))
        return INTERRUPTED

    def _tell(self) -> bool:
        if self.outcome.state == "failed":
            answer = self._call("fail", {"reason": self.outcome.reason})
        else:
            answer = self._call("complete", {"result": self.outcome.result})
            if answer.status in (413, 422):
                self.outcome = refused(f"the hub would not take its output: {answer}")
            elif _task_ended(answer):
                self.outcome = FORGOTTEN
        return answer.ok or _task_ended(answer)

    def _save(self, acknowledged: bool) -> bool:
        try:
            if self.outcome != self._saved:
                self._store.finish(self.id, self.outcome)
                self._saved = self.outcome
            if acknowledged:
                self._store.acknowledge(self.id)
        except sqlite3.Error as error:
            log.warning("task %s: cannot save its outcome yet: %s", self.id, error)
            return False
        return True

    def _call(self, action: str, body: object) -> hub.Answer:
        answer = self.callback.post(action, body)
        if not answer.ok and answer.status != self._last_status:
            log.warning("task %s: %s/%s: %s", self.id, self.callback.url, action, answer)
        self._last_status = answer.status
        return answer


def _task_ended(answer: hub.Answer) -> bool:
    return answer.status == 410 or (answer.status == 404 and answer.is_problem)
