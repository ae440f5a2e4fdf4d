"""What needs attention, in plain words, and what to do about each thing."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel
from redis import RedisError

from app.core import outage
from app.core.durations import roughly
from app.core.hub import Hub
from app.core.passes import Pass
from app.core.schema import LIVE_TASK
from app.core.wakeups import BEAT, LAST_SEEN
from app.lifecycle.brakes import SILENCED, SILENT_RECYCLES
from app.lifecycle.timetable import Brake

_DEAD_AFTER = timedelta(seconds=30)
_LANES_SHOWN = 20

_FLEET = f"""
SELECT ebbtide.now() AS now, (SELECT paused_at FROM ebbtide.control) AS paused_at,
    (SELECT count(*) FROM ebbtide.vms WHERE leaked) AS leaked,
    (SELECT count(*) FROM ebbtide.vms WHERE decision = 'unavailable') AS unavailable,
    (SELECT json_object_agg(state, n) FROM (
        SELECT state, count(*) AS n FROM ebbtide.vms WHERE NOT is_recycled GROUP BY state
    ) s) AS vms,
    (SELECT json_object_agg(state, n) FROM (
        SELECT state, count(*) AS n FROM ebbtide.tasks WHERE {LIVE_TASK} GROUP BY state
    ) s) AS tasks,
    (SELECT json_object_agg(brake, n) FROM (
        SELECT brake, count(*) AS n FROM ebbtide.vms WHERE brake IS NOT NULL GROUP BY brake
    ) b) AS braked,
    (SELECT count(*) FROM ebbtide.vms
     WHERE due_at IS NOT NULL AND power_error IS NOT NULL) AS stuck,
    (SELECT count(*) FROM ebbtide.recycles
     WHERE due_at IS NOT NULL AND stage = 'delete' AND errors <> '{{}}') AS undeleted
"""

_PROVIDERS = f"""
SELECT name, spec->>'mode' AS mode, paused_at, heard_at, listing_error, {SILENCED} AS silenced
FROM ebbtide.providers ORDER BY name
"""

_FAILING = f"""
SELECT * FROM ebbtide.breakers
WHERE (probe_at IS NOT NULL OR lane LIKE 'channel:%') AND lane NOT LIKE 'rescue:%'
ORDER BY lane LIKE 'vm:%', failing_since LIMIT {_LANES_SHOWN}
"""


class Alert(BaseModel):
    kind: str
    level: Literal["problem", "brake", "note"]
    subject: str | None = None
    message: str
    fix: str


class Status(BaseModel):
    ok: bool
    """Nothing is at the level of a problem."""
    now: datetime
    paused: bool
    alerts: list[Alert]
    vms: dict[str, int]
    tasks: dict[str, int]
    leaked: int
    unavailable: int
    braked: dict[str, int]
    """How many VMs each brake is holding back."""
    seconds_since: dict[str, float | None]
    """Since each pass last ran, and beat last ticked. Empty if Redis does not answer."""


async def status(hub: Hub) -> Status:
    fleet, ages = await hub.db.one(_FLEET), await seconds_since(hub)
    alerts = [*_process_alerts(ages), *[alert async for alert in _fleet_alerts(hub, fleet)]]
    alerts.sort(key=lambda alert: ("problem", "brake", "note").index(alert.level))
    return Status(
        ok=all(alert.level != "problem" for alert in alerts),
        now=fleet.now,
        paused=fleet.paused_at is not None,
        alerts=alerts,
        vms=dict.fromkeys(("running", "sleeping", "waking", "recycling"), 0) | (fleet.vms or {}),
        tasks=dict.fromkeys(("queued", "dispatched", "running"), 0) | (fleet.tasks or {}),
        leaked=fleet.leaked,
        unavailable=fleet.unavailable,
        braked=fleet.braked or {},
        seconds_since=ages,
    )


async def seconds_since(hub: Hub) -> dict[str, float | None]:
    try:
        seen = await hub.redis.hgetall(LAST_SEEN)
        now, _ = await hub.redis.time()
    except RedisError:
        return {}
    return {name: now - int(seen[name]) if name in seen else None for name in (BEAT, *Pass)}


def _alert(kind: str, level: Any, message: str, fix: str, subject: str | None = None) -> Alert:
    return Alert(kind=kind, level=level, subject=subject, message=message, fix=fix)


def _count(n: int) -> str:
    return f"{n:,} VM" + "s" * (n != 1)


def _process_alerts(ages: dict[str, float | None]) -> list[Alert]:
    if not ages:
        message = "Redis does not answer. Tasks and signals are still accepted, but nothing runs."
        return [_alert("redis_down", "problem", message, "Check Redis and redis_url.")]
    dead = {name for name, age in ages.items() if age is None or age > _DEAD_AFTER.total_seconds()}
    if BEAT in dead:
        message = "Beat is not ticking, so retries, orphans and deadlines may wait."
        return [_alert("beat_dead", "problem", message, "Start `celery -A app beat`.")]
    if dead:
        which = "any pass" if len(dead) == len(Pass) else ", ".join(sorted(dead))
        message = f"No worker has run {which} in the last {roughly(_DEAD_AFTER)}."
        return [_alert("worker_dead", "problem", message, "Start `celery -A app worker`.")]
    return []


async def _fleet_alerts(hub: Hub, fleet: Any) -> AsyncIterator[Alert]:
    def since(moment: datetime) -> str:
        return roughly(fleet.now - moment.astimezone(UTC))

    braked = fleet.braked or {}
    counted = {
        "leaked": (fleet.leaked, "problem", "recycled, but perhaps still at the provider",
                   "Run `ebbtide vm recycle --leaked`, or `vm forget` those that you removed."),
        "unavailable": (fleet.unavailable, "problem", "left alone for lack of evidence",
                        "See why with `ebbtide vm list --decision unavailable`."),
        "power_failing": (fleet.stuck, "problem", "failing to sleep or wake",
                          "See the provider's error with `ebbtide vm show ID`."),
        "delete_failing": (fleet.undeleted, "problem", "being recycled, with errors so far",
                           "See them with `ebbtide vm list --state recycling`."),
        Brake.WARNING: (braked.get(Brake.WARNING), "problem",
                        "due, but kept because no channel has taken the warning",
                        "Run `ebbtide channel test NAME`. An owner channel needs VMs with owners."),
        Brake.RATE: (braked.get(Brake.RATE), "brake", "due, and waiting for the rate cap",
                     "It lifts by itself; recycle_per_minute sets it."),
    }  # fmt: skip
    for kind, (n, level, what, fix) in counted.items():
        if n:
            yield _alert(kind, level, f"{_count(n)}: {what}.", fix)

    for lane in await hub.db.all(_FAILING):
        noun, _, name = lane.lane.partition(":")
        who = f"The executor of VM {name}" if noun == "vm" else f"{noun.title()} {name}"
        message = f"{who} has been failing for {since(lane.failing_since)}: {lane.last_error}."
        fix = "Mend it, or PUT it again with the right URL. Ebbtide keeps trying."
        yield _alert(f"{noun}_failing", "problem", message, fix, name)

    if fleet.paused_at:
        message = f"Automatic sleeps and deletes have been paused for {since(fleet.paused_at)}."
        yield _alert(Brake.PAUSED, "brake", message, "Run `ebbtide resume`.")
    if grace_ends := await outage.grace_ends_at(hub.db, hub.settings):
        message = "The API was unreachable, so idle actions and rescues wait for late reports."
        yield _alert(Brake.OUTAGE, "brake", message, f"It lifts by itself in {since(grace_ends)}.")

    for provider in await hub.db.all(_PROVIDERS):
        name, resume = provider.name, f"`ebbtide resume --provider {provider.name}`"
        if provider.paused_at:
            message = f"Provider {name} has been paused for {since(provider.paused_at)}."
            yield _alert(Brake.PAUSED, "brake", message, f"Run {resume}.", name)
        if provider.silenced:
            message = (
                f"No VM of provider {name} has reported for {since(provider.heard_at)}, "
                f"so idle recycling stopped after {SILENT_RECYCLES} VMs."
            )
            fix = f"Any signal lifts this. If they really are all idle, run {resume}."
            yield _alert(Brake.SILENCE, "problem", message, fix, name)
        if provider.listing_error:
            message = f"Provider {name} cannot be listed: {provider.listing_error}."
            yield _alert("listing_failing", "problem", message, "Check its permissions.", name)
        if provider.mode != "enforce":
            spared = "slept or deleted" if provider.mode == "observe" else "deleted"
            message = (
                f"Provider {name} is in {provider.mode} mode: nothing is {spared} automatically."
            )
            fix = f"When `ebbtide vm scan` looks right, run `ebbtide provider mode {name} MODE`."
            yield _alert(Brake.MODE, "note", message, fix, name)
