"""Activity and keep-awake. A signal that is not refused is committed, or covered by one that is."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel, Field

from app.core.database import as_json
from app.core.errors import Gone, NotFound
from app.core.fields import Duration, Line, Model
from app.core.hub import Hub
from app.core.metrics import SIGNALS
from app.core.passes import Pass
from app.core.schema import LIVE_VM
from app.vms import debounce
from app.vms.debounce import Signal

SILENCE = timedelta(hours=1)
"""After this long with no report from any of its VMs, a provider is silent."""

_MISSED_REPORTS = 3

_RECORD = """
SELECT live, debounce, json_agg(vm) AS ids, provider,
    bool_or(waking) AS waking, bool_or(review) AS review
FROM ebbtide.signal(ARRAY(SELECT json_array_elements_text(:ids)), :activity, :source, :at)
GROUP BY live, debounce, provider
"""

# Throttled, because all of a provider's VMs share this row.
_HEARD = """
UPDATE ebbtide.providers SET heard_at = ebbtide.now(), silent_recycles = 0
WHERE name = ANY(ARRAY(
    SELECT name FROM ebbtide.providers
    WHERE name = ANY(:providers) AND heard_at < ebbtide.now() - interval '10 s'
    ORDER BY name FOR NO KEY UPDATE
)) RETURNING name
"""

# Nobody knows what the VM did while its agent was down, so its timers start again.
_AGENT_REPORTED = f"""
UPDATE ebbtide.vms SET agent_status = :status, agent_due_at = ebbtide.now() + :patience,
    active_until = greatest(active_until, CASE
        WHEN decision = 'unavailable' AND agent_due_at <= ebbtide.now()
            AND (origin <> 'imported' OR active_until IS NOT NULL) THEN ebbtide.now() END),
    review_at = CASE WHEN agent_status IS DISTINCT FROM :status OR decision = 'unavailable'
                     THEN ebbtide.now() ELSE review_at END
WHERE id = :id AND {LIVE_VM} RETURNING provider, review_at <= ebbtide.now() AS review
"""


class Refused(BaseModel):
    gone: list[str] = []
    unknown: list[str] = []

    def raise_for_one(self) -> None:
        if self.unknown:
            raise unknown_vm(self.unknown[0])
        if self.gone:
            raise gone_vm(self.gone[0])


class AgentReport(Model):
    status: Literal["active", "awake", "idle"]
    """`awake` is an open session with no work in it."""
    evidence: list[Line] = Field([], max_length=16)
    interval: Duration = timedelta(seconds=30)
    """When to expect the next report."""


def unknown_vm(id: str) -> NotFound:
    return NotFound(f"there is no VM {id!r}; see `ebbtide vm list`")


def gone_vm(id: str) -> Gone:
    return Gone(f"VM {id!r} is recycled, or being recycled; use another VM")


async def record(
    hub: Hub,
    signal: Signal,
    ids: Sequence[str],
    source: str,
    *,
    at: datetime | None = None,
    debounced: bool = True,
    reported: bool = True,
) -> Refused:
    """`reported` says that the signal shows the platform's reporting to be working."""
    fresh, asked_at = list(ids), None
    if ids and debounced and at is None:
        fresh, asked_at = await debounce.uncovered(hub.redis, signal, ids)
        SIGNALS.labels("debounced").inc(len(ids) - len(fresh))
    if not fresh:
        return Refused()

    is_activity = signal is Signal.ACTIVITY
    groups = await hub.db.all(
        _RECORD, ids=as_json(fresh), activity=is_activity, source=source, at=at
    )
    live = [group for group in groups if group.live]
    if any(group.waking for group in live):
        hub.wakeups.wake(Pass.POWER)
    if any(group.review for group in live):
        hub.wakeups.wake(Pass.SWEEP)
    if live and reported:
        await _heard_from(hub, {group.provider for group in live})
    if asked_at:
        for group in live:
            await debounce.cover(hub.redis, signal, group.ids, group.debounce, asked_at)

    refused = Refused(
        gone=sorted(id for group in groups if not group.live for id in group.ids),
        unknown=sorted({*fresh}.difference(*(group.ids for group in groups))),
    )
    SIGNALS.labels("recorded").inc(sum(len(group.ids) for group in live))
    SIGNALS.labels("gone").inc(len(refused.gone))
    SIGNALS.labels("unknown").inc(len(refused.unknown))
    return refused


async def record_agent_report(hub: Hub, id: str, report: AgentReport) -> Refused:
    """From its first report on, a VM's agent must keep reporting for the VM to count as idle."""
    # The signal comes first, so that a crash in between cannot leave a busy VM looking idle.
    if report.status != "idle":
        signal = Signal.ACTIVITY if report.status == "active" else Signal.KEEP_AWAKE
        await record(hub, signal, [id], ", ".join(report.evidence)[:200] or "its agent")
    patience = report.interval * _MISSED_REPORTS
    vm = await hub.db.first(_AGENT_REPORTED, id=id, status=report.status, patience=patience)
    if vm is None:
        exists = await hub.db.first("SELECT FROM ebbtide.vms WHERE id = :id", id=id) is not None
        return Refused(gone=[id]) if exists else Refused(unknown=[id])
    if vm.review:
        hub.wakeups.wake(Pass.SWEEP)
    await _heard_from(hub, {vm.provider})
    return Refused()


async def _heard_from(hub: Hub, providers: set[str]) -> None:
    if await hub.db.all(_HEARD, providers=[*providers]):
        hub.wakeups.wake(Pass.SWEEP)  # This may have lifted the brake on a silent provider.
