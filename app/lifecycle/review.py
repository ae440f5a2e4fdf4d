"""One batch of the sweep: sleeps, warns about or recycles each VM, and notes when to look again.

It makes no remote call. It holds the rules' lock and its VMs' locks, and only then reads the
evidence, so a signal, hold, task or edit either comes before the decision or finds it made.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, TypeAlias

from redis import RedisError

from app.core import outage
from app.core.database import Transaction, as_json
from app.core.hub import Hub
from app.core.metrics import DEADLINE_LATENESS
from app.core.passes import Counts
from app.events.log import SYSTEM, Event, emit, vm_event
from app.lifecycle import brakes, evidence, hooks, recycles, warnings
from app.lifecycle.analyzer import Verdict, grounds
from app.lifecycle.evidence import PAGE, Evidence
from app.lifecycle.timetable import Brake, Timetable, plan
from app.vms import deadlines, debounce, operations
from app.vms.deadlines import Deadline

_Planned: TypeAlias = Sequence[tuple[Evidence, Timetable]]
_Schedule: TypeAlias = dict[str, dict[Deadline, datetime]]

_LOCKED_RETRY = timedelta(milliseconds=200)

_LOCK = f"""
WITH named AS (
    SELECT id FROM ebbtide.vms WHERE id = ANY(:ids) FOR NO KEY UPDATE SKIP LOCKED
), due AS (
    SELECT id FROM ebbtide.vms WHERE review_at <= ebbtide.now()
    ORDER BY review_at LIMIT {PAGE} FOR NO KEY UPDATE SKIP LOCKED
)
SELECT id FROM named UNION SELECT id FROM due
"""

# `active_until` takes in the activity of the VM's tasks, which may be deleted before it is due.
_NOTE = """
UPDATE ebbtide.vms v SET decision = n.decision, withheld = n.withheld, brake = n.brake,
    review_at = n.review_at, warned_due = n.warned_due, active_until = n.active_until
FROM json_to_recordset(:notes) AS n(id text, decision text, withheld text, brake text,
    review_at timestamptz, warned_due timestamptz, active_until timestamptz)
WHERE v.id = n.id
"""


async def review(hub: Hub, named: list[str]) -> Counts:
    """Reviews these VMs, and a batch of those that PostgreSQL knows to be waiting."""
    async with hub.db.transaction() as tx:
        named = named + await _next_rescan_page(tx)
        hooked = await hooks.waiting(tx)
        locked = await tx.column(_LOCK, ids=named + hooked)
        fired = await hooks.take(tx, locked) if hooked else {}
        vms = await evidence.gather(tx, locked)
        grace_ends = await outage.grace_ends_at(tx, hub.settings)

        ended = await hooks.run(tx, vms, fired)
        planned = [(vm, plan(vm, grace_ends)) for vm in vms if vm.id not in ended]
        await brakes.ration(tx, hub.settings, planned)
        schedule: _Schedule = {id: {} for id in [*named, *ended]}
        schedule |= await _note(tx, planned) | await _retry_locked(tx, {*named} - {*locked})
        await _act(tx, planned)

    acted = [(vm, table.action, table.times[table.action]) for vm, table in planned if table.action]
    await debounce.bury(hub.redis, [*ended, *(vm.id for vm, a, _ in acted if a != Deadline.WARN)])
    counts = Counter(reviewed=len(vms), hooks=len(ended))
    try:
        await deadlines.replace(hub.redis, schedule)
    except RedisError:
        counts["redis_errors"] += 1
    for vm, action, due in acted:
        late = vm.now - max(due, vm.review_at or due)
        DEADLINE_LATENESS.labels(action).observe(max(0, late.total_seconds()))
        counts[action.value] += 1
    return counts + Counter(f"withheld_by_{table.brake}" for _, table in planned if table.brake)


async def _next_rescan_page(tx: Transaction) -> list[str]:
    """Takes the rules' lock. After they change, each batch also reviews a page of the fleet."""
    after = await tx.value("SELECT rescan_after FROM ebbtide.control FOR UPDATE")
    if after is None:
        return []
    page = await evidence.live_page(tx, after)
    await tx.run(
        "UPDATE ebbtide.control SET rescan_after = :id", id=page[-1] if len(page) == PAGE else None
    )
    return page


async def _retry_locked(tx: Transaction, missed: set[str]) -> _Schedule:
    query = "SELECT id, ebbtide.now() FROM ebbtide.vms WHERE id = ANY(:ids)"
    rows = await tx.all(query, ids=[*missed]) if missed else ()
    return {id: {Deadline.RECYCLE: now + _LOCKED_RETRY} for id, now in rows}


async def _note(tx: Transaction, planned: _Planned) -> _Schedule:
    """Records what was found about each VM that lives on, and returns its next deadlines."""
    schedule: _Schedule = {}
    notes, events = [], []
    for vm, table in planned:
        if table.action is Deadline.RECYCLE:
            schedule[vm.id] = {}
            continue
        schedule[vm.id] = later = table.deadlines(vm)
        if table.action is Deadline.WARN:
            later[Deadline.WARN] = vm.now  # The warning changes the timetable: read it again.
        note: dict[str, Any] = {
            "decision": vm.decision if table.inconclusive else table.decision.verdict,
            "withheld": table.withheld,
            "brake": table.brake,
            "review_at": min(later.values(), default=None),
            "warned_due": vm.warned_due if table.warned else None,
        }
        if any(getattr(vm, name) != value for name, value in note.items()):
            notes.append(note | {"id": vm.id, "active_until": vm.active_until})
            events += _news(vm, table)
    if notes:
        await tx.run(_NOTE, notes=as_json(notes))
    await emit(tx, *events)
    return schedule


def _news(vm: Evidence, table: Timetable) -> list[Event]:
    """What is worth recording once, when it becomes true."""
    verdict = table.decision.verdict
    if verdict is Verdict.UNAVAILABLE and vm.decision != verdict and not table.inconclusive:
        return [vm_event("vm.unavailable", vm, reason=table.decision.reason)]
    if table.brake is Brake.MODE and (vm.withheld, vm.brake) != (table.withheld, table.brake):
        return [vm_event(f"vm.would_{table.withheld}", vm, mode=vm.mode)]
    return []


async def _act(tx: Transaction, planned: _Planned) -> None:
    due = {kind: [(vm, t) for vm, t in planned if t.action is kind] for kind in Deadline}
    await operations.order_sleep(tx, [vm.id for vm, _ in due[Deadline.SLEEP]], SYSTEM)
    await warnings.issue(tx, due[Deadline.WARN])
    claims = [
        recycles.Claim(vm, cause, grounds(vm, cause, vm.now), warned=table.warned)
        for vm, table in due[Deadline.RECYCLE]
        if (cause := table.decision.cause)
    ]
    await recycles.claim(tx, claims)
