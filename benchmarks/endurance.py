"""What it costs to leave Ebbtide running: idle, and under an hour of steady load."""

import itertools
import random
import resource
import time
from pathlib import Path

import redis

from app.local.ports import free_port
from benchmarks.figures import Figure
from benchmarks.rig import PROMPT, cpu_seconds
from tests.support.processes import descendants, eventually

SOAK_MINUTES = 60
TASKS_A_SECOND = 200
VMS = 10_000

_WORK_DONE = """
SELECT blks_hit + blks_read, pg_database_size(datname),
    (SELECT sum(n_dead_tup) FROM pg_stat_user_tables WHERE schemaname = 'ebbtide')
FROM pg_stat_database WHERE datname = current_database()
"""


def memory(pids, kind="Pss_Anon"):
    """In MiB. Unlike Pss, Pss_Anon does not move with who else has the same libraries open."""
    total = 0
    for pid in pids:
        try:
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        except OSError:
            continue
        total += sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))
    return total / 1024


def _family(process):
    return {process.popen.pid, *descendants(process.popen.pid)}


def idle(rig, rounds):
    folder = rig.folder / "up"
    command = "ebbtide", "up", "--data-dir", str(folder), "--port", str(free_port())
    with rig.process(*command, XDG_CONFIG_HOME=str(folder / "config")) as up:
        eventually(lambda: "Ctrl-C" in up.log.read_text())
        time.sleep(60)  # Until every child of the worker has run a pass.
        shares = []
        for _ in range(rounds):
            before = cpu_seconds(up.popen.pid)
            time.sleep(10)
            shares.append((cpu_seconds(up.popen.pid) - before) * 10)
        yield Figure("Idle CPU", "All of `ebbtide up`", "% of a core", shares)
        whole = memory(_family(up), "Pss")
        yield Figure("Idle memory", "All of `ebbtide up`", "MiB", [whole])
        up.popen.terminate()
        up.popen.wait()


def agent(rig, rounds):
    """As a VM runs it: from /guest.pyz, at the default interval."""
    with rig.ebbtide() as hub:
        hub.add_provider()
        hub.api("PUT", "/v1/vms/box", {"provider": "sink"})
        token = hub.api("POST", "/v1/tokens", {"name": "box", "vm": "box"})["token"]
        (program := rig.folder / "guest.pyz").write_bytes(hub.api("GET", "/guest.pyz"))
        env = {"EBBTIDE_URL": hub.api.url, "EBBTIDE_VM": "box", "EBBTIDE_TOKEN": token}
        with rig.process("python", "-S", str(program), "agent", **env) as running:
            eventually(lambda: hub.api("GET", "/v1/vms/box")["agent_status"])
            proc = Path(f"/proc/{running.popen.pid}")
            before = int((proc / "schedstat").read_text().split()[0])
            time.sleep(30)
            seconds = (int((proc / "schedstat").read_text().split()[0]) - before) / 1e9
            resident = int((proc / "statm").read_text().split()[1]) * resource.getpagesize()
    yield Figure("Idle CPU", "The activity agent", "% of a core", [seconds / 30 * 100])
    yield Figure("Resident memory", "The activity agent", "MiB", [resident / 2**20])


def soak(rig, rounds):
    """Tasks that end and are removed, and VMs that report, sleep, are recycled and replaced."""
    with rig.ebbtide(retention="2m", audit_retention="5m") as hub:
        hub.add_provider()
        hub.add_targets(["sink"], "/0/done")
        policy = {"sleep_after": "20s", "recycle_after": "1m", "warn_before": "off"}
        hub.api("PUT", "/v1/policies/brief", policy)
        ids, chance, new_ids = hub.add_vms("vm-", VMS), random.Random(1), itertools.count()
        store = redis.Redis.from_url(hub.redis_url)
        pages_before, started = hub.value(_WORK_DONE), time.monotonic()
        worker, children_seen = hub.worker.popen.pid, set()
        for second in range(1, SOAK_MINUTES * 60 + 1):
            tasks = [{"prompt": PROMPT, "target": "sink"}] * TASKS_A_SECOND
            hub.api("POST", "/v1/tasks/batch", {"tasks": tasks})
            hub.api("POST", "/v1/signals", {"activity": chance.sample(ids, 200)})
            hub.api(
                "PUT", f"/v1/vms/brief-{next(new_ids)}", {"provider": "sink", "policy": "brief"}
            )
            time.sleep(max(0, started + second - time.monotonic()))
            if second % 10 == 0:
                children_seen |= (children := descendants(worker))
            if second % 600 == 0:
                pages, size, dead = hub.sql.execute(_WORK_DONE).fetchone()
                each = (pages - pages_before) / (600 * TASKS_A_SECOND)
                pages_before = pages
                work = f"Steady load, to minute {second // 60}"
                note = (
                    f"database {size / 2**20:.0f} MiB, {dead:,} dead rows, Redis "
                    f"{store.info('memory')['used_memory'] / 2**20:.1f} MiB"
                )
                yield Figure(work, "PostgreSQL", "pages a task", [each], note)
                yield Figure(work, "The API", "MiB", [memory(_family(hub.server))])
                yield Figure(work, "The worker's parent", "MiB", [memory([worker])])
                sizes = sorted(memory([child]) for child in children)
                note = f"{len(children)} of them, {len(children_seen - children)} replaced so far"
                yield Figure(work, "The worker's children", "MiB", [sum(sizes)], note)
                note = "each: " + ", ".join(f"{size:.0f}" for size in sizes)
                yield Figure(work, "The largest child", "MiB", [sizes[-1]], note)
                yield Figure(work, "Beat", "MiB", [memory(_family(hub.beat))])
