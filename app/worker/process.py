"""Runs passes in a prefork child, on one event loop and one Hub of its own."""

import asyncio
import gc
import importlib
import os
import threading
import time
from collections.abc import Callable
from functools import cache

import structlog
import uvloop
from redis import RedisError

from app.config.settings import Settings
from app.core.errors import Unavailable
from app.core.metrics import PASS_FAILURES, PASS_ITEMS
from app.core.pass_kinds import Counts, Pass
from app.hub import Hub
from app.maintenance.restore import notice_restore
from app.passes.slots import take_slot
from app.worker import runners

log = structlog.get_logger()

_EMPTY_PASS_SECONDS = 0.02


def before_fork() -> None:
    importlib.import_module("app.providers.http")  # Else each child would load its own copy.
    gc.freeze()  # The collector would otherwise touch, and so copy, the memory that children share.


def exit_after_the_lease(settings: Settings) -> None:
    """Passes finish what is in flight. Past the lease it is another worker's, so we just go."""
    deadline = threading.Timer(settings.lease_time.total_seconds() + 5, os._exit, [1])
    deadline.daemon = True
    deadline.start()


def run_pass(
    settings: Settings, kind: Pass, stale_at: int | None, stopping: Callable[[], bool]
) -> dict[str, int]:
    runner, hub = _this_child(settings)
    began = time.monotonic()
    try:
        counts = runner.run(_run(hub, kind, stale_at, stopping))
    except Exception as error:
        PASS_FAILURES.labels(kind).inc()
        if not isinstance(error, Unavailable | RedisError):
            raise
        log.warning("pass_interrupted", kind=kind, error=str(error))
        return {"interrupted": 1}
    finally:
        # Cancelled calls leave cycles that are large, and too few to set the collector off.
        if time.monotonic() - began > _EMPTY_PASS_SECONDS:
            gc.collect()
    for outcome, n in counts.items():
        PASS_ITEMS.labels(kind, outcome).inc(n)
    if counts.keys() - {"skipped"}:
        log.info("pass_ended", kind=kind, **counts)
    return dict(counts)


@cache
def _this_child(settings: Settings) -> tuple[asyncio.Runner, Hub]:
    gc.set_threshold(100_000)  # A pass makes objects by the thousand, and hardly any cycles.
    return asyncio.Runner(loop_factory=uvloop.new_event_loop), Hub(settings)


async def _run(hub: Hub, kind: Pass, stale_at: int | None, stopping: Callable[[], bool]) -> Counts:
    if stale_at is None or (await hub.redis.time())[0] < stale_at:
        # The database can be swapped under a running pass. A repeated delivery does no harm.
        check = None if kind is Pass.DELIVER else notice_restore
        # A tick joins no pass that is running: two would each pay for rounds of half the size.
        async with take_slot(hub, kind, stopping, check, alone=stale_at is not None) as slot:
            if slot and not await slot.should_leave():
                return await runners.run(kind, hub, slot)
    return Counts(skipped=1)
