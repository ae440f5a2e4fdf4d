"""PgQueuer at its best here: two processes, asyncpg, uvloop and batches, on logged tables."""

import os
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, PgQueuer, Queries

from benchmarks.peers.work import poster

# The fastest of batches from 50 to 1,000, with 200 to 2,000 in flight or no limit.
BATCH_SIZE, IN_FLIGHT, IN_FLIGHT_WHEN_SLOW = 100, 500, 1000
UNFINISHED = "SELECT EXISTS (SELECT FROM pgqueuer)"


def _with_queries(database_url, use):
    async def run():
        connection = await asyncpg.connect(database_url)
        try:
            return await use(Queries(AsyncpgDriver(connection)))
        finally:
            await connection.close()

    return uvloop.run(run())


def install(database_url):
    _with_queries(database_url, lambda queries: queries.install())
    _with_queries(database_url, lambda queries: queries.optimize_autovacuum())


def enqueue(database_url, n, prompt):
    """Returns the seconds that it took, in batches of 1,000."""

    async def batches(queries):
        started = time.perf_counter()
        for _ in range(n // 1000):
            await queries.enqueue(["deliver"] * 1000, [prompt.encode()] * 1000, [0] * 1000)
        return time.perf_counter() - started

    return _with_queries(database_url, batches)


def commands(url):
    return [["python", "-m", __name__]] * 2


async def work(database_url, url, client):
    queuer, post = PgQueuer(AsyncpgDriver(await asyncpg.connect(database_url))), poster(client)

    @queuer.entrypoint("deliver")
    async def deliver(job):
        await post(url, job.id, job.payload.decode())

    print("ready", flush=True)
    in_flight = IN_FLIGHT_WHEN_SLOW if "/50/" in url else IN_FLIGHT
    await queuer.run(batch_size=BATCH_SIZE, max_concurrent_tasks=in_flight)


if __name__ == "__main__":
    uvloop.run(work(*(os.environ[f"PEER_{name}"] for name in ("DATABASE", "URL", "CLIENT"))))
