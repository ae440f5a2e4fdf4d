"""The installation at a glance: its counts, its brakes and its alerts, the gravest first."""

from collections import Counter
from datetime import datetime
from typing import get_args

from pydantic import BaseModel
from redis import RedisError

from app.core.lanes import KIND, LaneKind
from app.core.pass_kinds import Pass
from app.db.schema import ALL_LIVE_TASKS, LIVE_TASK_STATES
from app.hub import Hub
from app.insight.fleet.views import BADLY_MEASURED, CONDITIONS, VmFilter, matching
from app.insight.health import alerts
from app.insight.health.alerts import Alert, Level
from app.lifecycle.decide.evidence import WARNING_CHANNELS
from app.lifecycle.inventory.missing import PAST_GRACE, TOGETHER
from app.lifecycle.sweep.brakes import SILENCED
from app.passes import failures
from app.redis.wakeups import BEAT, LAST_SEEN
from app.vms import outage
from app.vms.state import SHOWN, State

__all__ = ["Alert", "Status", "seconds_since", "status"]

_LANES_SHOWN = 20
_VMS_NAMED = 3

_TROUBLED = ", ".join(
    f"'{kind}', (SELECT count(*) FROM ebbtide.vms WHERE {test})"
    for kind, test in (
        {"leaked": "leaked", "unavailable": "decision = 'unavailable'"} | CONDITIONS
    ).items()
    if kind in alerts.FILTERS
)
_FLEET = f"""
SELECT ebbtide.now() AS now, (SELECT paused_at FROM ebbtide.control) AS paused_at,
    (SELECT json_object_agg(state, n) FROM (
        SELECT {SHOWN} AS state, count(*) AS n FROM ebbtide.vms WHERE NOT is_recycled GROUP BY 1
    ) s) AS vms,
    (SELECT json_object_agg(state, n) FROM (
        SELECT state, count(*) AS n FROM ebbtide.tasks WHERE {ALL_LIVE_TASKS} GROUP BY state
    ) s) AS tasks,
    json_build_object({_TROUBLED}) AS troubled
"""

_BRAKED = """
SELECT brake, provider, policy, count(*) FROM ebbtide.vms WHERE brake IS NOT NULL GROUP BY 1, 2, 3
"""

_PROVIDERS = f"""
SELECT name, spec->>'mode' AS mode, paused_at, heard_at, listing_error, {SILENCED} AS silenced,
    identity, other_identity, identity_error, missing.*, {TOGETHER} AS missing_together
FROM ebbtide.providers p, LATERAL (
    SELECT count(*) AS missing, count(*) FILTER (WHERE {PAST_GRACE}) AS past_grace
    FROM ebbtide.vms WHERE provider = p.name AND missing_since IS NOT NULL
) missing ORDER BY name
"""

_NAMES = "SELECT id, name FROM ebbtide.vms WHERE id = ANY(:ids) AND name IS NOT NULL"
_CALLED = "(SELECT coalesce(name, id) FROM ebbtide.vms WHERE id = vm)"

_EXAMPLES = f"""
SELECT b.brake, v.* FROM unnest(CAST(:brakes AS text[])) b(brake), LATERAL (
    SELECT coalesce(name, id) || ': ' || CASE brake WHEN 'contested' THEN undone_by
        WHEN 'warning_undelivered' THEN warning_error WHEN 'sleep_refused' THEN sleep_refusal
        ELSE obstacle END AS detail
    FROM ebbtide.vms WHERE brake = b.brake LIMIT 1
) v
UNION ALL (
    SELECT 'delete_failing', {_CALLED} || ': ' || errors[cardinality(errors)] FROM ebbtide.recycles
    WHERE due_at IS NOT NULL AND stage = 'delete' AND errors <> '{{}}' LIMIT 1
)
"""

_TROUBLES = f"""
SELECT kind, provider, count(*) AS count, min(example) AS example FROM (
    SELECT CASE WHEN error IS NULL THEN 'readings_gap' ELSE 'unmeasured' END, provider,
        concat_ws(': ', {_CALLED}, error)
    FROM {BADLY_MEASURED}
    UNION ALL
    SELECT 'snapshot_failing', provider, name || ': ' || error FROM ebbtide.snapshots
    WHERE error IS NOT NULL AND coalesce(deleted_at > ebbtide.now() - interval '1 day', true)
) found(kind, provider, example) GROUP BY kind, provider ORDER BY kind, provider
"""

_UNWARNED_POLICIES = f"""
SELECT name FROM ebbtide.policies
WHERE NOT EXISTS (SELECT {WARNING_CHANNELS}) AND spec->'warn_before' <> '[]'
    AND (spec->>'recycle_after' <> 'off' OR spec->>'max_lifetime' <> 'off') AND EXISTS (
        SELECT FROM ebbtide.vms v JOIN ebbtide.providers p ON p.name = v.provider
        WHERE v.policy = policies.name AND NOT v.is_recycled AND p.spec->>'mode' = 'enforce'
    )
ORDER BY name
"""

_RESTORED = """
SELECT data->>'reason' FROM ebbtide.events
WHERE type = 'fleet.paused' AND at >= :since AND data ? 'reason' LIMIT 1
"""

_STALLED = f"""
SELECT lane, stalled_since AS failing_since, last_error FROM ebbtide.throttles
WHERE stalled_since < ebbtide.now() - interval '1 min' AND {KIND} <> '{LaneKind.RESCUE}'
    AND next_at > ebbtide.now() - interval '10 s'
ORDER BY stalled_since LIMIT {_LANES_SHOWN}
"""

_FAILING = f"""
SELECT lane, failing_since, last_error FROM ebbtide.breakers
WHERE (probe_at IS NOT NULL OR {KIND} = '{LaneKind.CHANNEL}') AND {KIND} <> '{LaneKind.RESCUE}'
ORDER BY {KIND} = '{LaneKind.VM}', failing_since LIMIT {_LANES_SHOWN}
"""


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
    (fleet,), ages = await hub.db.records(alerts.FleetFacts, _FLEET), await seconds_since(hub)
    grace_ends = await outage.grace_ends_at(hub.db, hub.settings)
    braked = [alerts.Braked(*row) for row in await hub.db.all(_BRAKED)]
    by_brake: Counter[str] = Counter()
    for row in braked:
        by_brake[row.brake] += row.vms
    examples = {vm.brake: vm.detail for vm in await hub.db.all(_EXAMPLES, brakes=[*by_brake])}
    paused_because = await hub.db.value(_RESTORED, since=fleet.paused_at)
    found = [
        *alerts.about_processes(ages),
        *alerts.about_failing_passes(await failures.persistent(hub.redis)),
        *(
            alerts.about_throttle(lane, fleet.now)
            for lane in await hub.db.records(alerts.FailingLane, _STALLED)
        ),
        *alerts.about_counts(fleet.troubled | by_brake, examples),
        *map(alerts.about_trouble, await hub.db.records(alerts.Trouble, _TROUBLES)),
        *alerts.about_fleet(fleet, paused_because, grace_ends, braked),
        *alerts.about_policies(await hub.db.column(_UNWARNED_POLICIES), braked),
    ]
    for breaker in await hub.db.records(alerts.FailingLane, _FAILING):
        found.append(alerts.about_breaker(breaker, fleet.now))
    for provider in await hub.db.records(
        alerts.ProviderFacts, _PROVIDERS, grace=hub.settings.missing_grace
    ):
        found += alerts.about_provider(provider, fleet.now, braked)
    for alert in found:
        if alert.filter:
            first = VmFilter.parse(alert.filter | {"limit": _VMS_NAMED})
            alert.examples = (await matching(hub.db, first))[:_VMS_NAMED]
            alert.names = dict(await hub.db.all(_NAMES, ids=alert.examples))
    return Status(
        ok=all(alert.level != "problem" for alert in found),
        now=fleet.now,
        paused=fleet.paused_at is not None,
        alerts=sorted(found, key=lambda alert: get_args(Level).index(alert.level)),
        vms={state: 0 for state in State if state != State.RECYCLED} | (fleet.vms or {}),
        tasks=dict.fromkeys(LIVE_TASK_STATES, 0) | (fleet.tasks or {}),
        leaked=fleet.troubled["leaked"],
        unavailable=fleet.troubled["unavailable"],
        braked=by_brake,
        seconds_since=ages,
    )


async def seconds_since(hub: Hub) -> dict[str, float | None]:
    try:
        seen = await hub.redis.hgetall(LAST_SEEN)
        now, _ = await hub.redis.time()
    except RedisError:
        return {}
    return {name: now - int(seen[name]) if name in seen else None for name in (BEAT, *Pass)}
