"""Small writes, a request each, to one API process."""

import asyncio
import itertools
import signal
from functools import partial

import asyncpg
import orjson
import uvloop

from benchmarks.rig import PROMPT
from benchmarks.whole import RESULT, Platform, race, timed
from benchmarks.wire import CLIENTS, in_parallel

REQUESTS = 10_000
RUNNING = 50_000
REPORTS_AT_ONCE = 100

_UPDATE = "UPDATE plain SET at = now() WHERE id = $1"


def running_tasks(platform, n):
    """The path and token of each of `n` new tasks that have been accepted."""
    accepted = []

    async def accept(path, token):
        accepted.append((path, token))

    async def deliver():
        async with platform.executing(accept):
            await asyncio.to_thread(platform.hub.submit, n, ["pool"])
            while len(accepted) < n or not platform.hub.outbox_is_empty():
                await asyncio.sleep(0.05)

    uvloop.run(deliver())
    return accepted


def _timed(platform, requests, n, width=CLIENTS):
    async def run(n):
        async with platform.executing(None):
            await in_parallel(width, requests())

    return timed(run, platform.parts, n)


def singles(rig, rounds):
    with rig.ebbtide() as hub:
        platform = Platform(hub)
        hub.add_targets(["sink"], "/0/")
        hub.sql.execute("CREATE TABLE plain (id int PRIMARY KEY, at timestamptz)")
        hub.sql.execute(f"INSERT INTO plain SELECT generate_series(0, {REQUESTS})")
        reporter = hub.api("POST", "/v1/tokens", {"name": "agents", "scopes": ["signal"]})["token"]
        tasks, offsets = running_tasks(platform, REQUESTS), itertools.count(0, 80)

        def call_back(tasks, call, body):
            post = lambda path, token: platform.callbacks("POST", f"{path}/{call}", body, token)  # noqa: E731
            return _timed(platform, lambda: itertools.starmap(post, tasks), REQUESTS)

        def submits():
            hub.worker.signal_all(signal.SIGSTOP)
            try:
                requests = lambda: (platform.submit(target="sink") for _ in range(REQUESTS))  # noqa: E731
                return _timed(platform, requests, REQUESTS)
            finally:
                hub.worker.signal_all(signal.SIGCONT)

        def chunk():
            return orjson.dumps({"offset": next(offsets), "text": PROMPT[:80]})

        def of_vms(call, body):
            vms = itertools.islice(itertools.cycle(platform.vms), REQUESTS)
            post = lambda vm: platform.clients("POST", f"/v1/vms/{vm}/{call}", body, reporter)  # noqa: E731
            return _timed(platform, lambda: map(post, vms), REQUESTS)

        async def updates(width, n):
            url = hub.cluster.settings.database_url.replace("+psycopg", "")
            connections = await asyncio.gather(*(asyncpg.connect(url) for _ in range(width)))

            async def client(connection, first):
                for id in range(first, n, width):
                    await connection.execute(_UPDATE, id)
                await connection.close()

            await asyncio.gather(*map(client, connections, range(width)))

        database = {"PostgreSQL": platform.parts["PostgreSQL"]}
        contenders = {
            "Submits": submits,
            "Results": lambda: call_back(running_tasks(platform, REQUESTS), "complete", RESULT),
            "Heartbeats": lambda: call_back(tasks, "heartbeat", b""),
            "Output chunks": lambda: call_back(tasks, "output", chunk()),
            "Agents' reports": partial(of_vms, "report", b'{"status": "awake"}'),
            "UPDATEs, 16 connections": partial(timed, partial(updates, 16), database, REQUESTS),
            "UPDATEs, one connection": partial(timed, partial(updates, 1), database, REQUESTS // 2),
        }
        yield from race("Single writes", contenders, rounds)


def heartbeats(rig, rounds):
    """Five times a rate is how many tasks can each send one every 5 s."""
    with rig.ebbtide() as hub:
        platform = Platform(hub)
        tasks = running_tasks(platform, RUNNING)

        def alone():
            for path, token in tasks:
                yield platform.callbacks("POST", f"{path}/heartbeat", b"", token)

        def together():
            for at in range(0, RUNNING, REPORTS_AT_ONCE):
                (path, token), *_ = some = tasks[at : at + REPORTS_AT_ONCE]
                body = orjson.dumps({"reports": [{"task": p[-36:], "token": t} for p, t in some]})
                yield platform.callbacks("POST", f"{path}/reports", body, token)

        contenders = {
            "A request each": partial(_timed, platform, alone, RUNNING),
            f"{REPORTS_AT_ONCE} to a request": partial(_timed, platform, together, RUNNING, 8),
        }
        yield from race(f"Heartbeats of {RUNNING:,} running tasks", contenders, rounds)
