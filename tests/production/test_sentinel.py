"""A real failover: the master is lost with a sentinel, and the others promote the replica."""

import asyncio
import signal
from urllib.parse import quote, urlencode

import pytest

from app.local.ports import HOST
from tests.production.deployment import EVERYTHING, until
from tests.production.services import Certificate, Sentinels, open_folder
from tests.support.processes import eventually


@pytest.fixture
def group(tls):
    with (
        open_folder() as folder,
        Sentinels(folder, Certificate(folder, "group") if tls else None) as group,
    ):
        yield group


def url_of(group):
    hosts = ",".join(f"{HOST}:{port}" for port in group.sentinels)
    options = urlencode(group.tls | {"sentinel_password": group.OWN_PASSWORD}, quote_via=quote)
    scheme, password = "rediss" if group.tls else "redis", quote(group.PASSWORD, safe="")
    return f"{scheme}+sentinel://:{password}@{hosts}/{group.NAME}/3?{options}"


@pytest.mark.parametrize(("tls", "fate"), [(True, signal.SIGKILL), (False, signal.SIGSTOP)])
async def test_every_process_follows_a_failover(own, deploy, group, fate, record_property):
    site = await deploy(own.database_url, url_of(group), EVERYTHING)
    await site.works()

    async def workers():
        return (await site.flower("/api/workers", refresh=1)).json

    shown = f"{await until(workers)} {(await site.flower('/broker')).text}"
    assert (await site.flower("/api/queues/length")).ok()["active_queues"][0]["name"] == "ebbtide"

    for port in (group.master, group.sentinels[0]):
        group.processes[port].signal_group(fate)
    meanwhile = await site.fleet.submit()
    await asyncio.to_thread(eventually, group.promoted)

    record_property(f"Replica promoted after the master's {fate.name}", await site.works())
    await site.reaches("dispatched", meanwhile)
    await site.does_both_jobs()
    shown += "".join(process.log.read_text() for process in site.cluster.processes)
    for password in (group.PASSWORD, group.OWN_PASSWORD):
        assert password not in shown and quote(password, safe="") not in shown
