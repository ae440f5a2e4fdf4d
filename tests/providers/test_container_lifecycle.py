"""The whole product in real time: `ebbtide up`, dockerd, and the edge and agent in a container."""

import sys
from datetime import datetime
from pathlib import Path

import pytest

from app.guest.protocol import new_secret
from app.local.ports import free_port
from tests.providers.sites.site import unique
from tests.support.receiver import Receiver

pytestmark = pytest.mark.services

PYTHON = Path(sys.executable).resolve()
BORROWED = {"/bin", "/lib", "/lib64", "/usr", sys.base_prefix}
GUEST = f"""
{PYTHON} -I /guest.pyz agent --interval 1s --network off &
exec {PYTHON} -I /guest.pyz edge --port $PORT --data-dir /edge -- tr a-z A-Z
"""


@pytest.fixture
def site(docker_site):
    return docker_site


async def test_a_container_works_sleeps_wakes_is_warned_and_goes(site, up, tmp_path):
    name, port, secret = unique(), free_port(), new_secret()
    stranger = site.client.containers.get(site.create(unique(), {"fleet": "theirs"}))

    async def put(path, **body):
        (await up.put(f"/v1/{path}", body)).ok()

    async def until(path, field, wanted):
        async def read():
            return (await up.get(f"/v1/{path}")).ok()[field]

        await site.until(read, wanted)
        return (await up.get(f"/v1/{path}")).ok()

    async def result_of(prompt):
        task = (await up.post("/v1/tasks", {"vm": name, "prompt": prompt})).ok()
        return (await until(f"tasks/{task['id']}", "state", "succeeded"))["result"]

    async def happened(type):
        found = await up.get("/v1/events", params={"vm": name, "type": type})
        return bool(found.ok()["events"])

    async def set_timers(sleep, recycle):
        await put("policies/brief", sleep_after=sleep, warn_before=["3s"], recycle_after=recycle)

    await put("providers/docker", **site.spec, mode="enforce", adopt={"labels": {"fleet": "ours"}})
    await set_timers(sleep="off", recycle="off")
    executor = {"url": f"http://127.0.0.1:{port}/", "secret": secret}
    await put(f"vms/{name}", provider="docker", policy="brief", executor=executor)
    token = (await up.post("/v1/tokens", {"name": name, "vm": name})).ok()["token"]
    (tmp_path / "guest.pyz").write_bytes((await up.get("/guest.pyz")).body)
    site.create(
        name,
        command=["/bin/sh", "-c", GUEST],
        volumes=[f"{tmp_path}/guest.pyz:/guest.pyz:ro"]
        + [f"{folder}:{folder}:ro" for folder in BORROWED if Path(folder).exists()],
        environment={
            "PORT": port,
            "EBBTIDE_EDGE_SECRET": secret,
            "EBBTIDE_URL": up.url,
            "EBBTIDE_VM": name,
            "EBBTIDE_TOKEN": token,
        },
    )
    container = site.client.containers.get(name)

    assert await result_of("first") == "FIRST"

    await until(f"vms/{name}", "agent_status", "idle")
    await set_timers(sleep="3s", recycle="off")
    vm = await until(f"vms/{name}", "state", "sleeping")
    assert (vm["uid"], site.client.containers.get(name).status) == (container.id, "paused")

    assert await result_of("second") == "SECOND"
    assert await happened("vm.woke")

    async with Receiver() as inbox:
        await put("channels/hook", kind="webhook", url=inbox.url, secret=inbox.secret)
        await set_timers(sleep="3s", recycle="8s")
        vm = await until(f"vms/{name}", "is_recycled", True)
    stated = inbox.events("vm.recycle_warning")[-1]["recycle_at"]
    assert datetime.fromisoformat(vm["state_since"]) >= datetime.fromisoformat(stated)
    assert not vm["leaked"]
    assert not site.client.containers.list(all=True, filters={"name": name})

    namesake = site.client.containers.get(site.create(name))
    assert (await up.post(f"/v1/vms/{name}/connect")).status == 410
    await site.until(lambda: happened("vm.cleanup"), True)
    for spared in (namesake, stranger):
        assert site.client.containers.get(spared.id).status == "running"
