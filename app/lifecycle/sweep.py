"""The idle sweep: looks at each VM whose deadline has come, and sleeps, warns or recycles it.

It makes no remote call. Each batch holds the rules' lock and its VMs' locks, and only then reads
the evidence, so a signal, hold, task or edit either comes before the decision or finds it made.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from redis import RedisError

from app.core import outage
from app.core.database import Transaction, as_json
from app.core.hub import Hub
from app.core.metrics import DEADLINE_LATENESS
from app.core.passes import Counts
from app.core.seats import Seat
from app.events.log import SYSTEM, Event, emit, vm_event
from app.lifecycle import brakes, evidence, recycles, warnings
from app.lifecycle.analyzer import Cause, Verdict, grounds
from app.lifecycle.evidence import PAGE, Evidence
from app.lifecycle.timetable import Brake, Timetable, plan, standing_brake
from app.vms import deadlines, debounce, operations
from app.vms.deadlines import Deadline

_LOCKED_RETRY = timedelta(milliseconds=200)

# `review_at` mirrors the deadlines, so a due VM is found whatever Redis says.
_LOCK = f"""
WITH named AS (
    SELECT id FROM ebbtide.vms
    WHERE id = ANY(CAST(:ids AS text[]) || ARRAY(SELECT vm FROM ebbtide.hooks LIMIT {PAGE}))
    FOR NO KEY UPDATE SKIP LOCKED
), due AS (
    SELECT id FROM ebbtide.vms WHERE review_at <= ebbtide.now()
    ORDER BY review_at LIMIT {PAGE} FOR NO KEY UPDATE SKIP LOCKED
)
SELECT id FROM named UNION SELECT id FROM due
"""

_OUTLOOK = """
SELECT ebbtide.now() AS now, (SELECT min(review_at) FROM ebbtide.vms) AS review_at,
    rescan_after IS NOT NULL OR EXISTS (SELECT FROM ebbtide.hooks) AS pending
FROM ebbtide.control
"""

_NOTE = """
UPDATE ebbtide.vms v SET decision = n.decision, withheld = n.withheld, brake = n.brake,
    review_at = n.review_at, warned_due = CASE WHEN n.warned THEN v.warned_due END
FROM json_to_recordset(:notes) AS n(
    id text, decision text, withheld text, brake text, review_at timestamptz, warned boolean)
WHERE v.id = n.id
"""


async def sweep(hub: Hub, seat: Seat) -> Counts:
    counts: Counts = Counter()
    while not await seat.should_leave():
        seat.stirred.clear()
        await brakes.release_heard(hub.db)
        now, review_at, pending = await hub.db.one(_OUTLOOK)
        due: list[str] = []
        deadline = None
        with suppress(RedisError):
            due, deadline = await deadlines.upcoming(hub.redis, now, PAGE)
        soonest = min(filter(None, (review_at, deadline)), default=None)

        if due or pending or (soonest and soonest <= now):
            reviewed = await _review(hub, due)
            counts += reviewed
            if not reviewed:  # All were locked by others.
                if not seat.horizon and not pending:
                    break
                await seat.wait(0.05)
        elif soonest and (wait := (soonest - now).total_seconds()) <= seat.horizon:
            await seat.wait(wait)
        else:
            break
    return counts


async def _review(hub: Hub, named: list[str]) -> Counts:
    async with hub.db.transaction() as tx:
        named = named + await _next_rescan_page(tx)
        vms = await evidence.gather(tx, await tx.column(_LOCK, ids=named))
        grace_ends = await outage.grace_ends_at(tx, hub.settings)
        hooked = await _run_hooks(tx, [vm for vm in vms if vm.hook])
        planned = [(vm, plan(vm, grace_ends)) for vm in vms if vm.id not in hooked]
        await brakes.ration(tx, hub.settings, [(vm, t) for vm, t in planned if _is_idle_recycle(t)])
        schedule = await _act(tx, planned)
        schedule |= {id: {} for id in hooked}
        schedule |= await _passed_over(tx, {*named} - schedule.keys())

    acted = [(vm, table.action, table.times[table.action]) for vm, table in planned if table.action]
    await debounce.bury(hub.redis, [*hooked, *(vm.id for vm, a, _ in acted if a != Deadline.WARN)])
    with suppress(RedisError):
        await deadlines.replace(hub.redis, schedule)
    for vm, action, due in acted:
        late = vm.now - max(due, vm.review_at or due)
        DEADLINE_LATENESS.labels(action).observe(max(0, late.total_seconds()))
    return (
        Counter(reviewed=len(vms), hooks=len(hooked))
        + Counter(action.value for _, action, _ in acted)
        + Counter(f"withheld_by_{table.brake}" for _, table in planned if table.brake)
    )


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


async def _passed_over(tx: Transaction, ids: set[str]) -> dict[str, dict[Deadline, datetime]]:
    """A VM that was locked is tried again shortly, and one that no longer exists is dropped."""
    await tx.run(
        "DELETE FROM ebbtide.hooks WHERE NOT EXISTS (SELECT FROM ebbtide.vms WHERE id = vm)"
    )
    if not ids:
        return {}
    rows = await tx.all(
        "SELECT id, ebbtide.now() FROM ebbtide.vms WHERE id = ANY(:ids)", ids=[*ids]
    )
    return {id: {} for id in ids} | {
        id: {Deadline.RECYCLE: now + _LOCKED_RETRY} for id, now in rows
    }


async def _run_hooks(tx: Transaction, vms: list[Evidence]) -> set[str]:
    """A hook fires once. One that is skipped leaves the VM to its policy."""
    if not vms:
        return set()
    await tx.run("DELETE FROM ebbtide.hooks WHERE vm = ANY(:ids)", ids=[vm.id for vm in vms])
    claims, skipped = [], []
    for vm in vms:
        if vm.state in ("recycling", "recycled"):
            continue
        braked = standing_brake(vm, Deadline.RECYCLE)
        if why := "live_tasks" if vm.live_tasks else "held" if vm.held else braked:
            skipped.append(vm_event("vm.hook_skipped", vm, hook=vm.hook, because=why))
        else:
            claims.append(recycles.Claim(vm, "hook", f"{vm.hook}, and asked for this"))
    await emit(tx, *skipped)
    await recycles.claim(tx, claims)
    return {claim.vm.id for claim in claims}


def _is_idle_recycle(table: Timetable) -> bool:
    return table.action is Deadline.RECYCLE and table.decision.cause is Cause.IDLE


async def _act(
    tx: Transaction, planned: list[tuple[Evidence, Timetable]]
) -> dict[str, dict[Deadline, datetime]]:
    """Does what is due, and returns every VM's next deadlines."""
    schedule, notes, events, claims, to_sleep = {}, [], [], [], []
    for vm, table in planned:
        later = table.deadlines(vm)
        if table.action is Deadline.RECYCLE and (cause := table.decision.cause):
            claims.append(
                recycles.Claim(vm, cause, grounds(vm, cause, vm.now), warned=table.warned)
            )
            later = {}
        elif table.action is Deadline.WARN:
            later[Deadline.WARN] = vm.now  # The warning changes the timetable: read it again.
        elif table.action is Deadline.SLEEP:
            to_sleep.append(vm.id)
        schedule[vm.id] = later
        events += _findings(vm, table)
        note: dict[str, Any] = {
            "decision": table.decision.verdict,
            "withheld": table.withheld,
            "brake": table.brake,
        }
        note |= {"review_at": min(later.values(), default=None)}
        if replace(vm, **note) != vm or (vm.warned_due and not table.warned):
            notes.append(note | {"id": vm.id, "warned": table.warned})

    if notes:
        await tx.run(_NOTE, notes=as_json(notes))
    if to_sleep:
        await operations.order_sleep(tx, to_sleep, SYSTEM)
    await warnings.issue(tx, [(vm, t) for vm, t in planned if t.action is Deadline.WARN])
    await recycles.claim(tx, claims)
    await emit(tx, *events)
    return schedule


def _findings(vm: Evidence, table: Timetable) -> list[Event]:
    """What is worth recording once, when it becomes true."""
    decision = table.decision
    if decision.verdict is Verdict.UNAVAILABLE and vm.decision != decision.verdict:
        return [vm_event("vm.unavailable", vm, reason=decision.reason)]
    if table.brake is Brake.MODE and (vm.withheld, vm.brake) != (table.withheld, table.brake):
        return [vm_event(f"vm.would_{table.withheld}", vm, mode=vm.mode)]
    return []
