"""One batch of the sweep: does to each VM what is due, and notes when to look again.

It holds the rules' lock and its VMs' locks, and only then reads the evidence, so a signal, hold,
task or edit either comes before the decision or finds it made. It makes no remote call: a VM that
is due gets a last look from the power pass, and is claimed by the review that follows it.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeAlias

from redis import RedisError

from app.core.metrics import DEADLINE_LATENESS
from app.core.pass_kinds import Counts
from app.db.database import Transaction, is_outage
from app.events import reach
from app.events.log import SYSTEM, Event, emit, vm_event
from app.hub import Hub
from app.lifecycle.decide import evidence
from app.lifecycle.decide.analyzer import Verdict, grounds
from app.lifecycle.decide.evidence import PAGE, Evidence
from app.lifecycle.decide.timetable import Brake, Timetable, plan
from app.lifecycle.measure import measurer
from app.lifecycle.recycle import transitions
from app.lifecycle.sweep import brakes, hooks, warnings
from app.passes import failures
from app.vms import deadlines, outage, state
from app.vms.deadlines import Deadline

_Planned: TypeAlias = Sequence[tuple[Evidence, Timetable]]
_Schedule: TypeAlias = dict[str, dict[Deadline, datetime]]

_WAITING = f"""
WITH due AS (
    SELECT id FROM ebbtide.vms WHERE review_at <= ebbtide.now()
    ORDER BY review_at LIMIT {PAGE} FOR NO KEY UPDATE SKIP LOCKED
)
SELECT id FROM due UNION (SELECT vm FROM ebbtide.hooks ORDER BY vm LIMIT {PAGE})
UNION (SELECT DISTINCT vm FROM ebbtide.deferred_signals ORDER BY vm LIMIT {PAGE})
"""
_LOCK = "SELECT id FROM ebbtide.vms WHERE id = ANY(:ids) FOR NO KEY UPDATE SKIP LOCKED"
_PENDING = (
    "SELECT EXISTS (SELECT FROM ebbtide.deferred_signals), EXISTS (SELECT FROM ebbtide.hooks)"
)
_DROP_FORGOTTEN = """
DELETE FROM ebbtide.deferred_signals WHERE NOT EXISTS (SELECT FROM ebbtide.vms WHERE id = vm)
"""


async def review(hub: Hub, named: list[str]) -> Counts:
    """Reviews these VMs, and a batch of those that PostgreSQL knows to be waiting."""
    try:
        return await _review(hub, named, with_waiting=True)
    except Exception as error:
        if is_outage(error):
            raise
    async with hub.db.transaction() as tx:
        await state.review_now(tx, await _next_rescan_page(tx))
        suspects = [*{*named, *await tx.column(_WAITING)}]
    attempt = partial(_review, hub, with_waiting=False)
    return await failures.in_halves(attempt, suspects, partial(_set_aside, hub))


async def _set_aside(hub: Hub, id: str) -> None:
    async with hub.db.transaction() as tx:
        await state.review_later(tx, id, timedelta(seconds=failures.SET_ASIDE_SECONDS))
    with suppress(RedisError):
        await deadlines.clear(hub.redis, [id])


async def _review(hub: Hub, ids: Sequence[str], *, with_waiting: bool) -> Counts:
    async with hub.db.transaction() as tx:
        if with_waiting:
            named = [*ids, *await _next_rescan_page(tx)]
            locked = await tx.column(_LOCK, ids=named + await tx.column(_WAITING))
        else:
            await tx.run("SELECT FROM ebbtide.control FOR UPDATE")
            locked = await tx.column(_LOCK, ids=(named := [*ids]))
        deferred, hooked = await tx.one(_PENDING)
        if deferred:
            await state.record_deferred(tx, locked)
            await tx.run(_DROP_FORGOTTEN)
        if hooked:
            await hooks.take(tx, locked)
        await state.review_when_unlocked(tx, [*{*named} - {*locked}])
        vms = await evidence.gather(tx, locked)
        grace_ends = await outage.grace_ends_at(tx, hub.settings)

        planned = [(vm, plan(vm, grace_ends)) for vm in vms]
        ended = await hooks.run(tx, planned)
        planned = [(vm, table) for vm, table in planned if vm.id not in ended]
        await brakes.apply_limits(tx, hub.settings, planned)
        schedule: _Schedule = {id: {} for id in [*named, *ended]}
        schedule |= await _note(tx, planned)
        counts = Counter(reviewed=len(vms), hooks=len(ended)) + await _act(tx, planned)

    try:
        await deadlines.replace(hub.redis, schedule)
    except RedisError:
        counts["redis_errors"] += 1
    for vm, table in planned:
        # For a recycle this is measured when its last look is ordered, which leaves out the
        # provider's time.
        if table.action and (table.look or table.action is not Deadline.RECYCLE):
            due = table.times[table.action]
            late = vm.now - max(due, vm.review_at or due)
            DEADLINE_LATENESS.labels(table.action).observe(max(0, late.total_seconds()))
    return counts + Counter(f"withheld_by_{table.brake}" for _, table in planned if table.withheld)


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


def _is_claimed(table: Timetable) -> bool:
    return table.action is Deadline.RECYCLE and not table.look


async def _note(tx: Transaction, planned: _Planned) -> _Schedule:
    """Records what was found about each VM that lives on, and returns its next deadlines."""
    schedule: _Schedule = {}
    notes, events = [], []
    unreachable = await reach.unreachable(tx, (vm.owner for vm, _ in planned))
    for vm, table in planned:
        if _is_claimed(table):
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
            "obstacle": vm.obstacle if table.at_last_look else None,
            "owner_error": None if vm.state in state.GONE else unreachable.get(vm.owner),
        }
        if any(getattr(vm, name) != value for name, value in note.items()):
            note |= {"active_until": vm.active_until, "would_sleep": _would_sleep(vm, table)}
            notes.append(state.Review(vm.id, **note))
            events += _news(vm, table)
        if note["owner_error"] and not vm.owner_error:
            events.append(vm_event("vm.owner_unreachable", vm, error=note["owner_error"]))
    await state.note_reviews(tx, notes)
    await emit(tx, *events)
    return schedule


def _would_sleep(vm: Evidence, table: Timetable) -> bool | None:
    """Once asleep it would stay so, even when its sleep window closes, until its `wake_at`."""
    if vm.sleep_brake != Brake.MODE:
        return False
    if table.held_back.get(Deadline.SLEEP) is Brake.MODE:
        return True
    return False if vm.policy and vm.policy.wake_at else None


def _news(vm: Evidence, table: Timetable) -> list[Event]:
    """What is worth recording once, when it becomes true."""
    verdict = table.decision.verdict
    if verdict is Verdict.UNAVAILABLE and vm.decision != verdict and not table.inconclusive:
        return [vm_event("vm.unavailable", vm, reason=table.decision.reason)]
    if table.brake is Brake.MODE and (vm.withheld, vm.brake) != (table.withheld, table.brake):
        return [vm_event(f"vm.would_{table.withheld}", vm, mode=vm.mode)]
    if table.brake in (Brake.PROTECTED, Brake.LOOK_FAILED) and vm.brake != table.brake:
        return [vm_event("vm.recycle_withheld", vm, reason=vm.obstacle)]
    return []


async def _act(tx: Transaction, planned: _Planned) -> Counts:
    sleeps = [vm.id for vm, table in planned if table.action is Deadline.SLEEP]
    wakes = [vm.id for vm, table in planned if table.action is Deadline.WAKE]
    warned = [(vm, table) for vm, table in planned if table.action is Deadline.WARN]
    looks = [vm.id for vm, table in planned if table.look and not vm.wants_last_look]
    claims = [
        transitions.Claim(vm, cause, grounds(vm, cause, vm.now), warned=table.warned)
        for vm, table in planned
        if _is_claimed(table) and (cause := table.decision.cause)
    ]
    readings = [
        {"id": vm.id, "provider": vm.provider, "at": table.measure_at}
        for vm, table in planned
        if table.measure_at
    ]
    await measurer.order(tx, readings)
    await state.order_sleep(tx, sleeps, SYSTEM)
    await state.wake_on_schedule(tx, wakes)
    await warnings.issue(tx, warned)
    await state.order_last_look(tx, looks)
    await transitions.claim(tx, claims)
    return Counter(
        sleep=len(sleeps), wake=len(wakes), warn=len(warned), look=len(looks), recycle=len(claims)
    )
