"""The cost of one item as the fleet, the history and the number of targets grow."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial

import psycopg

from benchmarks import big_fleet
from benchmarks.deadlines import lateness
from benchmarks.deliveries import ebbtide, race
from benchmarks.figures import Figure, in_turns, latency
from benchmarks.intake import signal_rate, submitting
from benchmarks.rig import cpu_seconds

SIZES = (10_000, 100_000, 1_000_000)
TARGETS = 5000

_POINT = "UPDATE ebbtide.{} SET spec = spec || jsonb_build_object('url', %s::text)"
_SLOW_POLICIES = """
UPDATE ebbtide.policies SET spec = spec || '{"sleep_after": "12h", "recycle_after": "30d"}'
"""
_BACKENDS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
_LIVE = "SELECT id FROM ebbtide.vms WHERE state = 'running' ORDER BY random() LIMIT %s"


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
    """All the sizes run at once and take turns."""
    with ExitStack() as stack:
        hubs = {f"{n:,} VMs and tasks": stack.enter_context(at_rest(rig, n, n)) for n in SIZES}
        for hub in hubs.values():
            hub.add_targets(["one"], "/0/")
        yield from race(rig, "Deliver", [ebbtide(*each, ["one"]) for each in hubs.items()], rounds)

        # In a large fleet a sample meets cold pages, and VMs whose quiet spell has to be recorded.
        for work, limit in {"3,000 running VMs": 3000, "every running VM": None}.items():
            signals = {who: partial(_signal_rate, hub, limit) for who, hub in hubs.items()}
            yield from in_turns(f"Activity from {work}, none debounced", signals, rounds)

        for n, (who, hub) in enumerate(hubs.items()):
            until_quiet(hub)
            before = _cpu(hub)
            time.sleep(20)
            yield Figure("Idle CPU", who, "% of a core", [(_cpu(hub) - before) * 5])
            hub.add_provider()
            yield latency("Deadline to the provider's call", who, lateness(hub, f"size{n}", 50))

        submits = {who: stack.enter_context(submitting(hub)) for who, hub in hubs.items()}
        yield from in_turns("Submit", submits, rounds)


def _signal_rate(hub, limit):
    return signal_rate(hub, [id for (id,) in hub.sql.execute(_LIVE, [limit])])


def _cpu(hub):
    """Seconds so far, of its worker and of the backends of its database."""
    return cpu_seconds(hub.worker.popen.pid, *(pid for (pid,) in hub.sql.execute(_BACKENDS)))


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
