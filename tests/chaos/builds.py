"""The code under test is a copy, so the tree can be edited meanwhile, and a copy can be broken."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_SOURCE = ("app", "migrations", "celeryconfig.py")


class Breakage(NamedTuple):
    promise: str
    what: str
    edits: list[tuple[str, str, str]]
    """Each is a file, text that it holds, and what to put there."""
    extra_faults: tuple[str, ...] = ()
    """More of the faults that show it, since a short round has few."""


BREAKAGES = [
    Breakage(
        "P1",
        "a task that another writer inserted is never sent",
        [("app/tasks/orphans.py", 'None if task.in_outbox else "unsent"', "None")],
    ),
    Breakage(
        "P2",
        "the edge forgets its runs when it restarts, and starts them again",
        [
            ("app/guest/edge/store.py", "path, timeout=1,", '":memory:", timeout=1,'),
            ("app/guest/edge/runner.py", "if delivery.previously_accepted:", "if False:"),
        ],
        ("kill -9 an edge",) * 6,
    ),
    Breakage(
        "P3",
        "a task can end twice",
        [("app/tasks/transitions.py", "t.id = e.task AND t.{LIVE_TASK}", "t.id = e.task")],
    ),
    Breakage(
        "P3",
        "a worker records results whether or not its lease was taken over",
        [("app/tasks/dispatch.py", " if item.task in ours]", "]")],
        ("SIGSTOP a worker", *["stall connections"] * 4),
    ),
    Breakage(
        "P4",
        "a debounce key outlives the activity that was committed",
        [("app/vms/debounce.py", "asked_at + window", "asked_at + 30 * window")],
    ),
    Breakage(
        "P5",
        "keep-awake does not postpone sleep",
        [
            (
                "app/lifecycle/timetable.py",
                "(vm.awake_until, vm.active_until,",
                "(vm.created_at, vm.active_until,",
            )
        ],
    ),
    Breakage(
        "P5",
        "keep-awake counts as activity",
        [("app/vms/signals.py", "signal is Signal.ACTIVITY", "True")],
    ),
    Breakage(
        "P6",
        "a recycle makes a sixth delete",
        [
            ("app/lifecycle/recycle_steps.py", "ATTEMPTS = 5", "ATTEMPTS = 6"),
            ("migrations/versions/0001_initial.py", "attempts <= 5", "attempts <= 6"),
        ],
    ),
    Breakage(
        "P7",
        "deadlines are kept only in Redis, and never repaired",
        [
            ("app/lifecycle/review.py", "review_at = n.review_at", "review_at = NULL"),
            (
                "app/lifecycle/repairer.py",
                "deadlines.add_missing(self.hub.redis, missing)",
                "deadlines.add_missing(self.hub.redis, {})",
            ),
        ],
    ),
    Breakage(
        "P8",
        "a recycle does not wait for the time that its warning stated",
        [("app/lifecycle/timetable.py", "(due, granted, vm.stated_at)", "(due, granted)")],
    ),
]


def copy_source(folder, revision=None):
    folder.mkdir()
    if revision:
        archive = subprocess.check_output(["git", "archive", revision, *_SOURCE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        return folder
    for name in _SOURCE:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def apply(breakage, build):
    for name, anchor, replacement in breakage.edits:
        source = (build / name).read_text()
        if anchor not in source:
            raise SystemExit(
                f"error: cannot break {breakage.promise}: {name} no longer holds {anchor!r}; "
                "update BREAKAGES in tests/chaos/builds.py"
            )
        (build / name).write_text(source.replace(anchor, replacement))
