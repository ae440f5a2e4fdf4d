import asyncio
from datetime import datetime, timedelta
from email.utils import format_datetime

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from app.core.pass_kinds import Pass
from app.local.ports import free_port
from app.passes import breakers
from app.passes.breakers import Report
from app.passes.loop import drain
from app.passes.slots import Slot
from app.tasks.delivery.dispatcher import Dispatcher
from tests.support.fleet import eventually
from tests.support.receiver import Receiver


async def submit_many(fleet, n, target="pool", prompt="x"):
    tasks = [{"prompt": f"{prompt}{i}", "target": target} for i in range(n)]
    return [task["id"] for task in (await fleet.post("tasks/batch", tasks=tasks))["tasks"]]


async def wait_of(fleet, id):
    return datetime.fromisoformat((await fleet.task(id)).next_attempt_at) - await fleet.clock.now()


async def test_a_delivery_is_signed_and_carries_its_whole_context(fleet, executor, api):
    await fleet.put("targets/pool", url=executor.url, secret=executor.secret, type="gpu")
    await fleet.put("agents/coder", system_prompt="Be brief.", model_params={"model": "m", "n": 1})
    id = await fleet.submit("fix it", agent="coder", model_params={"n": 2}, metadata={"run": 7})

    assert await fleet.run(Pass.DELIVER) == {"delivered": 1}

    headers, body = executor.raw[0]
    delivery = Webhook(executor.secret).verify(body, headers)
    assert delivery.pop("callback")["url"] == f"{api.url}/v1/tasks/{id}"
    assert delivery == {
        "hub_task_id": id,
        "prompt": "fix it",
        "model_params": {"model": "m", "n": 2},
        "metadata": {"run": 7},
        "agent": {"name": "coder", "system_prompt": "Be brief."},
        "target_type": "gpu",
        "vm": None,
        "previously_accepted": False,
    }
    assert (await fleet.task(id)).state == "dispatched"


async def test_a_task_for_a_sleeping_vm_wakes_it_and_goes_to_its_executor(
    fleet, executor, provider
):
    vm = await fleet.add_vm(executor={"url": executor.url, "secret": executor.secret})
    await fleet.post(f"vms/{vm}/sleep")
    await fleet.settle()
    id = await fleet.submit(vm=vm)

    await fleet.run(Pass.DELIVER)
    assert (await fleet.task(id)).waiting_on == "vm"
    assert not executor.received

    await fleet.settle()
    assert provider.machines[vm].state == "running"
    assert [(d["vm"], d["target_type"]) for d in executor.received] == [(vm, "vm")]
    assert (await fleet.task(id)).attempts == 1


async def test_racing_passes_deliver_each_task_once(fleet, executor):
    ids = await submit_many(fleet, 1000)

    await asyncio.gather(*(fleet.run(Pass.DELIVER) for _ in range(3)))

    assert sorted(delivery["hub_task_id"] for delivery in executor.received) == sorted(ids)


@pytest.mark.parametrize("status", [409, 429, 503])
async def test_a_busy_target_is_waited_for_and_its_breaker_stays_shut(fleet, executor, status):
    executor.answer = web.Response(status=status, headers={"retry-after": "120"})
    ids = await submit_many(fleet, 8)

    assert await fleet.run(Pass.DELIVER) == {"busy": 8}

    assert (await fleet.task(ids[0])).waiting_on == "target_busy"
    assert timedelta(seconds=100) < await wait_of(fleet, ids[0]) <= timedelta(seconds=120)


async def test_retry_after_may_be_a_date_or_nonsense(fleet, executor, clock):
    later = format_datetime(await clock.now() + timedelta(minutes=10), usegmt=True)
    waits = {
        later: (580, 600),
        "soon": (-20, 1),
        "9" * 400: (3580, 3600),
        "-5": (-20, 1),
        "é": (-20, 1),
    }
    executor.answer = lambda task: web.Response(status=429, headers={"retry-after": task["prompt"]})
    ids = {header: await fleet.submit(header) for header in waits}

    await fleet.run(Pass.DELIVER)

    for header, (least, most) in waits.items():
        own = "SELECT due_at - ebbtide.now() FROM ebbtide.outbox WHERE task = :id"
        assert least < (await fleet.hub.db.value(own, id=ids[header])).total_seconds() <= most
    assert await wait_of(fleet, ids["soon"]) > timedelta(minutes=59)  # Its whole lane is paused.


async def test_another_4xx_fails_the_task_with_what_the_executor_said(fleet, executor):
    executor.answer = web.Response(status=400, body=b"no such model\0\xff")
    id = await fleet.submit()
    await fleet.run(Pass.DELIVER)

    task = await fleet.task(id)
    assert task.state == "failed"
    assert "HTTP 400: no such model" in task.reason


async def test_the_delay_stays_at_its_cap_after_ten_thousand_failures(fleet, executor, hub):
    executor.answer = 500
    id = await fleet.submit()
    await hub.db.run("UPDATE ebbtide.outbox SET attempts = 9999")

    await fleet.run(Pass.DELIVER)

    task = await fleet.task(id)
    assert (task.attempts, task.waiting_on, task.last_error) == (10_000, "retry", "HTTP 500")
    assert timedelta(seconds=20) < await wait_of(fleet, id) <= timedelta(seconds=60)


async def test_five_failures_leave_one_probe_at_a_time_until_one_succeeds(fleet, executor, clock):
    executor.answer = 502
    await submit_many(fleet, 5)
    await fleet.run(Pass.DELIVER)
    waiting, *_ = await submit_many(fleet, 20)
    assert (await fleet.task(waiting)).waiting_on == "target_failing"

    await clock.advance("5m")
    assert await fleet.run(Pass.DELIVER) == {"failing": 1}

    executor.answer = "hang"
    await clock.advance("61s")
    seen = len(executor.received)
    probing = asyncio.create_task(fleet.run(Pass.DELIVER))
    await eventually(lambda: len(executor.received) > seen)
    assert not await fleet.run(Pass.DELIVER)

    executor.answer = 200
    executor.release()
    assert await probing == {"delivered": 25}


@pytest.mark.parametrize(
    ("reachable", "reason"), [(True, "delivery_unconfirmed"), (False, "undelivered")]
)
async def test_a_task_expires_saying_whether_it_may_have_arrived(
    fleet, executor, clock, reachable, reason
):
    executor.answer = 500
    url = executor.url if reachable else f"http://127.0.0.1:{free_port()}"
    await fleet.put("targets/pool", url=url, secret=executor.secret)
    id = await fleet.submit(ttl="1h")
    await fleet.run(Pass.DELIVER)

    await clock.advance("1h")
    await fleet.settle()

    task = await fleet.task(id)
    assert (task.state, task.reason) == ("expired", reason)
    assert task.detail == ("HTTP 500" if reachable else "connection refused")


async def test_max_in_flight_holds_across_passes_and_frees_in_order(fleet, executor):
    await fleet.put("targets/pool", url=executor.url, secret=executor.secret, max_in_flight=2)
    ids = await submit_many(fleet, 6)

    await asyncio.gather(*(fleet.run(Pass.DELIVER) for _ in range(4)))
    assert {delivery["hub_task_id"] for delivery in executor.received} == {*ids[:2]}
    assert (await fleet.task(ids[2])).waiting_on == "target_full"

    await fleet.post(f"tasks/{ids[0]}/complete")
    await fleet.run(Pass.DELIVER)
    assert [delivery["hub_task_id"] for delivery in executor.received[2:]] == [ids[2]]


async def test_a_hung_target_with_a_backlog_does_not_hold_up_another(fleet, executor):
    async with Receiver() as hung:
        hung.answer = "hang"
        await fleet.put("targets/hung", url=hung.url, secret=hung.secret)
        for _ in range(5):
            await submit_many(fleet, 1000, "hung")
        delivering = asyncio.create_task(fleet.run(Pass.DELIVER))
        await eventually(lambda: hung.received)

        id = await fleet.submit()
        await eventually(lambda: executor.deliveries(id), seconds=8)

        assert len(hung.received) <= Dispatcher.lane_width
        delivering.cancel()


async def test_large_prompts_are_claimed_a_few_at_a_time(fleet, hub):
    await submit_many(fleet, 6, prompt="x" * 1_000_000)

    assert len(await Dispatcher(hub).claim({"target:pool": 50})) == 2


async def test_a_worker_whose_lease_was_taken_over_records_nothing(fleet, hub, executor, clock):
    id = await fleet.submit()
    slow, successor = Dispatcher(hub), Dispatcher(hub)
    (stale,) = await slow.claim({"target:pool": 1})
    await clock.advance("16s")
    (fresh,) = await successor.claim({"target:pool": 1})

    for answer in (400, 500, {"state": "failed"}):
        executor.answer = answer
        await slow.settle([(stale, await slow.call(stale))])
    assert (await fleet.task(id)).waiting_on == "delivery"

    executor.answer = 200
    await successor.settle([(fresh, await successor.call(fresh))])
    assert (await fleet.task(id)).state == "dispatched"


@pytest.mark.parametrize("stale_first", [True, False])
@pytest.mark.parametrize(
    ("late", "answer", "state"),
    [(400, 200, "dispatched"), (400, 500, "queued"), ({"state": "failed"}, 200, "dispatched")],
)
async def test_a_stale_answer_settled_with_a_fresh_one_counts_for_nothing(
    fleet, hub, executor, clock, late, answer, state, stale_first
):
    id, dispatcher, done = await fleet.submit(), Dispatcher(hub), []
    for executor.answer in (late, answer):
        await clock.advance("16s")
        (post,) = await dispatcher.claim({"target:pool": 1})
        done.append((post, await dispatcher.call(post)))

    await dispatcher.settle(done if stale_first else done[::-1])

    assert (await fleet.task(id)).state == state


async def test_tasks_settled_together_each_keep_their_own_fence_attempts_and_patience(
    fleet, hub, executor, clock
):
    for name, patience in {"pool": "off", "brief": "30s"}.items():
        spec = {"url": executor.url, "secret": executor.secret, "heartbeat_timeout": patience}
        await fleet.put(f"targets/{name}", **spec)
    dispatcher = Dispatcher(hub)
    retaken, lost = await submit_many(fleet, 2)
    _, stale = sorted(await dispatcher.claim({"target:pool": 2}), key=lambda p: p.items[0].task)
    await clock.advance("16s")
    brief = await fleet.submit(target="brief")
    posts = await dispatcher.claim({"target:pool": 2, "target:brief": 1})
    ours = [stale, *(post for post in posts if post.items[0].task != lost)]

    await dispatcher.settle([(post, await dispatcher.call(post)) for post in ours])

    rows = await hub.db.all("SELECT id, attempts, check_at - accepted_at FROM ebbtide.tasks")
    assert {id: (attempts, patience) for id, attempts, patience in rows} == {
        retaken: (2, timedelta(hours=24)),
        brief: (1, timedelta(seconds=30)),
        lost: (0, None),
    }


async def test_a_task_deleted_by_hand_is_not_sent_and_leaves_the_outbox(fleet, hub, executor):
    deleted, kept = await submit_many(fleet, 2)
    await hub.db.run("DELETE FROM ebbtide.tasks WHERE id = :id", id=deleted)

    assert await fleet.run(Pass.DELIVER) == {"delivered": 1, "unneeded": 1}

    assert [delivery["hub_task_id"] for delivery in executor.received] == [kept]
    assert not await hub.db.all("SELECT task FROM ebbtide.outbox")


async def test_a_result_that_beats_the_2xx_stands(fleet, executor, api):
    async def finish_first(delivery):
        path = delivery["callback"]["url"].removeprefix(api.url)
        (
            await api.post(f"{path}/complete", {"result": 42}, token=delivery["callback"]["token"])
        ).ok()
        return 202

    executor.answer = finish_first
    id = await fleet.submit()
    await fleet.run(Pass.DELIVER)

    task = await fleet.task(id)
    assert (task.state, task.result, task.attempts) == ("succeeded", 42, 1)


async def test_an_unstorable_answer_fails_its_own_task_and_no_other(fleet, executor):
    results = {"fine": "ok", "nul": "a\0b", "huge": "x" * 2**20}
    executor.answer = lambda task: {"state": "succeeded", "result": results[task["prompt"]]}
    ids = [await fleet.submit(prompt) for prompt in results]

    await fleet.run(Pass.DELIVER)

    ends = [(task.state, task.reason) for task in [await fleet.task(id) for id in ids]]
    assert ends == [("succeeded", None), *[("failed", "result_refused")] * 2]


async def test_signatures_follow_the_databases_clock_and_not_the_workers(fleet, executor, clock):
    await clock.advance("10m")
    await fleet.submit()
    await fleet.run(Pass.DELIVER)

    signed_at = int(executor.raw[0][0]["webhook-timestamp"])
    assert abs(signed_at - (await clock.now()).timestamp()) < 60


async def test_a_callers_open_transaction_holds_up_no_other_task(fleet, hub, executor):
    vm = await fleet.add_vm()
    await fleet.post(f"vms/{vm}/sleep")
    await fleet.settle()
    await fleet.submit(vm=vm, target="pool")
    unrelated = await fleet.submit()

    async with hub.db.transaction() as tx:
        await tx.run("SELECT FROM ebbtide.vms FOR UPDATE")
        await fleet.run(Pass.DELIVER)

    assert (await fleet.task(unrelated)).state == "dispatched"


async def test_tasks_that_always_fail_do_not_keep_a_good_one_waiting(fleet, executor, clock):
    executor.answer = lambda task: 200 if task["prompt"] == "good" else 500
    await submit_many(fleet, 10)
    await fleet.run(Pass.DELIVER)
    await clock.advance("5s")
    good = await fleet.submit("good")

    await fleet.run(Pass.DELIVER)

    assert (await fleet.task(good)).state == "dispatched"


async def test_at_a_full_target_a_dead_workers_task_goes_first(fleet, hub, executor, clock):
    await fleet.put("targets/pool", url=executor.url, secret=executor.secret, max_in_flight=1)
    first, *_ = await submit_many(fleet, 3)
    await Dispatcher(hub).claim({"target:pool": 10})
    await clock.advance("16s")

    await fleet.run(Pass.DELIVER)

    assert [delivery["hub_task_id"] for delivery in executor.received] == [first]


async def test_an_agents_size_and_many_lanes_count_towards_a_claims_bound(fleet, hub, executor):
    await fleet.put("agents/wordy", system_prompt="x" * 200_000)
    for n in range(8):
        await fleet.put(f"targets/t{n}", url=executor.url, secret=executor.secret)
        await fleet.submit(target=f"t{n}", agent="wordy")

    assert len(await Dispatcher(hub).claim({f"target:t{n}": 1 for n in range(8)})) == 2


async def test_an_unreadable_target_holds_up_only_its_own_tasks(fleet, hub, executor):
    await fleet.put("targets/odd", url=executor.url, secret=executor.secret)
    odd, fine = await fleet.submit(target="odd"), await fleet.submit()
    await hub.db.run("""UPDATE ebbtide.targets SET spec = '{"new": 1}' WHERE name = 'odd'""")

    await fleet.run(Pass.DELIVER)

    assert "settings cannot be read" in (await fleet.task(odd)).last_error
    assert (await fleet.task(fine)).state == "dispatched"


async def test_passes_with_opposite_news_of_two_targets_do_not_deadlock(hub):
    async def record(mended, failing):
        async with hub.db.transaction() as tx:
            reports = [Report(mended, False, answered=True), Report(failing, False, error="down")]
            await breakers.record(tx, reports)

    for _ in range(30):
        await breakers.trip(hub.db, "a", "down"), await breakers.trip(hub.db, "b", "down")
        await asyncio.gather(record("a", "b"), record("b", "a"))

        assert await hub.db.value("SELECT count(*) FROM ebbtide.breakers") >= 1


async def test_what_waits_for_a_slow_settle_keeps_its_lease(fleet, hub):
    await fleet.submit()
    lease_ends = "SELECT due_at FROM ebbtide.outbox"

    class Slow(Dispatcher):
        async def settle(self, done):
            first = await hub.db.value(lease_ends)
            while await hub.db.value(lease_ends) <= first:
                await asyncio.sleep(0.02)
            return await super().settle(done)

    dispatcher = Slow(hub)
    dispatcher.lease = timedelta(seconds=3)

    assert await asyncio.wait_for(drain(dispatcher, Slot()), 20) == {"delivered": 1}
