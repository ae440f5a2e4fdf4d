"""Everything that is known about a VM: one statement, and a second if it is measured.

To act on it, lock the VM first and read it afterwards: a statement that does both misses a task
that commits while it waits for the lock.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from operator import attrgetter
from typing import Any

from app.db.database import Queries
from app.db.schema import LIVE_TASK, LIVE_VM, USES_ITS_VM
from app.events.log import WARNING
from app.lifecycle.stops import standing_brake
from app.vms.policy import Policy
from app.vms.state import UNACCOUNTED
from app.vms.weeks import labelled_zone

PAGE = 500


@dataclass(slots=True)
class Measurement:
    """What its provider's figures show of this very machine, under its policy's thresholds."""

    vm: str
    covered_from: datetime | None
    covered_until: datetime | None
    """Readings and sleeps account for all the time between these two."""
    cpu: float | None
    network: float | None
    read_at: datetime | None
    error: str | None
    asked_at: datetime
    due_at: datetime | None
    period: timedelta
    delay: timedelta

    @property
    def lag(self) -> timedelta:
        """How long after a moment the reading that covers it may come."""
        return self.period + self.delay


@dataclass(slots=True)
class Evidence:
    now: datetime
    id: str
    provider: str
    ref: str
    name: str | None
    owner: str | None
    labels: dict[str, str]
    origin: str
    state: str
    desired: str
    state_since: datetime
    created_at: datetime
    registered_at: datetime
    expires_at: datetime | None
    policy_name: str
    policy: Policy | None
    """None if it cannot be read."""
    mode: str | None
    sleep_brake: str | None
    delete_brake: str | None
    """These two are its provider's standing brakes."""
    missing_since: datetime | None
    unaccounted: bool
    """Imported with no task and no activity, and it has had none since."""

    watched_since: datetime | None
    """Since when its silence has meant anything. None if nothing has ever reported on it."""
    last_active_at: datetime | None
    last_signal: str | None
    active_until: datetime | None
    """The last activity plus the debounce window, or a task's end if that is later."""
    awake_until: datetime
    live_tasks: int
    queued_tasks: int
    newest_run_at: datetime | None
    """When the latest of its live tasks was accepted."""
    heartbeat_at: datetime | None
    """Every live task has sent a heartbeat since then. None if one has sent none."""
    agent_status: str | None
    agent_due_at: datetime | None

    boot_until: datetime | None
    """Until then its load is that of a boot, and is not activity."""
    up_until: datetime | None
    away_until: datetime | None
    """Its owner set these two."""
    owner_error: str | None

    hold_reason: str | None
    hold_by: str | None
    hold_until: datetime | None
    lead_from: datetime | None
    """The latest event that granted a full lead time."""

    has_channel: bool
    channels_changed_at: datetime | None
    warned_due: datetime | None
    warned_at: datetime | None
    warned_lead: timedelta | None
    stated_at: datetime | None
    warning_taken_at: datetime | None
    warning_channel: str | None
    warning_error: str | None

    wants_last_look: bool
    looked_at: datetime | None
    obstacle: str | None
    obstacle_brake: str | None
    obstacle_since: datetime | None
    hook: str | None
    hooked_at: datetime | None
    sleep_began_at: datetime | None
    sleeps_undone: int
    undone_at: datetime | None
    undone_by: str | None
    sleep_refusal: str | None

    decision: str
    withheld: str | None
    brake: str | None
    review_at: datetime | None

    measurement: Measurement | None = None

    @property
    def held(self) -> bool:
        return self.hold_reason is not None and (not self.hold_until or self.hold_until > self.now)

    @property
    def zone(self) -> tzinfo:
        """The clock that people who use it go by."""
        return labelled_zone(self.labels) or (self.policy and self.policy.zone) or UTC

    def but(self, **changes: Any) -> "Evidence":
        """`dataclasses.replace`, in a fifth of the time. A simulation makes one for each spell."""
        copy = Evidence(*_ALL_FIELDS(self))
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy


_ALL_FIELDS = attrgetter(*(field.name for field in fields(Evidence)))

WARNING_CHANNELS = f"FROM ebbtide.channels WHERE '{WARNING}' = ANY(types)"


def reaches_owner(channel: str) -> str:
    """SQL for whether a warning about the VM `v` counts when this channel takes it."""
    to_owners = f"SELECT array_agg(name) {WARNING_CHANNELS} AND spec->>'to' = 'owner'"
    return f"(v.owner IS NULL OR coalesce({channel} = ANY(CAST(({to_owners}) AS text[])), true))"


_TASK = f"""state, greatest(created_at, not_before) AS created_at, last_active_at, accepted_at,
    heartbeat_at, ended_at FROM ebbtide.tasks WHERE vm = v.id AND {USES_ITS_VM}"""

_SELECT = f"""
SELECT ebbtide.now() AS now, v.id, v.provider, v.ref, v.name, v.owner, v.labels, v.origin,
    v.state, v.desired, v.state_since, v.created_at, v.registered_at, v.expires_at,
    v.policy AS policy_name, CAST(pol.spec AS text) AS policy, p.spec->>'mode' AS mode,
    {standing_brake(deletes=False)} AS sleep_brake, {standing_brake(deletes=True)} AS delete_brake,
    v.missing_since, {UNACCOUNTED} AND t.first_at IS NULL AS unaccounted,
    CASE WHEN v.origin = 'registered' OR p.spec->>'trust_silence' = 'true' THEN v.registered_at
         ELSE least(v.watched_since, t.first_at) END AS watched_since,
    greatest(v.last_active_at, t.active_at) AS last_active_at, v.last_signal,
    greatest(v.active_until, t.active_at, t.ended_at) AS active_until, v.awake_until,
    t.accepted_at AS newest_run_at,
    t.live AS live_tasks, t.queued AS queued_tasks, nullif(t.heartbeat_at, 'epoch') AS heartbeat_at,
    v.agent_status, v.agent_due_at, v.hold_reason, v.hold_by, v.hold_until,
    greatest(v.lead_from, v.hold_until, pol.lead_from, p.lead_from, c.lead_from) AS lead_from,
    EXISTS (SELECT {WARNING_CHANNELS}) AS has_channel, c.channels_changed_at,
    v.warned_due, v.warned_at, v.warned_lead, v.stated_at,
    CASE WHEN {reaches_owner("v.warning_channel")} THEN v.warning_taken_at END AS warning_taken_at,
    v.warning_channel, v.warning_error,
    v.wants_last_look, v.looked_at, v.obstacle, v.obstacle_brake, v.obstacle_since,
    v.boot_until, v.up_until, v.away_until, v.owner_error,
    v.hook, v.hooked_at, v.sleep_began_at, v.sleeps_undone, v.undone_at, v.undone_by,
    v.sleep_refusal,
    v.decision, v.withheld, v.brake, v.review_at, NULL AS measurement
FROM ebbtide.vms v
JOIN ebbtide.control c ON c.only_row
LEFT JOIN ebbtide.policies pol ON pol.name = v.policy
LEFT JOIN ebbtide.providers p ON p.name = v.provider
CROSS JOIN LATERAL (
    SELECT least(max(greatest(created_at, last_active_at)), max(ebbtide.now())) AS active_at,
        max(ended_at) FILTER (WHERE ended_at <= ebbtide.now()) AS ended_at,
        max(accepted_at) FILTER (WHERE {LIVE_TASK}) AS accepted_at,
        min(created_at) AS first_at, count(*) FILTER (WHERE {LIVE_TASK}) AS live,
        count(*) FILTER (WHERE state = 'queued') AS queued,
        min(coalesce(heartbeat_at, 'epoch')) FILTER (WHERE {LIVE_TASK}) AS heartbeat_at
    FROM (
        -- Of all its history, the task that ended last says enough.
        SELECT {_TASK} AND ended_at IS NULL
        UNION ALL (SELECT {_TASK} AND ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT 1)
    ) recent
) t
WHERE v.id = ANY(:ids) ORDER BY v.id
"""

MEASURED_TERMS = "jsonb_build_array(v.ref, v.uid, pol.spec->'measure')"
"""SQL for what a measurement of the VM `v`, under the policy `pol`, must have been made of."""

_MEASURED = f"""
SELECT m.vm, m.covered_from, m.covered_until, m.cpu, m.network, m.read_at, m.error, m.asked_at,
    m.due_at, m.period, m.delay
FROM ebbtide.measurements m JOIN ebbtide.vms v ON v.id = m.vm
JOIN ebbtide.policies pol ON pol.name = v.policy
WHERE m.vm = ANY(:ids) AND m.terms = {MEASURED_TERMS}
"""


async def gather(db: Queries, ids: Sequence[str]) -> list[Evidence]:
    vms = await db.records(Evidence, _SELECT, ids=[*ids]) if ids else []
    for vm in vms:
        vm.policy = read_policy(vm.policy)
    if measured := {vm.id: vm for vm in vms if vm.policy and vm.policy.measure}:
        for found in await db.records(Measurement, _MEASURED, ids=[*measured]):
            vm = measured[found.vm]
            vm.measurement, vm.watched_since = found, vm.watched_since or found.covered_from
    return vms


async def live_page(db: Queries, after: str, where: str = "true", **params: Any) -> list[str]:
    return await db.column(
        f"SELECT id FROM ebbtide.vms WHERE id > :after AND {LIVE_VM} AND {where}"
        f" ORDER BY id LIMIT {PAGE}",
        after=after,
        **params,
    )


async def live_pages(
    db: Queries, where: str = "true", **params: Any
) -> AsyncIterator[list[Evidence]]:
    after = ""
    while ids := await live_page(db, after, where, **params):
        yield await gather(db, ids)
        after = ids[-1]


@lru_cache(maxsize=1024)
def read_policy(stored: str | None) -> Policy | None:
    try:
        return Policy.model_validate_json(stored or "")
    except ValueError:
        return None
