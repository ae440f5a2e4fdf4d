"""Every id that this edge has accepted, in one SQLite file that one edge holds at a time.

A write is on disk when its method returns. A run is first written as interrupted, and corrected
when it ends, so whatever stops the edge leaves the truth behind and recovery writes nothing.
"""

from __future__ import annotations

import sqlite3
import threading
import time
from pathlib import Path
from typing import Any

from app.guest.edge.delivery import Callback
from app.guest.edge.outcome import FORGOTTEN, INTERRUPTED, Outcome
from app.guest.errors import FatalError

FORMAT = 1
KEEP_RESULTS = 86_400
KEEP_IDS = 90 * 86_400  # A task's ttl and timeout add up to 60 days at most.

_SCHEMA = f"""
BEGIN;
CREATE TABLE runs (
    hub_task_id TEXT PRIMARY KEY,
    callback_url TEXT NOT NULL,
    callback_token TEXT NOT NULL,
    acknowledged_at REAL,
    state TEXT NOT NULL,
    reason TEXT,
    result TEXT
);
CREATE INDEX runs_by_age ON runs (acknowledged_at);
CREATE INDEX results_by_age ON runs (acknowledged_at) WHERE result IS NOT NULL;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Store:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        path.touch(0o600)  # SQLite gives its log the same permissions.
        path.chmod(0o600)
        try:
            self._db = sqlite3.connect(
                path, timeout=1, isolation_level=None, check_same_thread=False
            )
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            [(found,)] = self._run("PRAGMA user_version")
            if found not in (0, FORMAT):
                raise FatalError(f"{path} has format {found}, not {FORMAT}: upgrade the edge")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if not found:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            why = "another edge is using it" if "locked" in str(error) else error
            raise FatalError(f"cannot open {path}: {why}; choose another --data-dir") from None

    def add(self, task_id: str, callback: Callback) -> None:
        self._run(
            "INSERT INTO runs (hub_task_id, callback_url, callback_token, state, result, reason)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (task_id, callback.url, callback.token, *INTERRUPTED),
        )

    def outcome(self, task_id: str) -> Outcome | None:
        rows = self._run("SELECT state, result, reason FROM runs WHERE hub_task_id = ?", (task_id,))
        return Outcome(*rows[0]) if rows else None

    def finish(self, task_id: str, outcome: Outcome) -> None:
        self._run(
            "UPDATE runs SET state = ?, result = ?, reason = ? WHERE hub_task_id = ?",
            (*outcome, task_id),
        )

    def acknowledge(self, task_id: str) -> None:
        self._run(
            "UPDATE runs SET acknowledged_at = ?, callback_url = '', callback_token = ''"
            " WHERE hub_task_id = ?",
            (time.time(), task_id),
        )

    def unacknowledged(self) -> list[tuple[str, Callback, Outcome]]:
        rows = self._run(
            "SELECT hub_task_id, callback_url, callback_token, state, result, reason"
            " FROM runs WHERE acknowledged_at IS NULL"
        )
        return [(row[0], Callback(*row[1:3]), Outcome(*row[3:])) for row in rows]

    def prune(self, now: float) -> None:
        """Touches only what the hub has acknowledged."""
        self._run("DELETE FROM runs WHERE acknowledged_at < ?", (now - KEEP_IDS,))
        self._run(
            "UPDATE runs SET state = ?, result = ?, reason = ?"
            " WHERE result IS NOT NULL AND acknowledged_at < ?",
            (*FORGOTTEN, now - KEEP_RESULTS),
        )

    def _run(self, sql: str, values: tuple[object, ...] = ()) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, values).fetchall()
