"""The API process."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

import structlog
import uvicorn
import uvloop
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from app.api import problems
from app.api.express import Express
from app.api.intake import Intake, StrictRoute
from app.api.mount import Mount
from app.api.pages import dashboard
from app.api.processes import side_by_side
from app.api.routes import (
    callbacks,
    fleet,
    gate,
    insight,
    output,
    owners,
    resources,
    sandboxes,
    signals,
    snapshots,
    system,
    tasks,
    vms,
)
from app.api.segments import WholeSegments
from app.api.shortcuts import Shortcut
from app.config.settings import Settings
from app.core.errors import Conflict, Invalid
from app.core.logs import configure_logs
from app.core.outbound.http import allow_many_connections
from app.db import migrate
from app.hub import Hub, open_hub
from app.maintenance.restore import notice_restore
from app.redis.client import require_recent
from app.vms import outage

log = structlog.get_logger()

_CONNECTIONS = 10
_BUSIEST = """heartbeat add_output complete submit_task many_reports fail stopped get_task
    get_output pass_gate activity keep_awake agent_report"""


def create_api(hub: Hub) -> FastAPI:
    api = FastAPI(
        title="Ebbtide",
        version=version("ebbtide"),
        summary="Delivers agent tasks to VMs and sandboxes, and sleeps and recycles the idle ones.",
        docs_url=None,  # Both viewers load their scripts from another host.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    api.state.hub = hub
    busiest = gate, callbacks, tasks, output, signals  # Routes are tried in order.
    for module in (*busiest, vms, sandboxes, snapshots, resources, fleet, insight, system, owners):
        api.include_router(module.router)
    api.include_router(signals.taskflow_router)
    routes = {r.name: r for m in busiest for r in m.router.routes if isinstance(r, StrictRoute)}
    api.state.shortcuts = [Shortcut(api, routes[name]) for name in _BUSIEST.split()]
    problems.install(api)
    dashboard.install(api)
    api.add_middleware(Intake)
    paths = (route.path for route in iter_route_contexts(api.routes))
    api.add_middleware(Mount, own_folders={path.split("/")[1] for path in paths if path})
    api.add_middleware(WholeSegments)
    return api


def serve(settings: Settings, host: str, port: int, processes: int = 1) -> None:
    if not settings.admin_token:
        raise Invalid("admin_token is not set: export EBBTIDE_ADMIN_TOKEN with a long random value")
    configure_logs()
    allow_many_connections()
    migrate.require_current(settings)
    require_recent(settings.redis_url)
    try:
        listener = listen(host, port)
    except OSError as error:
        raise Conflict(f"cannot listen on {host}:{port} ({error.strerror}); pick another") from None
    if not settings.has_public_url:
        log.warning("public_url_not_set", callbacks_and_links_go_to=settings.public_url)
    gc.freeze()  # A request makes many objects, and none of these need be looked at again.
    gc.set_threshold(20_000)
    run = partial(_run, settings, listener)
    return run() if processes == 1 else side_by_side(run, processes)


def _run(settings: Settings, listener: socket.socket) -> None:
    uvloop.run(_serve(settings, listener))


def listen(host: str, port: int) -> socket.socket:
    """`::` is every address, of IPv4 too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=both)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, hub: Hub) -> None:
        super().__init__(config)
        self._hub = hub

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._hub.news.end_watches()
        await super().shutdown(sockets)


async def _serve(settings: Settings, listener: socket.socket) -> None:
    async with open_hub(settings, _CONNECTIONS) as hub, _stamping(hub):
        # No access log: keep links and taskflow's base URL carry credentials in their paths.
        config = uvicorn.Config(
            create_api(hub),
            http=Express,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            timeout_graceful_shutdown=int(settings.lease_time.total_seconds()) + 1,
        )
        await _Server(config, hub).serve([listener])


@asynccontextmanager
async def _stamping(hub: Hub) -> AsyncIterator[None]:
    """Stamps go through the same pool as requests: an API too busy to stamp is as good as down."""

    async def stamp() -> None:
        # Cleared first, so that a caller who is turned away during this stamp counts in the next.
        turned_away, hub.turned_away = hub.turned_away, False
        try:
            await outage.stamp(hub.db, turned_away=turned_away)
            turned_away = False
            await notice_restore(hub)  # Workers do too, but `status` must be true without one.
        except Exception as error:
            hub.turned_away |= turned_away
            log.warning("stamp_failed", error=str(error))

    async def keep_stamping() -> None:
        while True:
            await asyncio.sleep(outage.STAMP_PERIOD.total_seconds())
            await stamp()

    await stamp()
    stamper = asyncio.create_task(keep_stamping())
    try:
        yield
    finally:
        stamper.cancel()
