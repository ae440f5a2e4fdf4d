"""VMs as callers see them, judged afresh by the same Analyzer and timetable as the sweep."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from redis import RedisError

from app.core.fields import Line, Model, Name, pair_readings
from app.db import schema
from app.db.database import Queries, Row, as_json
from app.db.pages import fitting
from app.events import reach
from app.hub import Hub
from app.lifecycle.decide import evidence
from app.lifecycle.decide.analyzer import Cause, Verdict, analyze
from app.lifecycle.decide.evidence import Evidence
from app.lifecycle.decide.labels import BY_MISSPELT_LABEL
from app.lifecycle.decide.timetable import Brake, Timetable, brake_on, plan, recycle_time
from app.vms import deadlines, outage
from app.vms.deadlines import Deadline
from app.vms.policy import Measure
from app.vms.state import GONE, SHOWN, State, unknown_vm

_DETAILS = """
SELECT v.id, v.uid, v.is_recycled, v.leaked, v.hourly_cost, v.power_error,
    v.kept_awake_at, v.kept_awake_by,
    CASE WHEN executor->>'url' IS NOT NULL OR executor_moved_to IS NOT NULL AND NOT is_recycled THEN
        jsonb_build_object('url', coalesce(executor_moved_to, executor->>'url')) END AS executor,
    (SELECT grounds || to_jsonb(r) FROM ebbtide.recycles r WHERE vm = v.id) AS recycle
FROM ebbtide.vms v WHERE id = ANY(:ids)
"""
_SHOWN_AS_KNOWN = (
    *("id", "provider", "ref", "name", "owner", "labels", "origin", "desired", "state_since"),
    *("created_at", "expires_at", "mode", "last_active_at", "last_signal", "live_tasks"),
    *("queued_tasks", "agent_status", "missing_since", "obstacle", "owner_error", "sleep_refusal"),
)

BADLY_MEASURED = """ebbtide.measurements WHERE due_at IS NOT NULL
    AND (alert_at <= ebbtide.now() OR error IS NULL AND gap_at > ebbtide.now() - interval '1 h')"""

Condition = Literal[
    "power_pending",
    "power_failing",
    "delete_failing",
    "misspelt_label",
    "owner_unreachable",
    "unmeasured",
    "readings_gap",
]
CONDITIONS = {
    "power_pending": "due_at IS NOT NULL AND state <> desired",
    "power_failing": "due_at IS NOT NULL AND power_error IS NOT NULL",
    "delete_failing": """id = ANY(ARRAY(
        SELECT vm FROM ebbtide.recycles
        WHERE due_at IS NOT NULL AND stage = 'delete' AND errors <> '{}'
    ))""",
    "misspelt_label": f"""hold_reason IS NOT NULL AND hold_by = '{BY_MISSPELT_LABEL}'
        AND NOT is_recycled""",
    "owner_unreachable": "owner_error IS NOT NULL",
    "unmeasured": f"id IN (SELECT vm FROM {BADLY_MEASURED} AND error IS NOT NULL)",
    "readings_gap": f"id IN (SELECT vm FROM {BADLY_MEASURED} AND error IS NULL)",
}
"""SQL for each. The status counts by the same, so its counts are of the rows that are listed."""

_TESTS = {
    "cursor": "id > :cursor",
    "prefix": "starts_with(id, :prefix)",
    "search": """starts_with(lower(id), lower(:search)) OR strpos(lower(name), lower(:search)) > 0
        OR :search IN (ref, uid) OR id IN (SELECT vm FROM ebbtide.recycles WHERE snapshot = :search)
    """,
    "owner": schema.OWNED,
    "state": f"{SHOWN} = :state",
    "limit": "true",
}


class Hold(BaseModel):
    reason: str
    by: str | None
    until: datetime | None
    recycle_at: datetime | None
    """When the VM is due once this hold has ended by itself."""


class Receipt(BaseModel):
    """The time that a warning stated, and the first channel to take it."""

    stated: datetime | None
    channel: str | None
    at: datetime | None
    error: str | None = None
    """Why it has not reached anyone who counts."""


class Recycle(BaseModel):
    """The audit record."""

    method: str
    actor: str
    automatic: bool
    reason: str
    policy: str
    last_active_at: datetime | None
    last_signal: str | None
    warning: Receipt | None
    claimed_at: datetime
    stage: str
    next_attempt_at: datetime | None = Field(validation_alias="due_at")
    attempts: int
    errors: list[str]
    recycle_delete_exhausted: bool
    remote_deleted: bool
    snapshot: str | None


class Measured(BaseModel):
    """The provider's own figures, for a VM whose policy has `measure`."""

    cpu: float | None = None
    """In percent of one core."""
    network: float | None = None
    """In KiB/s."""
    read_at: datetime | None = None
    """When the newest reading, which those two are from, ended."""
    covered_from: datetime | None = None
    covered_until: datetime | None = None
    """Readings and sleeps account for all the time between these two."""
    error: str | None = None
    thresholds: Measure


class VmView(BaseModel):
    id: str
    name: str | None
    state: State
    is_recycled: bool
    leaked: bool
    decision: Verdict
    reason: str
    cause: Cause | None
    """Which limit `recycle_at` comes from."""
    brake: Brake | None
    """What stands in the way of its next automatic action."""
    obstacle: str | None
    """What its last look found, for the brakes `protected` and `look_failed`."""
    last_active_at: datetime | None
    last_signal: str | None
    kept_awake_at: datetime | None
    kept_awake_by: str | None
    """The last thing other than activity that put off its sleep."""
    sleep_at: datetime | None
    wake_at: datetime | None
    """When its policy's schedule next starts it."""
    warn_at: datetime | None
    recycle_at: datetime | None
    provider: str
    mode: str | None
    ref: str
    uid: str | None
    policy: str
    owner: str | None
    owner_error: str | None
    """Why no channel can write to its owner."""
    up_until: datetime | None
    away_until: datetime | None
    """Its owner set these two."""
    labels: dict[str, str]
    expires_at: datetime | None
    executor: dict[str, str] | None
    hourly_cost: float | None
    origin: str
    created_at: datetime
    state_since: datetime
    missing_since: datetime | None
    desired: str
    power_error: str | None
    sleep_refusal: str | None
    """What its provider answered to its last sleep, if that was a refusal."""
    live_tasks: int
    queued_tasks: int
    agent_status: str | None
    measured: Measured | None
    hold: Hold | None
    warning: Receipt | None
    recycle: Recycle | None


class Judged(NamedTuple):
    view: VmView
    evidence: Evidence
    table: Timetable


class VmPage(BaseModel):
    vms: list[VmView]
    next: str | None


class VmFilter(Model):
    state: State | None = None
    provider: Name | None = None
    policy: Name | None = None
    name: Line | None = None
    owner: Line | None = None
    """In any case."""
    decision: Verdict | None = None
    """As the sweep last found it."""
    brake: Brake | None = None
    condition: Condition | None = None
    leaked: bool | None = None
    is_recycled: bool | None = None
    label: list[Line] = Field([], max_length=8)
    """Each is `key=value`."""
    prefix: Line | None = None
    """Of the id."""
    search: Line | None = None
    """The start of the id or part of the name, in any case; or a whole ref, uid or snapshot."""
    cursor: Name | None = None
    limit: int = Field(100, ge=1, le=1000)


async def get_vm(hub: Hub, id: str) -> VmView:
    for vm in await describe(hub, [id]):
        return vm
    raise unknown_vm(id)


async def list_vms(hub: Hub, wanted: VmFilter) -> VmPage:
    ids = await matching(hub.db, wanted)
    page = await one_page(hub, ids[: wanted.limit])
    return VmPage(vms=await describe(hub, page), next=page[-1] if ids != page else None)


async def matching(db: Queries, wanted: VmFilter) -> list[str]:
    """The ids of a page, and one more if there is another."""
    params: dict[str, Any] = wanted.model_dump(mode="json", exclude={"label"}, exclude_none=True)
    tests = _TESTS | {"condition": CONDITIONS.get(wanted.condition or "", "")}
    where = [f"({tests.get(name, f'{name} = :{name}')})" for name in params]
    for n, pair in enumerate(wanted.label):
        where.append(f"labels @> ANY(CAST(:label_{n} AS jsonb[]))")
        params[f"label_{n}"] = [as_json({key: value}) for key, value in pair_readings(pair)]
    return await db.column(
        f"SELECT id FROM ebbtide.vms WHERE {' AND '.join(where)} ORDER BY id LIMIT :limit + 1",
        **params,
    )


async def gather_in_pages(hub: Hub, ids: Sequence[str]) -> AsyncIterator[list[Evidence]]:
    """For answers that are small, about VMs that may not be."""
    while page := await one_page(hub, ids[: evidence.PAGE]):
        yield await evidence.gather(hub.db, page)
        ids = ids[len(page) :]


async def one_page(hub: Hub, ids: Sequence[str]) -> list[str]:
    """The first of these VMs: as many as may be read at once."""
    vm = schema.vms.c
    return await fitting(hub.db, ids, vm.labels, vm.name, vm.owner, vm.hold_reason, vm.last_signal)


async def describe(hub: Hub, ids: Sequence[str]) -> list[VmView]:
    return [vm.view for vm in await judge(hub, ids)]


async def judge(hub: Hub, ids: Sequence[str]) -> list[Judged]:
    vms = await evidence.gather(hub.db, ids)
    details = {row.id: row for row in await hub.db.all(_DETAILS, ids=[*ids])}
    grace_ends = await outage.grace_ends_at(hub.db, hub.settings)
    lacking = await lacking_deadlines(hub, vms)
    unreachable = await reach.unreachable(hub.db, (vm.owner for vm in vms))
    for vm in vms:
        vm.owner_error = None if vm.state in GONE else unreachable.get(vm.owner)
    planned = [(vm, plan(vm, grace_ends)) for vm in vms if vm.id in details]
    return [
        Judged(_view(vm, table, details[vm.id], vm.id not in lacking), vm, table)
        for vm, table in planned
    ]


async def lacking_deadlines(hub: Hub, vms: Sequence[Evidence]) -> set[str]:
    """Leaves out VMs that the sweep is about to review, and all of them if Redis is down."""
    waiting = [vm.id for vm in vms if not vm.review_at or vm.review_at > vm.now]
    with suppress(RedisError):
        return await deadlines.lacking(hub.redis, Deadline.RECYCLE, waiting)
    return set()


def once_released(vm: Evidence) -> Evidence:
    """As it will be judged when its hold ends by itself. Any other VM stays as it is."""
    return vm.but(hold_reason=None) if vm.held and vm.hold_until else vm


def lacks_channel(vm: Evidence) -> bool:
    """Its policy promises a warning that nothing can send, so its recycle will wait."""
    return bool(vm.policy and vm.policy.warn_before and not (vm.has_channel or vm.warning_taken_at))


def _if_ahead(moment: datetime | None, now: datetime) -> datetime | None:
    return moment if moment and moment > now else None


def _measured(vm: Evidence) -> Measured | None:
    if not (vm.policy and vm.policy.measure):
        return None
    return Measured(
        thresholds=vm.policy.measure, **asdict(vm.measurement) if vm.measurement else {}
    )


def _view(vm: Evidence, table: Timetable, details: Row, has_deadline: bool) -> VmView:
    decision = analyze(vm, has_deadline=has_deadline)
    taken = vm.warning_taken_at
    return VmView.model_validate(
        {name: getattr(vm, name) for name in _SHOWN_AS_KNOWN}
        | details._asdict()
        | {f"{kind}_at": table.times.get(kind) for kind in Deadline}
        | {
            "state": State.MISSING if vm.missing_since else vm.state,
            "policy": vm.policy_name,
            "up_until": _if_ahead(vm.up_until, vm.now),
            "away_until": _if_ahead(vm.away_until, vm.now),
            "decision": decision.verdict,
            "reason": decision.reason,
            "cause": decision.cause,
            "brake": brake_on(vm, table),
            "measured": _measured(vm),
            "hold": {
                "reason": vm.hold_reason,
                "by": vm.hold_by,
                "until": vm.hold_until,
                "recycle_at": recycle_time(once_released(vm)),
            }
            if vm.held
            else None,
            "warning": {
                "stated": vm.stated_at,
                "channel": taken and vm.warning_channel,
                "at": taken,
                "error": vm.warning_error,
            }
            if table.warned
            else None,
        }
    )
