"""A busy far side slows its whole lane, which then finds the rate that is allowed."""

from datetime import timedelta

import pytest
from aiohttp import web

from app.core.pass_kinds import Pass
from app.events.channels import Webhook
from app.providers.base import Throttled
from app.providers.http import HttpProvider
from tests.support.lifecycle import add_vms, after, alerts, state


def busy(seconds):
    return web.Response(status=429, headers={"retry-after": str(seconds)})


async def submit(fleet, count):
    for _ in range(0, count, 1000):
        tasks = [{"prompt": "p", "target": "pool"}] * min(count, 1000)
        await fleet.post("tasks/batch", tasks=tasks)


async def test_a_backlog_waits_out_retry_after_as_one(fleet, hub, executor):
    executor.answer = busy(60)
    await submit(fleet, 5000)

    await fleet.run(Pass.DELIVER)
    first = len(executor.received)
    await after(fleet, "30s")
    assert len(executor.received) == first <= 512
    assert await hub.db.value("SELECT sum(attempts) FROM ebbtide.outbox") == first

    await after(fleet, "31s")
    assert len(executor.received) == first + 1
    assert "HTTP 429" in (await alerts(fleet))["busy"]["message"]


async def test_a_lane_is_free_again_soon_after_a_blip(fleet, hub, executor):
    executor.answer = busy(1)
    await submit(fleet, 1)
    await fleet.run(Pass.DELIVER)
    executor.answer = 200
    await submit(fleet, 3000)

    for _ in range(100):
        await fleet.clock.advance("100ms")
        await fleet.run(Pass.DELIVER)

    assert await hub.db.value("SELECT count(*) FROM ebbtide.outbox") == 0
    assert await hub.db.value("SELECT count(*) FROM ebbtide.throttles") == 0


async def test_a_lane_finds_the_rate_that_is_allowed(fleet, hub, executor):
    """Fifty a second, with a second's worth in reserve."""
    tokens, refused = 0, 0

    def limit(_):
        nonlocal tokens, refused
        tokens, refused = max(tokens - 1, 0), refused + (not (allowed := tokens >= 1))
        return 200 if allowed else busy(1)

    executor.answer = limit
    await submit(fleet, 1)
    await fleet.run(Pass.DELIVER)
    await submit(fleet, 2000)
    began = last = await fleet.clock.now()

    while last - began < timedelta(seconds=30):
        await fleet.clock.advance("100ms")
        now = await fleet.clock.now()
        tokens, last = min(50, tokens + 50 * (now - last).total_seconds()), now
        await fleet.run(Pass.DELIVER)

    taken = len(executor.received) - refused
    assert taken > 30 * 50 / 2 and refused < taken / 10


async def test_a_conflict_slows_only_its_own_task(fleet, executor):
    executor.answer = lambda body: 409 if body["prompt"] == "stuck" else 200
    await fleet.submit("stuck")
    await fleet.run(Pass.DELIVER)

    task = await fleet.submit()
    await fleet.run(Pass.DELIVER)

    assert (await fleet.task(task)).state == "dispatched"


@pytest.mark.parametrize("sent", [True, False], ids=["the delete", "a look before it"])
async def test_throttled_deletes_go_singly_and_only_those_sent_count(fleet, hub, monkeypatch, sent):
    calls = []

    async def throttle(_, vm):
        calls.append(vm.id)
        error = Throttled("slow down", timedelta(seconds=2))
        error.refused_change = sent
        raise error

    vms = await add_vms(fleet, 10)
    await fleet.clock.advance("3d1s")
    await fleet.claim_due()
    with monkeypatch.context() as patch:
        patch.setattr(HttpProvider, "delete", throttle)
        await fleet.run(Pass.DELETE)
        for span in ("61s", "1s"):
            await after(fleet, span)
    assert len(calls) == 11
    assert await hub.db.value("SELECT sum(attempts) FROM ebbtide.recycles") == 11 * sent

    for _ in range(25):
        await after(fleet, "3s")
    assert {await state(fleet, vm) for vm in vms} == {"recycled"} and not fleet.provider.machines


async def test_a_throttled_provider_is_not_looked_at_until_it_asks(fleet, provider):
    await add_vms(fleet, 300)
    provider.script("look", 429)

    await after(fleet, "16m")
    first = provider.count("look")
    await after(fleet, "2s")

    assert first < 300 and provider.count("look") == first + 1


async def end_tasks(fleet, count):
    for _ in range(count):
        await fleet.post(f"tasks/{await fleet.submit()}/cancel")


async def test_a_channel_waits_out_retry_after(fleet, inbox):
    inbox.answer = busy(60)
    await fleet.add_channel(inbox)
    await end_tasks(fleet, 1)
    await fleet.run(Pass.NOTIFY)

    await end_tasks(fleet, 5)
    await after(fleet, "50s")

    assert len(inbox.received) == 1


async def test_a_receiver_that_is_gone_gets_nothing_until_a_test_says_otherwise(fleet, inbox):
    inbox.answer = 410
    await fleet.add_channel(inbox)
    await end_tasks(fleet, 1)
    await fleet.settle()

    await after(fleet, "5h")
    assert len(inbox.received) == 1 and "410" in (await alerts(fleet))["channel_failing"]["message"]
    inbox.answer = 200
    await fleet.post("channels/hook/test")
    await fleet.settle()

    assert len(inbox.events("task.cancelled")) == 2


async def test_a_services_own_limit_is_kept_from_the_start(fleet, inbox, monkeypatch):
    monkeypatch.setattr(Webhook, "most_per_minute", 20)
    await fleet.add_channel(inbox)
    await end_tasks(fleet, 30)

    for _ in range(15):
        await fleet.run(Pass.NOTIFY)
        await fleet.clock.advance("2s")

    assert 5 <= len(inbox.received) <= 10


async def test_a_mended_channel_gets_past_what_has_expired(fleet, hub, inbox):
    inbox.answer = 500
    await fleet.add_channel(inbox)
    await submit(fleet, 300)
    await hub.db.run("UPDATE ebbtide.tasks SET ttl = '1 s', check_at = ebbtide.now()")
    await after(fleet, "2s")
    await fleet.clock.advance("25h")
    await end_tasks(fleet, 1)

    inbox.answer = 200
    await fleet.settle()

    assert len(inbox.events("task.cancelled")) == 1
    assert await hub.db.value("SELECT count(*) FROM ebbtide.notifications") == 0
