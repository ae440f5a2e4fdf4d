"""The cost of one item as the fleet, the history and the number of targets grow."""

import time
from contextlib import contextmanager
from functools import partial

import psycopg

from benchmarks import big_fleet
from benchmarks.deadlines import lateness
from benchmarks.deliveries import ebbtide, race
from benchmarks.figures import Figure, in_turns, latency
from benchmarks.intake import signal_rate, submitting

SIZES = (10_000, 100_000, 1_000_000)
TARGETS = 5000

_POINT = "UPDATE ebbtide.{} SET spec = spec || jsonb_build_object('url', %s::text)"
_SLOW_POLICIES = """
UPDATE ebbtide.policies SET spec = spec || '{"sleep_after": "12h", "recycle_after": "30d"}'
"""
_LIVE = "SELECT id FROM ebbtide.vms WHERE state = 'running' ORDER BY random() LIMIT 3000"


@contextmanager
def at_rest(rig, vms, tasks):
    """A large installation in which nothing falls due while it is measured."""

    def prepare(url):
        big_fleet.load(url, vms, tasks)
        with psycopg.connect(url) as sql:
            for table in ("providers", "targets"):
                sql.execute(_POINT.format(table), [rig.sink.url + "/0"])
            sql.execute(_SLOW_POLICIES)
            sql.execute("DELETE FROM ebbtide.outbox")  # So that a round can tell when it is over.

    with rig.ebbtide(prepare, recycle_per_minute=10**9) as hub:
        until_quiet(hub)
        yield hub


def growth(rig, rounds):
    for size in SIZES:
        who = f"{size:,} VMs and tasks"
        with at_rest(rig, size, size) as hub:
            hub.add_targets(["one"], "/0/")
            yield from race(rig, "Deliver", [ebbtide(who, hub, ["one"])], rounds)
            ids = [id for (id,) in hub.sql.execute(_LIVE)]
            signals = {who: partial(signal_rate, hub, ids)}
            yield from in_turns("Activity, none debounced", signals, rounds)
            until_quiet(hub)
            before = sum(rig.cpu([hub.worker]))
            time.sleep(20)
            yield Figure(
                "Idle CPU", who, "% of a core", [(sum(rig.cpu([hub.worker])) - before) * 5]
            )
            hub.add_provider()
            yield latency("Deadline to the provider's call", who, lateness(hub, f"n{size}", 50))
            with submitting(hub) as submit:
                yield from in_turns("Submit", {who: submit}, rounds)


def targets(rig, rounds):
    with rig.ebbtide() as hub:
        hub.add_targets(names := [f"target-{i}" for i in range(TARGETS)], "/0/")
        one, many = ebbtide("1 target", hub, names[:1]), ebbtide(f"{TARGETS:,} targets", hub, names)
        yield from race(rig, "Deliver", [one, many], rounds)


def backlog(rig, rounds):
    """One round, which lasts long enough for dead rows to tell."""
    with rig.ebbtide() as hub:
        hub.add_targets(["one"], "/0/")
        short = ebbtide("20,000 queued", hub, ["one"])
        long = short._replace(who="1,000,000 queued", tasks=1_000_000)
        yield from race(rig, "Deliver", [short], rounds)
        yield from race(rig, "Deliver", [long], 1)


def until_quiet(hub):
    """Until the worker has caught up: a loaded fleet starts with no deadlines in Redis."""
    for _ in range(300):
        before = hub.rig.cpu([hub.worker])[1]
        time.sleep(2)
        if hub.rig.cpu([hub.worker])[1] - before < 0.3:
            return
