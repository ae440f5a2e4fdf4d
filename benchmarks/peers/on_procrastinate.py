"""Procrastinate: two async workers."""

import asyncio
import sys
from contextlib import contextmanager

import procrastinate
import uvloop

from benchmarks.peers.work import poster

CONCURRENCY = 100
UNFINISHED = "SELECT EXISTS (SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing'))"


def _app(database_url):
    return procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=database_url))


def _with_app(database_url, use):
    async def run():
        async with _app(database_url).open_async() as app:
            await use(app)

    asyncio.run(run())


def install(database_url):
    _with_app(database_url, lambda app: app.schema_manager.apply_schema_async())


def enqueue(database_url, n, prompt):
    jobs = [{"prompt": prompt}] * n
    _with_app(database_url, lambda app: app.configure_task("deliver").batch_defer_async(*jobs))


@contextmanager
def workers(rig, database_url, url, client):
    command = "python", "-m", __name__, database_url, url, client
    with rig.process(*command) as first, rig.process(*command) as second:
        yield [first, second]


async def work(database_url, url, client):
    app, post = _app(database_url), poster(client)

    @app.task(name="deliver", pass_context=True)
    async def deliver(context, prompt):
        await post(url, context.job.id, prompt)

    async with app.open_async():
        print("ready", flush=True)
        await app.run_worker_async(concurrency=CONCURRENCY)


if __name__ == "__main__":
    uvloop.run(work(*sys.argv[1:]))
