import contextlib
import sqlite3
import time

import pytest

from app.guest.edge.delivery import Callback
from app.guest.edge.outcome import FORGOTTEN, Outcome
from app.guest.edge.store import Store
from app.guest.errors import FatalError

DAY = 86_400


def test_ids_outlast_any_redelivery_and_unacknowledged_results_stay(tmp_path):
    store, done = Store(tmp_path / "db"), Outcome("succeeded", "42")
    for task in ("told", "untold"):
        store.add(task, Callback("http://hub", "token"))
        store.finish(task, done)
    store.acknowledge("told")

    for days, expected in ((0.9, done), (61, FORGOTTEN), (91, None)):
        store.prune(time.time() + days * DAY)
        assert (store.outcome("told"), store.outcome("untold")) == (expected, done)


def test_a_newer_format_is_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / "db").read_bytes()
    with pytest.raises(FatalError, match="upgrade the edge"):
        Store(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == before
