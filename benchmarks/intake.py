"""Work in: tasks submitted in batches, and activity through /v1/signals."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import orjson
import redis

from benchmarks.figures import Figure
from benchmarks.peers import on_pgqueuer
from benchmarks.rig import PROMPT

TASKS = 20_000
VMS = 10_000
SIGNALS = 200_000


def _per_second(n, call, bodies, clients=2):
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        [*pool.map(call, bodies)]
        return n / (time.perf_counter() - started)


def submit_rates(hub, rounds, target="sink"):
    """With the worker frozen, as the peer has none running either."""
    hub.add_targets([target], "/0/")
    batch = orjson.dumps({"tasks": [{"prompt": PROMPT, "target": target}] * 1000})
    hub.worker.signal_all(signal.SIGSTOP)
    post = lambda body: hub.api("POST", "/v1/tasks/batch", body)  # noqa: E731
    try:
        return [_per_second(TASKS, post, [batch] * (TASKS // 1000), 1) for _ in range(rounds)]
    finally:
        hub.worker.signal_all(signal.SIGCONT)


def submit(rig, rounds):
    work = "Submit, 1,000 a call"
    with rig.ebbtide() as hub:
        yield Figure(work, "Ebbtide, over HTTP", "/s", submit_rates(hub, rounds))
    with rig.database() as url:
        on_pgqueuer.install(url)
        samples = [TASKS / on_pgqueuer.enqueue(url, TASKS, PROMPT) for _ in range(rounds)]
        yield Figure(work, "PgQueuer, in process", "/s", samples)


def signal_rates(hub, ids, n, rounds):
    """Each round starts with no debounce key, so every VM's first signal is committed."""
    chance, samples = random.Random(1), []
    store = redis.Redis.from_url(hub.rig.servers.redis_url)
    for _ in range(rounds):
        stream = chance.sample(ids, n) if n <= len(ids) else chance.choices(ids, k=n)
        bodies = [orjson.dumps({"activity": stream[i : i + 1000]}) for i in range(0, n, 1000)]
        for keys in iter(lambda: store.keys("ebbtide:debounce:*"), []):
            store.delete(*keys)
        samples.append(_per_second(n, lambda body: hub.api("POST", "/v1/signals", body), bodies))
    return samples


def signals(rig, rounds):
    work = "Activity, 1,000 a call"
    with rig.ebbtide() as hub:
        hub.add_provider()
        ids = hub.add_vms("vm-", VMS)
        yield Figure(
            work, "Ebbtide, 20 signals a VM", "/s", signal_rates(hub, ids, SIGNALS, rounds)
        )
        yield Figure(work, "Ebbtide, none debounced", "/s", signal_rates(hub, ids, VMS, rounds))

        hub.sql.execute("CREATE TABLE plain AS SELECT id, now() AS at FROM ebbtide.vms")
        hub.sql.execute("ALTER TABLE plain ADD PRIMARY KEY (id)")
        update = lambda id: hub.sql.execute("UPDATE plain SET at = now() WHERE id = %s", [id])  # noqa: E731
        samples = [_per_second(3000, update, ids[:3000], 1) for _ in range(rounds)]
        yield Figure(work, "One committed UPDATE each", "/s", samples)
