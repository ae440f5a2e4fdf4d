"""Every decision of the Analyzer with its reason, orphans included. It changes nothing."""

from datetime import datetime

from pydantic import BaseModel, Field

from app.core.fields import Model, Name
from app.hub import Hub
from app.insight.fleet.views import gather_in_pages, lacking_deadlines
from app.lifecycle.decide import evidence
from app.lifecycle.decide.analyzer import (
    POSSIBLE_IF,
    UNREGISTERED,
    Verdict,
    analyze,
    shortest_limits,
)
from app.lifecycle.decide.evidence import Evidence
from app.lifecycle.decide.timetable import recycle_time
from app.lifecycle.inventory import unregistered
from app.vms.state import State

# No VM's id holds a slash, so a cursor says which part of the scan it is in.
_MACHINES = "machine/"
_POLICIES = "SELECT CAST(spec AS text) FROM ebbtide.policies"


class Finding(BaseModel):
    id: str
    name: str | None = None
    provider: str | None = None
    state: str | None = None
    decision: Verdict
    reason: str
    registered: bool = True
    last_active_at: datetime | None = None
    recycle_at: datetime | None = None


class ScanPage(BaseModel):
    vms: list[Finding]
    next: str | None


class ScanFilter(Model):
    id: list[Name] = Field([], max_length=1000)
    """Only these, even if they are recycled or unknown."""
    provider: Name | None = None
    decision: Verdict | None = None
    """With this, a page may be empty and yet have a `next`."""
    cursor: str = Field("", max_length=1300, pattern=r"^[^\x00]*$")


async def scan(hub: Hub, wanted: ScanFilter) -> ScanPage:
    """Live VMs by id, and then the machines of each provider's last listing that are nobody's."""
    if wanted.id:
        found = {vm.id: vm for vm in await _judge(hub, wanted.id)}
        for machine in await _unregistered(hub, "ref = ANY(:refs)", refs=wanted.id):
            found.setdefault(machine.id, machine)
        return _page([found.get(id) or _finding(id, None) for id in wanted.id], None, wanted)

    of_provider = "provider = :provider" if wanted.provider else "true"
    findings, after = [], wanted.cursor.removeprefix(_MACHINES)
    if after == wanted.cursor:
        ids = await _live_page(hub, wanted, of_provider)
        findings, after = await _judge(hub, ids), ""
        if len(ids) == evidence.PAGE:
            return _page(findings, ids[-1], wanted)
    name, _, ref = after.partition("/")
    where = f"{of_provider} AND (provider, ref) > (:name, :ref)"
    page = await _unregistered(hub, where, provider=wanted.provider, name=name, ref=ref)
    more = len(page) == evidence.PAGE
    cursor = f"{_MACHINES}{page[-1].provider}/{page[-1].id}" if more else None
    return _page(findings + page, cursor, wanted)


def _page(findings: list[Finding], cursor: str | None, wanted: ScanFilter) -> ScanPage:
    return ScanPage(vms=[f for f in findings if wanted.decision in (None, f.decision)], next=cursor)


async def _live_page(hub: Hub, wanted: ScanFilter, where: str) -> list[str]:
    """Without the VMs whose rows alone rule out the wanted decision."""
    where += f" AND {POSSIBLE_IF.get(wanted.decision, 'true')}"
    stored = await hub.db.column(_POLICIES) if wanted.decision is Verdict.CANDIDATE else []
    limits = shortest_limits(*filter(None, map(evidence.read_policy, stored)))
    return await evidence.live_page(
        hub.db, wanted.cursor, where, provider=wanted.provider, **limits
    )


async def _judge(hub: Hub, ids: list[str]) -> list[Finding]:
    findings = []
    async for vms in gather_in_pages(hub, ids):
        missing = await lacking_deadlines(hub, vms)
        findings += [_finding(vm.id, vm, vm.id not in missing) for vm in vms]
    return findings


def _finding(id: str, vm: Evidence | None, has_deadline: bool = True) -> Finding:
    decision = analyze(vm, has_deadline=has_deadline)
    if vm is None:
        return Finding(id=id, decision=decision.verdict, reason=decision.reason, registered=False)
    return Finding(
        id=id,
        name=vm.name,
        provider=vm.provider,
        state=State.MISSING if vm.missing_since else vm.state,
        decision=decision.verdict,
        reason=decision.reason,
        last_active_at=vm.last_active_at,
        recycle_at=recycle_time(vm, decision),
    )


async def _unregistered(hub: Hub, where: str, **params: object) -> list[Finding]:
    rows = await hub.db.all(
        f"SELECT ref AS id, provider, power AS state FROM ebbtide.unregistered s"
        f" WHERE {where} AND {unregistered.STILL_UNREGISTERED}"
        f" ORDER BY provider, ref LIMIT {evidence.PAGE}",
        **params,
    )
    verdict, reason = UNREGISTERED.verdict, UNREGISTERED.reason
    return [Finding(**r._asdict(), decision=verdict, reason=reason, registered=False) for r in rows]
