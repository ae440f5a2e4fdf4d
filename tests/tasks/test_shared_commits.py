"""One bad or blocked request costs those that share its commit nothing."""

import asyncio
from types import NoneType

import orjson
import psycopg
import pytest

from app.core.errors import Gone, Invalid, NotFound
from app.tasks import submit
from app.tasks.delivery.request import callback_token
from app.vms import agent_reports
from app.vms.agent_reports import AgentReport


@pytest.fixture
async def caller(settings):
    async with await psycopg.AsyncConnection.connect(settings.database_url) as connection:
        yield connection


def submitting(hub, **task):
    task = {"prompt": "x", "target": "pool"} | task
    return asyncio.create_task(submit.one(hub, task, orjson.dumps(task), "admin"))


async def test_submits_share_a_commit_but_not_their_refusals(fleet, hub):
    wrong = [{}, {"ttl": "soon"}, {}, {"target": "nowhere"}, {}]
    got = await asyncio.gather(*(submitting(hub, **w) for w in wrong), return_exceptions=True)

    assert [isinstance(each, Invalid) for each in got] == [bool(w) for w in wrong]
    assert (str(got[1])[:4], str(got[3])[:7], got[3].facts["item"]) == ("ttl:", "target:", 0)
    assert len({*await hub.db.column("SELECT CAST(xmin AS text) FROM ebbtide.tasks")}) == 1


@pytest.mark.parametrize("clash", [{"vm": "vm-1"}, {"idempotency_key": "k"}])
async def test_a_submit_that_meets_an_open_transaction_waits_alone(fleet, hub, caller, clash):
    await fleet.add_vm()
    task = psycopg.types.json.Jsonb({"prompt": "x", "target": "pool"} | clash)
    await caller.execute("SELECT ebbtide.submit_task(%s)", [task])
    blocked, *free = submitting(hub, **clash), submitting(hub), submitting(hub)

    await asyncio.gather(*free)
    assert not blocked.done()
    await caller.commit()
    assert (await blocked).created == ("vm" in clash)


async def test_reports_of_many_tasks_are_each_answered_for_themselves(fleet, hub, caller):
    ids = [await fleet.submit() for _ in range(7)]
    await fleet.settle()
    await fleet.post(f"tasks/{ids[2]}/cancel")
    await caller.execute("SELECT FROM ebbtide.tasks WHERE id = %s FOR UPDATE", [ids[6]])
    said = [
        {"progress": 0.5},
        {"output": [{"offset": 0, "text": "hi"}], "state": "succeeded", "result": "hi"},
        {"output": [{"offset": 0, "text": "bye"}]},
        {"output": [{"offset": 3, "text": "gap"}], "state": "succeeded"},
        {"state": "failed"},
        {"token": callback_token(await hub.signer(), ids[0])},
        {"state": "failed", "reason": "no"},
    ]
    reports = [
        {"task": id, "token": callback_token(await hub.signer(), id)} | report
        for id, report in zip(ids, said, strict=True)
    ]
    answer = asyncio.create_task(fleet.call_back(ids[0], "reports", {"reports": reports}))
    assert (await fleet.api.get(f"/v1/tasks/{ids[1]}?wait=30s")).ok()["result"] == "hi"
    await caller.commit()

    results = (await answer).ok()["results"]
    assert [result["status"] for result in results] == [200, 200, 410, 409, 422, 401, 200]
    assert [(await fleet.task(id)).state for id in ids] == [
        *("running", "succeeded", "cancelled", "dispatched", "dispatched", "dispatched", "failed")
    ]
    assert sorted(await hub.db.column("SELECT text FROM ebbtide.output")) == ["bye", "hi"]


async def test_a_task_starts_once(fleet, inbox):
    await fleet.add_channel(inbox, events=["task.started"])
    id = await fleet.submit(metadata={"run": 7})
    await fleet.settle()
    for _ in range(2):
        (await fleet.call_back(id, "heartbeat")).ok()
    await fleet.settle()
    (started,) = inbox.events("task.started")
    assert started.items() >= {"task": id, "state": "running", "metadata": {"run": 7}}.items()


async def test_signals_and_agents_reports_share_commits_but_not_their_refusals(fleet, hub, caller):
    for vm in ("a", "b", "locked", "gone"):
        await fleet.add_vm(vm)
    await fleet.post("vms/gone/recycle")
    await caller.execute("SELECT FROM ebbtide.vms WHERE id = 'locked' FOR NO KEY UPDATE")

    def reporting(vm, status="active"):
        return asyncio.create_task(agent_reports.record(hub, vm, AgentReport(status=status)))

    blocked = reporting("locked", "idle")
    got = await asyncio.gather(
        *map(reporting, ("a", "nobody", "b", "gone")), return_exceptions=True
    )

    assert [type(each) for each in got] == [NoneType, NotFound, NoneType, Gone]
    noted = "SELECT CAST(xmin AS text) FROM ebbtide.vms WHERE agent_status = 'active'"
    first, second = await hub.db.column(noted)
    assert first == second and not blocked.done()
    await caller.commit()
    await blocked
