"""Output, as executors send it and callers follow it."""

import asyncio
import random

import orjson
import pytest

from app.core.pass_kinds import Pass
from app.hub import open_hub
from app.tasks import output, views
from tests.support.api import ADMIN_TOKEN
from tests.support.fleet import eventually


@pytest.fixture
async def task(fleet):
    id = await fleet.submit()
    await fleet.settle()
    return id


async def send(fleet, task, offset, text, **more):
    return await fleet.call_back(task, "output", {"offset": offset, "text": text} | more)


async def read(api, task, **params):
    return (await api.get(f"/v1/tasks/{task}/output", params=params)).ok()


async def read_all(api, task):
    pieces = [await read(api, task)]
    while not pieces[-1]["ended"]:
        pieces.append(await read(api, task, after=pieces[-1]["next"]))
    return "".join(piece["text"] for piece in pieces), sum(piece["left_out"] for piece in pieces)


async def waiting(hub, count=1):
    await eventually(lambda: hub.news._count >= count)


async def test_output_is_read_from_where_the_reader_left_off(fleet, api, task):
    (await send(fleet, task, 0, "héllo 🌊\0")).ok()
    (await send(fleet, task, 0, "oops", stream="stderr")).ok()
    first = await read(api, task)
    assert first == {"text": "héllo 🌊\ufffd", "next": 8, "ended": False, "left_out": 0}

    (await send(fleet, task, 8, "!")).ok()
    (await fleet.call_back(task, "fail", {"reason": "exit status 1"})).ok()
    assert (await read(api, task, after=8)).items() >= {"text": "!", "ended": True}.items()
    assert (await read(api, task, stream="stderr"))["text"] == "oops"
    assert (await api.get(f"/v1/tasks/{task}/output?after=10")).status == 422


async def test_repeats_and_overlaps_store_each_character_once(fleet, api, task):
    dice = random.Random(14)
    whole, sent = "".join(dice.choices("aé🌊\n", k=200_000)), 0
    while sent < len(whole):
        start = max(sent - dice.choice([0, 5, 40_000]), 0)
        text = whole[start : start + dice.choice([1, 100, 50_000])]
        for answer in await asyncio.gather(*(send(fleet, task, start, text) for _ in range(2))):
            answer.ok()
        sent = max(sent, start + len(text))
    (await fleet.call_back(task, "complete")).ok()
    assert await read_all(api, task) == (whole, 0)


async def test_a_gap_is_refused_unless_it_is_meant_and_then_it_is_stated(fleet, api, task):
    (await send(fleet, task, 0, "é")).ok()
    refused = await send(fleet, task, 2, "counted in bytes")
    assert (refused.status, refused.json["next"]) == (409, 1)

    (await send(fleet, task, 10**9 + 1, "end", after_gap=True)).ok()
    (await fleet.call_back(task, "complete")).ok()
    stated = "é\n[1,000,000,000 characters of stdout are left out here]\nend"
    assert await read_all(api, task) == (stated, 10**9)


async def test_past_the_cap_the_start_and_the_end_are_kept(fleet, api, task, monkeypatch):
    monkeypatch.setattr(output, "CAP_BYTES", cap := 2**20)
    whole = "".join(f"{n:09}\n" for n in range(300_000))
    for at in range(0, len(whole), 70_000):
        (await send(fleet, task, at, whole[at : at + 70_000])).ok()
        assert await fleet.hub.db.value("SELECT sum(length(text)) FROM ebbtide.output") <= cap
    (await fleet.call_back(task, "complete")).ok()

    text, left_out = await read_all(api, task)
    start, end = text.split(f"\n[{left_out:,} characters of stdout are left out here]\n")
    assert whole == start + whole[len(start) : len(start) + left_out] + end
    assert min(len(start), len(end)) > cap * 0.4


@pytest.mark.parametrize("closed_by", ["stopped", "time"])
async def test_last_output_is_taken_after_a_cancel(fleet, api, task, clock, closed_by):
    await fleet.post(f"tasks/{task}/cancel")
    assert (await send(fleet, task, 0, "terminated")).ok()["state"] == "cancelled"
    assert not (await read(api, task))["ended"]

    if closed_by == "stopped":
        (await fleet.call_back(task, "stopped")).ok()
    else:
        await clock.advance("91s")
    assert (await send(fleet, task, 10, "more")).status == 410
    assert await read_all(api, task) == ("terminated", 0)


async def test_output_goes_with_its_task(fleet, task, clock):
    (await send(fleet, task, 0, "x")).ok()
    (await fleet.call_back(task, "complete")).ok()
    await clock.advance("400d")
    assert (await fleet.run(Pass.UPKEEP))["tasks_removed"] == 1
    assert not await fleet.hub.db.all("SELECT FROM ebbtide.output")


async def test_waiters_on_another_api_hold_no_connection_and_hear_at_once(fleet, task, monkeypatch):
    monkeypatch.setattr("app.redis.news.LONGEST_QUIET_SECONDS", 600)
    async with open_hub(fleet.hub.settings, connections=1) as other:
        lines = [
            asyncio.create_task(output.read(other, task, "stdout", 0, 300)) for _ in range(300)
        ]
        end = asyncio.create_task(views.wait_for_end(other, task, 300))
        await eventually(lambda: other.redis.pubsub_channels("ebbtide:news"))
        async with asyncio.timeout(30):
            assert await other.db.value("SELECT 1") == 1
            (await send(fleet, task, 0, "line")).ok()
            assert {line.text for line in await asyncio.gather(*lines)} == {"line"}
            assert not end.done()
            (await fleet.call_back(task, "complete")).ok()
            await end


async def test_a_waiter_finds_out_even_if_the_news_is_lost(fleet, api, hub, task, monkeypatch):
    monkeypatch.setattr("app.redis.news.LONGEST_QUIET_SECONDS", 0.1)
    monkeypatch.setattr(hub.news, "announce", lambda subjects: None)
    answer = asyncio.create_task(api.get(f"/v1/tasks/{task}?wait=5m"))
    await waiting(hub)
    (await fleet.call_back(task, "complete", {"result": "end", "result_truncated": True})).ok()
    async with asyncio.timeout(30):
        assert (await answer).ok().items() >= {"result": "end", "result_truncated": True}.items()


async def test_a_wait_ends_with_its_time_or_with_the_process(api, hub, task):
    assert (await api.get(f"/v1/tasks/{task}?wait=10ms")).ok()["state"] == "dispatched"
    assert "at most 5m" in (await api.get(f"/v1/tasks/{task}?wait=1h")).detail
    answer = asyncio.create_task(read(api, task, wait="5m"))
    await waiting(hub)
    hub.news.end_watches()
    assert (await answer).items() >= {"text": "", "ended": False}.items()


async def events_of(api, task, token=ADMIN_TOKEN, **headers):
    headers |= {"accept": "text/event-stream", "authorization": f"Bearer {token}"}
    async with api.session.get(f"{api.url}/v1/tasks/{task}/output", headers=headers) as answer:
        while block := await answer.content.readuntil(b"\n\n"):
            if block != b":\n\n":
                name, id, data = (line.split(": ", 1)[1] for line in block.decode().split("\n")[:3])
                yield name, id, orjson.loads(data)


async def test_a_stream_has_both_outputs_and_the_state_and_resumes(fleet, api, task):
    events = events_of(api, task)
    assert (await anext(events))[2]["state"] == "dispatched"
    (await send(fleet, task, 0, "a\n\ndata: b\r")).ok()
    assert await anext(events) == ("stdout", "11:0", {"text": "a\n\ndata: b\r"})
    assert (await anext(events))[2]["state"] == "running"
    await events.aclose()

    (await send(fleet, task, 0, "warning", stream="stderr")).ok()
    (await fleet.call_back(task, "complete")).ok()
    rest = [event async for event in events_of(api, task, **{"last-event-id": "11:0"})]
    assert [(name, id) for name, id, _ in rest] == [(n, "11:7") for n in ("stderr", "state", "end")]


async def test_a_stream_outlasts_the_time_that_a_body_may_stall(fleet, api, task, monkeypatch):
    monkeypatch.setattr("app.api.bodies.LONGEST_STALL_SECONDS", 0.3)
    await anext(events := events_of(api, task))
    await asyncio.sleep(0.8)

    (await send(fleet, task, 0, "late")).ok()
    assert await anext(events) == ("stdout", "4:0", {"text": "late"})
    await events.aclose()


async def test_a_stream_stops_when_its_token_is_revoked(fleet, api, task):
    token = (await fleet.post("tokens", name="viewer", scopes=["read"]))["token"]
    await anext(events := events_of(api, task, token))
    (await api.delete("/v1/tokens/viewer")).ok()
    (await send(fleet, task, 0, "not for you")).ok()
    assert [event async for event in events] == []
