"""Everything that is known about a VM, read in one statement.

To act on it, lock the VM first and read it afterwards: a statement that does both misses a task
that commits while it waits for the lock.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from app.core.database import Queries
from app.core.schema import LIVE_TASK, LIVE_VM
from app.events.log import WARNING
from app.vms.policy import Policy

PAGE = 500


@dataclass(slots=True)
class Evidence:
    now: datetime
    id: str
    provider: str
    ref: str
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
    paused: bool

    last_active_at: datetime | None
    last_signal: str | None
    active_until: datetime | None
    """The last activity on the VM or its tasks, plus the debounce window."""
    awake_until: datetime
    live_tasks: int
    queued_tasks: int
    agent_status: str | None
    agent_due_at: datetime | None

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

    decision: str
    withheld: str | None
    brake: str | None
    review_at: datetime | None

    @property
    def held(self) -> bool:
        return self.hold_reason is not None and (not self.hold_until or self.hold_until > self.now)


_SELECT = f"""
SELECT ebbtide.now(), v.id, v.provider, v.ref, v.owner, v.labels, v.origin, v.state, v.desired,
    v.state_since, v.created_at, v.registered_at, v.expires_at, v.policy, CAST(p.spec AS text),
    pr.spec->>'mode', coalesce(c.paused_at, pr.paused_at) IS NOT NULL,
    greatest(v.last_active_at, t.active_at), v.last_signal, greatest(v.active_until, t.active_at),
    greatest(v.awake_until, t.accepted_at), t.live, t.queued,
    v.agent_status, v.agent_due_at, v.hold_reason, v.hold_by, v.hold_until,
    greatest(v.lead_from, v.hold_until, p.lead_from, pr.lead_from, c.lead_from),
    EXISTS (SELECT FROM ebbtide.channels WHERE '{WARNING}' = ANY(types)), c.channels_changed_at,
    v.warned_due, v.warned_at, v.warned_lead, v.stated_at, v.warning_taken_at, v.warning_channel,
    v.decision, v.withheld, v.brake, v.review_at
FROM ebbtide.vms v
JOIN ebbtide.control c ON c.only_row
LEFT JOIN ebbtide.policies p ON p.name = v.policy
LEFT JOIN ebbtide.providers pr ON pr.name = v.provider
CROSS JOIN LATERAL (
    SELECT least(max(greatest(created_at, last_active_at)), max(ebbtide.now())) AS active_at,
        max(accepted_at) AS accepted_at, count(*) FILTER (WHERE {LIVE_TASK}) AS live,
        count(*) FILTER (WHERE state = 'queued') AS queued
    FROM ebbtide.tasks WHERE vm = v.id
) t
WHERE v.id = ANY(:ids) ORDER BY v.id
"""


async def gather(db: Queries, ids: Sequence[str]) -> list[Evidence]:
    rows = await db.all(_SELECT, ids=[*ids]) if ids else ()
    vms = [Evidence(*row) for row in rows]
    for vm in vms:
        vm.policy = _policy(vm.policy)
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
def _policy(stored: str | None) -> Policy | None:
    try:
        return Policy.model_validate_json(stored or "")
    except ValueError:
        return None
