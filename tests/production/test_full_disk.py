"""PostgreSQL on a small file system that really fills up."""

import asyncio
import errno
import secrets
import subprocess

import pytest

from app.local.child import scratch_folder
from app.local.ports import free_port
from app.local.servers import Postgres
from tests.production.deployment import sql, until


@pytest.fixture
def postgres(root):
    with scratch_folder("ebbtide-test-") as folder:
        disk = folder / "servers"
        disk.mkdir()
        if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk]):
            pytest.skip("cannot mount a tmpfs here")
        postgres = Postgres(folder, free_port(), secrets.token_hex(16))
        try:
            postgres.start()
            yield postgres
        finally:
            postgres.stop()
            subprocess.check_call(["umount", "--lazy", disk])


def fill(ballast, leaving):
    with ballast.open("wb", buffering=0) as file:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            while True:
                file.write(bytes(2**20))
        file.truncate(file.tell() - leaving)


@pytest.mark.parametrize("room", [2**20, 15 * 2**20], ids=["a table", "the write-ahead log"])
async def test_a_full_disk_refuses_tasks_and_loses_none(postgres, own, deploy, room):
    """With under 16 MiB the log cannot grow, and PostgreSQL crashes once it has to."""
    site = await deploy(postgres.url, own.redis_url)
    await site.works()
    ballast, accepted, refusals = postgres.data.parent / "ballast", {}, []
    fill(ballast, leaving=room)

    while len(refusals) < 10:
        reply = await site.offer(prompt := secrets.token_urlsafe(150_000))
        if reply.status < 300:
            accepted[reply.json["id"]] = prompt
        else:
            refusals.append(reply)
    assert accepted
    assert {reply.status for reply in refusals} == {503}

    async def database_is_back():
        if not postgres.running:  # As its service manager would.
            await asyncio.to_thread(postgres.start)
        return await sql(postgres.url, "SELECT 1")

    ballast.unlink()
    await until(database_is_back)
    await site.works()
    await site.reaches("dispatched", *accepted)
    assert {task: site.executor.deliveries(task)[0]["prompt"] for task in accepted} == accepted
