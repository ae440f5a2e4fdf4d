"""Every route, page and command, and the SQL function, on a small and on a large installation."""

import statistics
import subprocess
import time
from contextlib import contextmanager
from functools import partial

import orjson

from benchmarks import interfaces
from benchmarks.big_fleet import add_sleeps
from benchmarks.figures import Figure
from benchmarks.growth import at_rest
from benchmarks.rig import PROMPT, SECRET, TOKEN
from benchmarks.subjects import Subjects
from tests.support.cluster import BIN, environment

_SUBMIT = "SELECT ebbtide.submit_task(%s)"
_BACKLOG = """
INSERT INTO ebbtide.notifications (event, channel, due_at)
SELECT id, 'hook', now() + '1 d' FROM ebbtide.events WHERE type = 'vm.slept' AND id % 10 = 0
"""


@contextmanager
def installation(rig, vms, tasks):
    with at_rest(rig, vms, tasks) as hub:
        hub.add_provider()
        hub.add_targets(["sink"], "/0/")
        channel = {"kind": "webhook", "url": f"{rig.sink.url}/0/", "secret": SECRET}
        hub.api(
            "PUT", "/v1/channels/hook?confirm=true", channel | {"events": ["vm.recycle_warning"]}
        )
        hub.sql.execute(_BACKLOG)
        add_sleeps(hub.sql, months=1, nights=3)  # The `report` benchmark has a longer history.
        hub.until_reviewed()
        yield hub


def prepared(hub, subjects, line):
    """The call to time, with all that it needs already made."""
    words = line.format_map(subjects).split()
    if line == _SUBMIT:
        task = orjson.dumps({"prompt": PROMPT, "target": "sink"}).decode()
        return partial(hub.value, _SUBMIT, task)
    if interfaces.is_route(line):
        return subjects.request(*words)
    env = environment(hub.cluster.settings, EBBTIDE_URL=hub.api.url, EBBTIDE_TOKEN=TOKEN)
    # An installed command starts from bytecode, whatever this shell forbids.
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(hub.rig.folder / "bytecode")}
    command = [BIN / "ebbtide", *words]
    return partial(subprocess.run, command, env=env, check=True, capture_output=True)


def milliseconds(prepare, rounds):
    """After a warm-up, which a call that takes seconds can do without."""
    samples = []
    while len(samples) <= rounds and sum(samples[1:]) < 1000 and sum(samples[:1]) < 5000:
        call = prepare()
        started = time.perf_counter()
        call()
        samples.append((time.perf_counter() - started) * 1000)
    return samples[1:] or samples


def _name(line):
    return " ".join(line.split()[:2]) if interfaces.is_route(line) else f"ebbtide {line}"


def width_at_a_million(rig, rounds):
    return width(rig, rounds, fleet=1_000_000)


def width(rig, rounds, fleet=100_000):
    """Slowest first."""
    left_out = interfaces.left_out()
    assert not left_out, f"add these to benchmarks/interfaces.py: {', '.join(left_out)}"
    timings = {}
    for size, (vms, tasks) in {"small": (200, 2000), "large": (fleet, 1_000_000)}.items():
        with installation(rig, vms, tasks) as hub:
            subjects = Subjects(hub)
            for line in (_SUBMIT, *interfaces.CALLS):
                samples = milliseconds(partial(prepared, hub, subjects, line), rounds)
                timings.setdefault(_name(line), {})[size] = samples
    for name, sizes in sorted(timings.items(), key=lambda t: -statistics.median(t[1]["large"])):
        small = f"{statistics.median(sizes['small']):.1f} ms when small"
        yield Figure(f"`{name}`", f"{fleet:,} VMs, 1,000,000 tasks", "ms", sizes["large"], small)
