"""Tasks out: throughput beside each peer, and the wait from submission to arrival."""

import random
import time
from contextlib import contextmanager

import psycopg

from benchmarks.figures import Figure, latency
from benchmarks.peers import on_celery, on_pgqueuer, on_procrastinate
from benchmarks.rig import PROMPT
from tests.support.processes import eventually

TASKS = 20_000
SLOW_PEERS_TASKS = 4_000  # Their rate is steady long before this, and 20,000 would take minutes.
SINKS = {0: "Deliver, instant sink", 50: "Deliver, 50 ms sink"}


def rates(rig, workers, n, rounds, enqueue, finished):
    """Items a second in each round after a warm-up, and the CPU that each item cost."""
    rig.race(workers, 2000, lambda: enqueue(2000), finished)
    samples, spent, idle = [], [0, 0], []

    def fill():
        enqueue(n)
        idle[:] = rig.cpu(workers)

    for _ in range(rounds):
        samples.append(n / rig.race(workers, n, fill, finished))
        spent = [
            sum_ + now - then for sum_, now, then in zip(spent, rig.cpu(workers), idle, strict=True)
        ]
    database, worker = (seconds / n / rounds * 1e6 for seconds in spent)
    return samples, f"CPU µs each: {worker:.0f} worker, {database:.0f} PostgreSQL"


def ebbtide_rates(hub, targets, rounds, n=TASKS):
    return rates(
        hub.rig, [hub.worker], n, rounds, lambda n: hub.submit(n, targets), hub.outbox_is_empty
    )


def deliver(rig, rounds):
    for delay, work in SINKS.items():
        with rig.ebbtide() as hub:
            hub.add_targets(["single"], f"/{delay}/")
            yield Figure(work, "Ebbtide", "/s", *ebbtide_rates(hub, ["single"], rounds))
            hub.add_targets(["batched"], f"/{delay}/batch", batch_size=100)
            yield Figure(
                work, "Ebbtide, 100 a POST", "/s", *ebbtide_rates(hub, ["batched"], rounds)
            )


def pgqueuer(rig, rounds):
    yield from _peer_rates(rig, rounds, "PgQueuer, aiohttp", on_pgqueuer, TASKS)
    yield from _peer_rates(rig, rounds, "PgQueuer, Ebbtide's client", on_pgqueuer, TASKS, "ours")


def slow_peers(rig, rounds):
    yield from _peer_rates(rig, rounds, "Celery, a task each", on_celery, SLOW_PEERS_TASKS)
    yield from _peer_rates(rig, rounds, "Procrastinate", on_procrastinate, SLOW_PEERS_TASKS)


def first_arrival(rig, rounds):
    work = "Submit to arrival, idle"
    with rig.ebbtide() as hub:
        hub.add_targets(["timed"], "/0/timed")
        waits = _waits(
            rig, rounds, lambda p: hub.api("POST", "/v1/tasks", {"prompt": p, "target": "timed"})
        )
        yield latency(work, "Ebbtide, over HTTP and committed", waits)
    with _running(rig, on_celery, "/0/timed"):
        waits = _waits(rig, rounds, lambda p: on_celery.app.send_task("deliver", [0, p]))
        yield latency(work, "Celery, in process and not stored", waits)


def _waits(rig, rounds, submit):
    rig.sink("DELETE", "/tally")
    sent, pauses = {}, random.Random(1)
    for n in range(40 + 100 * rounds):
        time.sleep(pauses.uniform(0.03, 0.09))  # Long enough for every worker to go idle.
        sent[str(n)] = time.time()
        submit(str(n))
    arrivals = rig.arrivals(len(sent))
    return [arrivals[prompt] - at for prompt, at in sent.items()][40:]


@contextmanager
def _running(rig, peer, path, client="aiohttp"):
    with rig.database() as url:
        peer.install(url)
        with peer.workers(rig, url, rig.sink.url + path, client) as workers:
            eventually(lambda: all("ready" in worker.log.read_text() for worker in workers))
            yield url, workers


def _peer_rates(rig, rounds, who, peer, n, client="aiohttp"):
    for delay, work in SINKS.items():
        with (
            _running(rig, peer, f"/{delay}/", client) as (url, workers),
            psycopg.connect(url, autocommit=True) as sql,
        ):
            measured = rates(
                rig,
                workers,
                n,
                rounds,
                lambda n, url=url: peer.enqueue(url, n, PROMPT),
                lambda sql=sql: not sql.execute(peer.UNFINISHED).fetchone()[0],
            )
        yield Figure(work, who, "/s", *measured)
