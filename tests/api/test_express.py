"""The short way to the busiest routes gives the answers that the long way does."""

import asyncio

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


async def test_a_body_that_comes_slowly_is_still_taken_whole(fleet, api):
    body = b'{"prompt": "slow", "target": "pool"}'
    reader, writer = await asyncio.open_connection("127.0.0.1", api.url.rpartition(":")[2])
    head = f"POST /v1/tasks HTTP/1.1\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body[:9])
    await asyncio.sleep(1.2)
    writer.write(body[9:])
    assert await reader.readline() == b"HTTP/1.1 201 Created\r\n"
    writer.close()
