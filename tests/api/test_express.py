"""The short way to the busiest routes gives the answers that the long way does."""

import asyncio
import re

import pytest

from tests.support.api import ADMIN_TOKEN, _api

REQUESTS = [
    ("POST", "/v1/tasks", b'{"prompt": "p", "target": "pool", "idempotency_key": "k"}'),
    ("POST", "/v1/tasks", b'{"prompt": "p"}'),
    ("POST", "/v1/tasks?dry_run=1", b"{}"),
    ("POST", "/v1/tasks", b""),
    *(("POST", "/v1/tasks/{task}/heartbeat", body) for body in (b"", b"null", b"{", b'{"x": 1}')),
    ("POST", "/v1/tasks/{task}/fail", b""),
    ("POST", "/v1/tasks/{task}/stopped", b""),
    ("POST", "/v1/tasks/{task}/output", b'{"offset": 9, "text": "gap"}'),
    ("POST", "/v1/tasks/nonsense/complete", b"{}"),
    ("GET", "/v1/tasks/{task}?wait=1ms", None),
    ("GET", "/v1/tasks/{task}/output?stream=stderr&after=0", None),
    ("GET", "/v1/tasks/{task}/output?after=-1", None),
    ("GET", "/v1/vms/vm-1/gate", None),
    *(("POST", f"/v1/vms/{vm}/activity", b'{"source": "s"}') for vm in ("vm-1", "none", "a b")),
]


@pytest.mark.parametrize("token", [ADMIN_TOKEN, "wrong"])
async def test_both_ways_answer_alike(fleet, api, monkeypatch, token):
    await fleet.add_vm()
    task = await fleet.submit("p", idempotency_key="k")
    (await fleet.call_back(task, "heartbeat")).ok()

    async def answers():
        got = []
        for method, path, body in REQUESTS:
            reply = await api.request(method, path.format(task=task), data=body, token=token)
            said = reply.body and {k: v for k, v in reply.json.items() if k != "heard_at"}
            got.append((path, reply.status, reply.headers.get("content-type"), said))
        return got

    await answers()
    short = await answers()
    monkeypatch.setitem(_api().state._state, "shortcuts", [])
    for one, other in zip(short, await answers(), strict=True):
        if one[1] == 204:  # With no body, its type means nothing.
            one, other = one[:2], other[:2]
        assert one == other


async def test_every_shortcut_serves_a_usual_request(fleet, api, monkeypatch):
    await fleet.add_vm()
    one, other = await fleet.submit(), await fleet.submit()
    bodies = {
        "/v1/tasks": {"prompt": "p", "target": "pool"},
        **{f"/v1/tasks/{one}/{call}": {} for call in ("heartbeat", "complete", "stopped")},
        f"/v1/tasks/{other}/output": {"offset": 0, "text": "t"},
        f"/v1/tasks/{other}/reports": {"reports": []},
        f"/v1/tasks/{other}/fail": {"reason": "r"},
        **{f"/v1/vms/vm-1/{call}": {} for call in ("activity", "keep-awake")},
        "/v1/vms/vm-1/report": {"status": "idle"},
    }
    reads = f"/v1/tasks/{one}?wait=1s", f"/v1/tasks/{one}/output", "/v1/vms/vm-1/gate"
    assert len(bodies) + len(reads) == len(_api().state.shortcuts)
    monkeypatch.setattr(_api(), "middleware_stack", lambda *_: 1 / 0)

    for path, body in bodies.items():
        (await api.post(path, body)).ok()
    for path in reads:
        (await api.get(path)).ok()
    monkeypatch.undo()


async def test_a_body_that_comes_slowly_is_still_taken_whole(fleet, api):
    body = b'{"prompt": "slow", "target": "pool"}'
    reader, writer = await asyncio.open_connection("127.0.0.1", api.url.rpartition(":")[2])
    head = f"POST /v1/tasks HTTP/1.1\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body[:9])
    await asyncio.sleep(1.2)
    writer.write(body[9:])
    assert await reader.readline() == b"HTTP/1.1 201 Created\r\n"
    writer.close()


def request(path, body=b"", *lines, version="1.1"):
    head = [f"POST {path} HTTP/{version}", f"authorization: Bearer {ADMIN_TOKEN}", *lines]
    return "\r\n".join([*head, f"content-length: {len(body)}", "", ""]).encode() + body


async def statuses(api, *writes, pause=0.0):
    """Of every answer that comes before the server hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", api.url.rpartition(":")[2])
    for data in writes:
        writer.write(data)
        await asyncio.sleep(pause)
    answers = await asyncio.wait_for(reader.read(), 8)
    writer.close()
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d{3}) ", answers)]


SHORT = request("/v1/tasks", b'{"prompt": "p", "target": "pool"}')
DECLINED = request("/v1/tasks?unknown=1", b"{}")
LONG = request("/v1/resume")
LAST = request("/v1/vms/none/keep-awake", b"", "Connection: close")


@pytest.mark.parametrize("pause", [0, 0.002, 0.15])
@pytest.mark.parametrize("piece", [None, 90, 10_000])
async def test_one_connection_may_go_both_ways_however_its_bytes_are_cut(fleet, api, piece, pause):
    writes = [SHORT, DECLINED, SHORT, LONG, SHORT, LAST]
    if piece:
        whole = b"".join(writes)
        writes = [whole[at : at + piece] for at in range(0, len(whole), piece)]

    assert await statuses(api, *writes, pause=pause) == [201, 422, 201, 204, 201, 404]
    assert len((await api.get("/v1/tasks")).ok()["tasks"]) == 3


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (request("/v1/vms/a%40b/keep-awake", version="1.0"), 204),
        (request("/v1/vms/a%40b%2Fx/keep-awake", version="1.0"), 422),
        (request("/v1/vms/a@b/keep-awake", b"", "content-length: 0"), 400),
        (request("/v1/vms/a@b/keep-awake", b"", "transfer-encoding: chunked"), 400),
    ],
)
async def test_a_request_is_read_as_strictly_as_the_long_way_reads_it(fleet, api, sent, status):
    await fleet.add_vm("a@b")

    assert await statuses(api, sent) == [status]


async def test_a_fault_of_its_own_is_a_problem_document(fleet, api, hub):
    await hub.db.run("ALTER FUNCTION ebbtide.submit_tasks RENAME TO gone")
    try:
        reply = await api.post("/v1/tasks", {"prompt": "p", "target": "pool"})
    finally:
        await hub.db.run("ALTER FUNCTION ebbtide.gone RENAME TO submit_tasks")

    assert (reply.status, reply.headers["content-type"]) == (500, "application/problem+json")


@pytest.mark.parametrize("pause", [0, 0.02])
async def test_an_offer_of_http_2_is_declined_and_the_body_kept(fleet, api, pause):
    task = await fleet.submit()
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    sent = request(f"/v1/tasks/{task}/complete", b'{"result": "R"}', *offer)

    assert await statuses(api, sent[:-15], sent[-15:], LAST, pause=pause) == [200, 404]
    assert (await fleet.task(task)).result == "R"
    assert await statuses(api, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n") == [400]
