"""Workers on three hosts. One loses the stores while it holds leases, and comes back."""

import asyncio
from collections import defaultdict

import pytest
from aiohttp import web

from tests.production.deployment import sql
from tests.production.network import EXECUTORS, STORES, Network
from tests.production.services import restart_with
from tests.support.cluster import BIN
from tests.support.fleet import eventually


@pytest.fixture
def network(root, own):
    with Network(hosts=3) as network:
        network.build()
        address = network.address(STORES)
        with (own.postgres.data / "pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {address}/24 scram-sha-256\n")
        restart_with(own.postgres, f"--listen_addresses=127.0.0.1,{address}")
        restart_with(own.valkey, "--bind", "127.0.0.1", address)
        yield network


class Splitter:
    """Cuts off the first host that delivers, and tells that host alone that its tasks failed."""

    def __init__(self, network):
        self.network, self.victim, self.healed = network, None, False
        self.tasks_from = defaultdict(set)

    async def handle(self, request):
        host = int(request.remote.rpartition(".")[2])
        self.tasks_from[host].add((await request.json())["hub_task_id"])
        if self.victim is None:
            self.victim = host
            self.network.set_link(STORES, host, "down")
        if host == self.victim and not self.healed:
            return web.json_response({"state": "failed", "reason": "told to the stale worker"})
        return web.Response()

    def heal(self):
        self.network.set_link(STORES, self.victim, "up")
        self.healed = True


@pytest.fixture
async def splitter(network):
    splitter, app = Splitter(network), web.Application()
    app.router.add_post("/", splitter.handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, network.address(EXECUTORS), 0).start()
    splitter.url = "http://{}:{}/".format(*runner.addresses[0])
    yield splitter
    await runner.cleanup()


def start_worker(site, network, host):
    settings, stores = site.cluster.settings, network.address(STORES)
    return site.cluster.start(
        *(network.ip, "netns", "exec", network.namespace(host)),
        *(BIN / "celery", "-A", "app", "worker", "-n", f"host{host}"),
        EBBTIDE_DATABASE_URL=settings.database_url.replace("127.0.0.1", stores),
        EBBTIDE_REDIS_URL=settings.redis_url.replace("127.0.0.1", stores),
        NO_PROXY="*",
    )


def deliveries_ended(worker):
    ends = worker.logged("pass_ended") + worker.logged("pass_interrupted")
    return [end for end in ends if end["kind"] == "deliver_tasks"]


@pytest.mark.parametrize("extra_seconds", [0, 20], ids=["connections survive", "connections die"])
async def test_a_partitioned_worker_loses_nothing_and_records_nothing(
    own, network, splitter, deploy, extra_seconds, record_property
):
    leases = {"remote_timeout": "3s", "lease": "4s"}
    site = await deploy(own.database_url, own.redis_url, ["api", "beat"], **leases)
    await site.fleet.put("targets/pool", url=splitter.url, secret=site.executor.secret)
    workers = {host: start_worker(site, network, host) for host in network.hosts}
    await eventually(lambda: all(" ready." in w.log.read_text() for w in workers.values()), 120)

    batch = await site.fleet.post("tasks/batch", tasks=[{"prompt": "p", "target": "pool"}] * 50)
    tasks = [task["id"] for task in batch["tasks"]]
    await site.reaches("dispatched", *tasks)
    stale = workers.pop(splitter.victim)
    assert set().union(*(splitter.tasks_from[host] for host in workers)) == set(tasks)

    await asyncio.sleep(extra_seconds)
    splitter.heal()
    site.processes["worker"] = stale
    for worker in workers.values():
        worker.kill()
    record_property(f"Partition healed after a lease and {extra_seconds} s", await site.works())
    await eventually(lambda: deliveries_ended(stale), 90)

    states = "SELECT DISTINCT state FROM ebbtide.tasks WHERE id = ANY(%s::uuid[])"
    assert await sql(own.database_url, states, tasks) == ["dispatched"]
    assert await site.fleet.events(type="task.failed") == []
