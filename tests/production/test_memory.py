"""The largest loads, on real processes, each of which must stay under its cap.

A cap is checked against the kernel's record of a process's peak, so no spike goes unseen.
"""

import asyncio
import json
import re
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from aiohttp import web

from tests.production.deployment import sql, until
from tests.support.processes import descendants

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")

MIB = 2**20
CAP, REFUSAL_CAP = 512, 100
BACKENDS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'ebbtide'"
TASK = {"prompt": "p", "target": "pool"}


def mib(pid, figure="VmHWM", file="status"):
    status = Path(f"/proc/{pid}/{file}").read_text()
    return int(re.search(rf"{figure}:\s*(\d+) kB", status)[1]) // 1024


@contextmanager
def growing_less_than(cap, pids):
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak so far.
    before, growth = {pid: mib(pid) for pid in pids}, []
    yield growth
    growth += [mib(pid) - before[pid] for pid in pids]
    assert max(growth) < cap, growth


@pytest.fixture
async def site(own, deploy, request, record_property):
    """An API, and whatever else the test starts. All are held to the cap at the end."""
    site = await deploy(own.database_url, own.redis_url, ["api"], **getattr(request, "param", {}))
    yield site
    for role, process in site.processes.items():
        family = {process.popen.pid, *descendants(process.popen.pid)}
        peak, whole = max(map(mib, family)), sum(mib(p, "Pss", "smaps_rollup") for p in family)
        record_property(f"{request.node.name}, {role}", f"peak {peak} MiB, all at the end {whole}")
        assert peak < CAP, role


async def counts(site, where, expected):
    async def reached():
        # As it goes, since a child that passes the cap is replaced, and its peak forgotten.
        with suppress(FileNotFoundError, ProcessLookupError, TypeError):
            assert max(map(mib, descendants(site.processes["worker"].popen.pid)), default=0) < CAP
        query = f"SELECT count(*) FROM ebbtide.tasks WHERE {where}"
        await asyncio.sleep(1)  # Each count starts a backend.
        return await sql(site.database_url, query) == [expected]

    await until(reached, 300)


def batch(task, times):
    return b'{"tasks": [%b]}' % b",".join([json.dumps(task, separators=",:").encode()] * times)


async def test_a_refusal_is_cheap_in_the_api_and_in_postgresql(site, record_property):
    task = await site.fleet.submit()
    tiny = b",".join([b"1e-16000"] * 60_000)
    unknown = json.dumps(dict.fromkeys(map(str, range(900_000)), 0)).encode()
    refused = [
        ("tasks", b'{"prompt": "p", "target": "pool", "metadata": {"n": [%b]}}' % tiny),
        ("tasks", b'{"prompt": "p", "target": "pool", "metadata": [%b0]}' % (b"{}," * 3 * MIB)),
        ("tasks/batch", batch({}, 10 * MIB)),
        ("import", b'{"vms": [%b{}]}' % (b"{}," * 10 * MIB)),
        (f"tasks/{task}/heartbeat", unknown),
        (f"tasks/{task}/complete", b'{"result": [%b0]}' % (b"0," * 11 * MIB)),
        (f"tasks/{task}/complete", b'{"result": [%b0]}' % (b"1000," * 590_000)),
    ]
    pids = [site.processes["api"].popen.pid, *await sql(site.database_url, BACKENDS)]

    for path, body in refused:
        with growing_less_than(REFUSAL_CAP, pids) as growth:
            started = time.perf_counter()
            reply = await site.api.post(f"/v1/{path}", data=body)
            seconds = time.perf_counter() - started
        assert reply.status in (413, 422), reply.text
        record_property(f"Refused ({reply.detail[:60]})", f"{max(growth)} MiB, {seconds:.2f} s")


async def test_400_stalled_uploads_with_a_wrong_token_are_refused_and_closed(site):
    async def stall():
        reader, writer = await asyncio.open_connection("127.0.0.1", site.api.url.split(":")[2])
        writer.write(
            b"POST /v1/tasks HTTP/1.1\r\nhost: x\r\nauthorization: Bearer wrong\r\n"
            b"content-length: 1000000\r\n\r\n" + b" " * 900_000
        )
        answer = await asyncio.wait_for(reader.read(), 90)
        writer.close()
        return answer[9:12]

    with growing_less_than(REFUSAL_CAP, [site.processes["api"].popen.pid]):
        assert Counter(await asyncio.gather(*(stall() for _ in range(400)))) == {b"401": 400}


async def test_1000_tasks_with_large_metadata_are_submitted_at_once_and_listed(site):
    body = batch(TASK | {"metadata": {"notes": "x" * 246 * 1024}}, 125)

    async def submit():
        return (await site.api.post("/v1/tasks/batch", data=body)).status != 503

    async def read_all():
        ids, cursor = set(), {}
        while True:
            page = (await site.api.get("/v1/tasks", params={"limit": 1000} | cursor)).ok()
            ids |= {task["id"] for task in page["tasks"]}
            if not page["next"]:
                return len(ids)
            cursor = {"cursor": page["next"]}

    await asyncio.gather(*(until(submit, 300) for _ in range(8)))

    assert await read_all() == 1000
    shown = await asyncio.gather(*(site.api.get("/v1/tasks?limit=1000") for _ in range(50)))
    assert {reply.status for reply in shown} <= {200, 503}


async def test_the_largest_import_fits(site):
    vms = [{"id": f"vm-{n}", "owner": f"user-{n}@example.com"} for n in range(200_000)]
    body = {"vms": [vm | {"provider": "cloud", "created_at": "2020-01-01T00:00:00Z"} for vm in vms]}

    assert (await site.api.post("/v1/import?dry_run=true", body)).ok()["created"] == 200_000


@pytest.mark.parametrize("site", [{"delivery_passes": 1, "remote_timeout": "1m"}], indirect=True)
@pytest.mark.parametrize(("targets", "at_once"), [(1, 512), (900, 800)])
@pytest.mark.parametrize("chunked", [False, True])
async def test_a_full_pass_of_large_answers_is_settled_once(
    site, executor, targets, at_once, chunked
):
    """Every call that one child can have open is answered with a megabyte, at one moment."""
    all_have_come = asyncio.Event()

    async def all_at_once(_):
        if len(executor.received) == at_once:
            all_have_come.set()
        await all_have_come.wait()
        answer = web.Response(body=result)
        if chunked:
            answer.enable_chunked_encoding()
        return answer

    result = b'{"state": "succeeded", "result": "%b"}' % (b"x" * 10**6)
    executor.answer = all_at_once
    specs = {
        f"t{n}": {"url": f"{executor.url}?{n}", "secret": executor.secret} for n in range(targets)
    }
    await site.fleet.post("apply", targets=specs)
    tasks = [TASK | {"target": f"t{n % targets}"} for n in range(at_once + 100)]
    await site.fleet.post("tasks/batch", tasks=tasks)

    await site.start("worker", "beat")

    await counts(site, "state = 'succeeded'", len(tasks))
    assert len(executor.received) == len(tasks)
    assert max(map(mib, await sql(site.database_url, BACKENDS))) < CAP


async def test_1000_plain_inserts_with_large_metadata_are_all_swept(site):
    await sql(
        site.database_url,
        """
        INSERT INTO ebbtide.tasks (target, prompt, ttl, created_at, metadata)
        SELECT 'pool', 'p', '1 s', now() - interval '1 h', (
            SELECT jsonb_build_object('ids', jsonb_agg(left(md5(n::text), 7)))
            FROM generate_series(1, 12000) n
        ) FROM generate_series(1, 1000)
        """,
    )

    await site.start("worker", "beat")

    await counts(site, "state = 'expired'", 1000)
    assert not site.processes["worker"].logged("row_failed")


@pytest.mark.parametrize(("tasks", "prompt"), [(30_000, 100), (360, MIB - 4)])
async def test_a_backlog_for_several_targets_is_delivered(site, executor, tasks, prompt):
    for name in ("t0", "t1", "t2"):
        await site.fleet.put(f"targets/{name}", url=executor.url, secret=executor.secret)
    # One emoji makes Python keep the whole prompt in four bytes a character.
    submit = """
        SELECT count(ebbtide.submit_task(
            jsonb_build_object('prompt', '🌊' || repeat('x', %s), 'target', 't' || mod(n, 3))))
        FROM generate_series(1, %s) n
    """
    await sql(site.database_url, submit, prompt, tasks)
    executor.answer = lambda body: body.clear() or executor.raw.clear() or 200  # Keeps none.

    await site.start("worker", "beat")

    await counts(site, "state = 'dispatched'", tasks)


async def test_2000_vms_with_the_largest_labels_are_reviewed_and_scanned(site):
    await site.fleet.post(
        "import", vms=[{"id": f"vm-{n}", "provider": "cloud"} for n in range(2000)]
    )
    await sql(
        site.database_url,
        """
        UPDATE ebbtide.vms SET labels = (
            SELECT jsonb_object_agg(lpad(n::text, 1000), repeat('x', 1000))
            FROM generate_series(1, 64) n)
        """,
    )

    await site.start("worker", "beat")

    async def reviewed():
        due = "SELECT count(*) FROM ebbtide.vms WHERE review_at <= now()"
        return await sql(site.database_url, due) == [0]

    await until(reviewed, 300)
    assert (await site.api.get("/v1/scan")).ok()["vms"]
