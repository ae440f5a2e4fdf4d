"""Procrastinate: two async workers, which delete a job once it has succeeded."""

import asyncio
import os

import procrastinate
import uvloop

from benchmarks.peers.work import poster

CONCURRENCY, CONNECTIONS = 100, 16
UNFINISHED = "SELECT EXISTS (SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing'))"


def _app(database_url):
    connector = procrastinate.PsycopgConnector(conninfo=database_url, max_size=CONNECTIONS)
    return procrastinate.App(connector=connector)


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


def commands(url):
    return [["python", "-m", __name__]] * 2


async def work(database_url, url, client):
    app, post = _app(database_url), poster(client)

    @app.task(name="deliver", pass_context=True)
    async def deliver(context, prompt):
        await post(url, context.job.id, prompt)

    async with app.open_async():
        print("ready", flush=True)
        await app.run_worker_async(concurrency=CONCURRENCY, delete_jobs="successful")


if __name__ == "__main__":
    uvloop.run(work(*(os.environ[f"PEER_{name}"] for name in ("DATABASE", "URL", "CLIENT"))))
