"""The first page, and the list of what is due. Each count is a link to the rows that it counts."""

import asyncio
from datetime import datetime, timedelta
from typing import Literal

from fastapi import Response
from redis import RedisError

from app.api.pages import charts
from app.api.pages.access.visit import TheVisit, page_router
from app.api.pages.listings import PAGE
from app.api.rendering import link
from app.core.concurrency.shared import Shared
from app.core.durations import parse_duration
from app.hub import Hub
from app.insight.fleet.due import DueFilter, DuePage, list_due
from app.insight.health import samples
from app.insight.health.status import Alert, status
from app.insight.report.count import Savings, lately
from app.tasks.views import count_ended
from app.vms.deadlines import Deadline

router = page_router()

_NAMED = 6
_MOST_COUNTED = 10_000
_DUE = (Deadline.RECYCLE, Deadline.WARN, Deadline.SLEEP)


@router.get("/")
async def overview(visit: TheVisit, last: Literal["1h", "24h", "7d", "30d"] = "24h") -> Response:
    hub, clock, span = visit.hub, visit.clock, parse_duration(last)
    since = (clock.now - span).replace(second=0, microsecond=0)  # So that links hold still.
    now, series, savings, due, ended = await asyncio.gather(
        status(hub),
        samples.series(hub.db, span),
        _savings(hub, span),
        _soonest(hub),
        _ended(hub, since),
    )
    return visit.show(
        "overview.html",
        status=now,
        alerts=[(alert, _evidence(alert)) for alert in now.alerts],
        last=last,
        since=since.isoformat(),
        series=series,
        savings=savings,
        fleet=charts.stacked(series, samples.LEVELS, clock.zone),
        outcomes=charts.stacked(series, samples.OUTCOMES, clock.zone),
        ended=ended,
        due=due,
    )


@router.get("/due")
async def due_page(visit: TheVisit) -> Response:
    wanted = DueFilter.parse(visit.query | {"limit": PAGE})
    return visit.show("due.html", wanted=wanted, page=await list_due(visit.hub, wanted))


async def _count_savings(hub: Hub, span: timedelta) -> Savings:
    return await lately(hub.db, await hub.db.now(), span)


# A month of a large fleet is millions of sleeps, and every open page asks again each few seconds.
_savings = Shared(_count_savings, keep=60, if_took=0.5)


async def _soonest(hub: Hub) -> dict[Deadline, DuePage] | None:
    try:
        return {kind: await list_due(hub, DueFilter(action=kind, limit=_NAMED)) for kind in _DUE}
    except RedisError:
        return None


async def _ended(hub: Hub, since: datetime) -> dict[str, tuple[int, bool]]:
    """How many tasks came to each outcome, and whether that is all of them."""
    counts = {s: await count_ended(hub.db, s, since, _MOST_COUNTED + 1) for s in samples.OUTCOMES}
    return {state: (min(n, _MOST_COUNTED), n <= _MOST_COUNTED) for state, n in counts.items()}


def _evidence(alert: Alert) -> str | None:
    """Where to see what an alert is about, if that is not VMs."""
    if alert.kind == "vm_failing":
        return link("/tasks", state="queued", vm=alert.subject)
    if alert.kind == "target_failing":
        return link("/tasks", state="queued", target=alert.subject)
    if alert.kind in ("provider_failing", "channel_failing", "listing_failing"):
        return link("/health", name=alert.subject)
    return None
