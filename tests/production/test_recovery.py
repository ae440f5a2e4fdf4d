"""Stores go away and come back, and no process is restarted."""

import asyncio
import os
import signal
import statistics
import time
from contextlib import contextmanager, suppress

import psycopg

from app.local.ports import is_listening
from tests.production.deployment import EVERYTHING, sql, until
from tests.support.processes import descendants

OUTAGES = (2, 45)  # By the end of the second, Celery's own retries would be over 10 s apart.


@contextmanager
def frozen(server):
    """PostgreSQL's backends each have a process group of their own."""

    def send(number):
        for pid in descendants(server.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    os.kill(server.pid, signal.SIGSTOP)
    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)
        os.kill(server.pid, signal.SIGCONT)


async def refuses_everything(site, vm):
    began = time.monotonic()
    replies = await asyncio.gather(
        site.api.get("/readyz"),
        site.api.post(f"/v1/vms/{vm}/connect"),
        *(site.offer() for _ in range(20)),  # More than it has connections.
    )
    assert {reply.status for reply in replies} == {503}
    assert all("PostgreSQL" in reply.detail for reply in replies)
    assert await site.answers("/healthz", 200)
    return f"every request refused within {time.monotonic() - began:.1f} s"


async def accepts_everything(site, vm):
    """Returns the tasks, and how long the answers took."""
    tasks, times = [], []
    recorded = """SELECT vms.last_active_at > tasks.created_at FROM ebbtide.vms, ebbtide.tasks
        WHERE tasks.id = %s"""
    for _ in range(20):
        began = time.monotonic()
        tasks.append(await site.fleet.submit())
        await site.fleet.post(f"vms/{vm}/activity")
        times.append(time.monotonic() - began)
        assert await sql(site.database_url, recorded, tasks[-1]) == [True]
    assert await site.answers("/readyz", 200)
    median, worst = statistics.median(times) * 1000, max(times) * 1000
    return tasks, f"a task and a signal took {median:.0f} ms at the median, {worst:.0f} ms at worst"


async def test_every_process_outlives_postgresql_going_down(own, deploy, record_property):
    site = await deploy(own.database_url, own.redis_url, EVERYTHING)
    vm = await site.fleet.add_vm()
    await site.works()

    for seconds in OUTAGES:
        await asyncio.to_thread(own.postgres.stop)
        record_property("PostgreSQL down", await refuses_everything(site, vm))
        await asyncio.sleep(seconds)
        await asyncio.to_thread(own.postgres.start)
        record_property(f"PostgreSQL back after {seconds} s", await site.works())


async def test_every_process_outlives_redis_going_down_or_freezing(own, deploy, record_property):
    site = await deploy(own.database_url, own.redis_url, EVERYTHING)
    vm = await site.fleet.add_vm()
    await site.works()

    for seconds in OUTAGES:
        own.valkey.kill()
        tasks, figure = await accepts_everything(site, vm)
        record_property("Redis down", figure)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(own.valkey.start)
        record_property(f"Redis back, empty, after {seconds} s", await site.works())
        await site.reaches("dispatched", *tasks)

    with frozen(own.valkey):
        tasks, figure = await accepts_everything(site, vm)
        record_property("Redis frozen", figure)
        await asyncio.sleep(8)  # Past every client's timeout.
    record_property("Redis thawed", await site.works())
    await site.reaches("dispatched", *tasks)
    await site.does_both_jobs()


async def test_a_frozen_postgresql_gets_503_and_hangs_no_request(own, deploy, record_property):
    site = await deploy(own.database_url, own.redis_url)
    vm = await site.fleet.add_vm()
    await site.works()

    with frozen(own.postgres):
        record_property("PostgreSQL frozen", await refuses_everything(site, vm))
    record_property("PostgreSQL thawed", await site.works())


async def test_sigterm_lets_the_api_finish_what_is_in_flight(own, deploy):
    site = await deploy(own.database_url, own.redis_url, ["api"])
    api, port = site.processes["api"].popen, int(site.api.url.rpartition(":")[2])

    async def stopped_listening():
        return not is_listening(port)

    with psycopg.connect(own.database_url) as obstacle:
        obstacle.execute("LOCK ebbtide.tasks")
        request = asyncio.create_task(site.offer("in flight"))
        await until(lambda: sql(own.database_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        api.terminate()
        await until(stopped_listening)

    assert (await request).ok()["state"] == "queued"
    assert await asyncio.to_thread(api.wait, 60) in (0, -signal.SIGTERM)
    assert await sql(own.database_url, "SELECT prompt FROM ebbtide.tasks") == ["in flight"]
    assert "Traceback" not in site.processes["api"].log.read_text()
