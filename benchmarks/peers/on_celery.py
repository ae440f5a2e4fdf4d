"""Plain Celery: one task for each delivery, which POSTs and then commits its row."""

import os
from contextlib import contextmanager
from functools import cache

import psycopg
import urllib3
from celery import Celery, signals

from benchmarks.peers.work import signed

UNFINISHED = "SELECT EXISTS (SELECT FROM jobs WHERE NOT done)"

app = Celery("peer", broker=os.environ.get("PEER_BROKER"), set_as_current=False)
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=16)


@cache
def _connections():
    return urllib3.PoolManager(), psycopg.connect(os.environ["PEER_DATABASE"], autocommit=True)


@app.task(name="deliver")
def deliver(id, prompt):
    http, database = _connections()
    headers, body = signed(id, prompt)
    assert http.request("POST", os.environ["PEER_URL"], body=body, headers=headers).status == 200
    database.execute("UPDATE jobs SET done = true WHERE id = %s", [id])


@signals.worker_ready.connect
def _ready(**_):
    print("ready", flush=True)


def install(database_url):
    with psycopg.connect(database_url) as database:
        database.execute("CREATE TABLE jobs (id serial PRIMARY KEY, prompt text, done boolean)")
        database.execute("CREATE INDEX ON jobs (id) WHERE NOT done")


def enqueue(database_url, n, prompt):
    rows = (
        "INSERT INTO jobs (prompt, done) SELECT %s, false FROM generate_series(1, %s) RETURNING id"
    )
    with psycopg.connect(database_url, autocommit=True) as database:
        for (id,) in database.execute(rows, [prompt, n]):
            app.send_task("deliver", [id, prompt])


@contextmanager
def workers(rig, database_url, url, client):
    """A slow sink needs a process for every call in flight."""
    app.conf.broker_url = rig.servers.redis_url
    processes = "64" if "/50/" in url else "4"
    env = {"PEER_BROKER": rig.servers.redis_url, "PEER_DATABASE": database_url, "PEER_URL": url}
    with rig.process("celery", "-A", __name__, "worker", "-c", processes, **env) as worker:
        yield [worker]
