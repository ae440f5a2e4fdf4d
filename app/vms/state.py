"""The `vms` row: its states, and every change to it.

    running ⇄ sleeping → waking → running        any of these → recycling → recycled

A live VM may also be missing, which leaves its state as it was for when it is back.

Each change asks for the review, wakes the passes and ends the debounce windows that it calls for,
so no caller has to. Unless it says otherwise, the caller holds the row's lock. The one change that
is not here is a signal's, in `ebbtide.signal`, because SQL callers share it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from functools import partial
from typing import Any

from app.core.errors import Gone, NotFound
from app.core.pass_kinds import Pass
from app.db.database import Queries, Row, Transaction, as_json
from app.db.schema import LIVE_VM
from app.events.log import SYSTEM
from app.passes.queues import NEW_FENCE, Room, due_rows, encode
from app.vms import debounce


class State(StrEnum):
    RUNNING = "running"
    SLEEPING = "sleeping"
    WAKING = "waking"
    MISSING = "missing"
    """Shown in place of the three above, and stored as `missing_since`."""
    RECYCLING = "recycling"
    RECYCLED = "recycled"


GONE = (State.RECYCLING, State.RECYCLED)
SHOWN = f"CASE WHEN missing_since IS NULL THEN state ELSE '{State.MISSING}' END"
"""SQL for a VM's state as callers see it."""

ENDED_OUTSIDE = """(is_recycled AND EXISTS (
    SELECT FROM ebbtide.recycles WHERE vm = id AND method = 'external'
))"""
"""SQL for a VM that nobody decided to delete. It is never a leak, and its id is free again."""

UNACCOUNTED = "(origin = 'imported' AND active_until IS NULL)"
"""SQL for a VM that was imported with no activity, and has had none."""

SCHEDULE = "schedule"
"""The actor of a wake at a policy's `wake_at`, and the signal of the quiet spell that it ends."""

BOOT = timedelta(minutes=10)
"""For this long after such a wake, or an owner's, load is the boot's. See `boot_until`."""

_AGENT_RESTART = timedelta(minutes=2)
_NOW = "ebbtide.now()"
# A call in flight keeps its lease. When it is settled, the new order makes the row due again.
_CALL_SOON = f"due_at = CASE WHEN fence IS NULL THEN {_NOW} ELSE due_at END"
_NO_OBSTACLE = "obstacle = NULL, obstacle_brake = NULL, obstacle_since = NULL"


def unknown_vm(id: str) -> NotFound:
    return NotFound.no_such("VM", id, "see `ebbtide vm list`")


def gone_vm(id: str) -> Gone:
    return Gone(f"VM {id!r} is recycled, or being recycled; use another VM")


def subject(id: str) -> str:
    """What is announced when it is seen running, or goes."""
    return f"vm:{id}"


async def lock(tx: Transaction, ids: Sequence[str]) -> Sequence[Row]:
    return await tx.all(
        "SELECT id, provider, ref, owner, state, origin FROM ebbtide.vms"
        " WHERE id = ANY(:ids) ORDER BY id FOR NO KEY UPDATE",
        ids=[*ids],
    )


async def lock_one(tx: Transaction, id: str) -> Row:
    for vm in await lock(tx, [id]):
        return vm
    raise unknown_vm(id)


async def lock_live(tx: Transaction, id: str) -> Row:
    vm = await lock_one(tx, id)
    if vm.state in GONE:
        raise gone_vm(id)
    return vm


async def _update(
    tx: Transaction,
    ids: Iterable[str],
    changes: str,
    *,
    where: str = "true",
    review: bool = True,
    **params: Any,
) -> list[str]:
    """Changes those that are live, and returns them."""
    if not (ids := [*ids]):
        return []
    changed = await tx.column(
        f"UPDATE ebbtide.vms SET {changes} {f', review_at = {_NOW}' * review}"
        f" WHERE id = ANY(:ids) AND {LIVE_VM} AND {where} RETURNING id",
        ids=ids,
        **params,
    )
    if changed and review:
        tx.wake(Pass.SWEEP)
    return changed


def _unlocked(where: str) -> str:
    """SQL for those VMs that nobody else has locked, for changes that can wait for next time."""
    return (
        f"id = ANY(ARRAY(SELECT id FROM ebbtide.vms WHERE {where} FOR NO KEY UPDATE SKIP LOCKED))"
    )


def _end_debounce(tx: Transaction, ids: Sequence[str]) -> None:
    if ids:
        tx.after_commit(partial(debounce.reopen, ids=ids))


# Registration.

REGISTRATIONS = """json_to_recordset(:vms) AS g(id text, provider text, ref text, policy text,
    name text, owner text, labels jsonb, expires_at timestamptz, executor jsonb, hourly_cost float8,
    created_at timestamptz, last_active_at timestamptz, uid text, state text,
    places_executor boolean)"""

# The first look at a new VM pins its unique id, where the provider has them.
_INSERT = f"""
INSERT INTO ebbtide.vms (id, provider, ref, policy, name, owner, labels, expires_at, executor,
    hourly_cost, origin, uid, state, desired, created_at, last_active_at, active_until,
    last_signal, seen_at, due_at)
SELECT id, provider, ref, policy, name, owner, labels, expires_at, executor, hourly_cost, :origin,
    uid, state, state,
    least(created_at, {_NOW}), seen, seen, CASE WHEN seen IS NOT NULL THEN 'imported' END,
    CASE WHEN :origin = 'adopted' THEN {_NOW} END,
    CASE WHEN :origin = 'registered' AND uid IS NULL
        AND (SELECT has_uids FROM ebbtide.providers WHERE name = g.provider) THEN {_NOW} END
FROM {REGISTRATIONS}, LATERAL (
    SELECT CASE WHEN last_active_at IS NOT NULL THEN least(last_active_at, {_NOW}) END
) history(seen)
ORDER BY id ON CONFLICT DO NOTHING RETURNING id, due_at
"""

# A new policy or machine grants a full lead time. A new owner is warned anew, and is not away.
_RESPECIFY = f"""
UPDATE ebbtide.vms v SET policy = g.policy, name = g.name, owner = g.owner, labels = g.labels,
    expires_at = g.expires_at, executor = g.executor, hourly_cost = g.hourly_cost, ref = g.ref,
    executor_moved_to = CASE WHEN NOT g.places_executor THEN v.executor_moved_to END,
    uid = CASE WHEN g.ref = v.ref THEN v.uid END,
    seen_at = CASE WHEN g.ref = v.ref THEN v.seen_at END,
    looked_at = CASE WHEN g.ref = v.ref THEN v.looked_at END,
    missing_since = CASE WHEN g.ref = v.ref THEN v.missing_since END,
    lead_from = CASE WHEN (g.policy, g.ref) = (v.policy, v.ref) THEN v.lead_from ELSE {_NOW} END,
    warned_due = CASE WHEN g.owner IS NOT DISTINCT FROM v.owner THEN v.warned_due END,
    away_until = CASE WHEN g.owner IS NOT DISTINCT FROM v.owner THEN v.away_until
                      WHEN v.away_until IS NOT NULL THEN least(v.away_until, {_NOW}) END,
    review_at = {_NOW}
FROM {REGISTRATIONS} WHERE v.id = g.id
    AND (g.places_executor AND v.executor_moved_to IS NOT NULL
    OR (v.policy, v.name, v.owner, v.labels, v.expires_at, v.executor, v.hourly_cost, v.ref)
    IS DISTINCT FROM
        (g.policy, g.name, g.owner, g.labels, g.expires_at, g.executor, g.hourly_cost, g.ref))
RETURNING v.id
"""

_IMPORT_ACTIVITY = f"""
UPDATE ebbtide.vms v SET last_active_at = g.at, last_signal = 'imported', review_at = {_NOW},
    active_until = greatest(v.active_until, g.at), awake_until = greatest(v.awake_until, g.at)
FROM json_to_recordset(:seen) AS g(id text, at timestamptz)
WHERE v.id = g.id AND coalesce(v.last_active_at < g.at, true)
"""


async def create(tx: Transaction, rows: Sequence[Mapping[str, Any]], origin: str) -> list[str]:
    """Takes `REGISTRATIONS`, and returns those that clashed with no VM."""
    created = await tx.all(_INSERT, vms=as_json(rows), origin=origin)
    tx.wake(Pass.SWEEP, *{Pass.POWER for vm in created if vm.due_at})
    return [vm.id for vm in created]


async def respecify(tx: Transaction, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Takes `REGISTRATIONS`, and returns those that differed."""
    tx.wake(Pass.SWEEP)
    return await tx.column(_RESPECIFY, vms=as_json(rows))


async def allow_rebinding(tx: Transaction, id: str) -> None:
    """Its ref has been vouched for, so if its machine has gone, a successor there is this VM."""
    changes, bound = f"may_rebind = true, {_CALL_SOON}", "uid IS NOT NULL"
    if await _update(tx, [id], changes, where=bound, review=False):
        tx.wake(Pass.POWER)


async def unbind(tx: Transaction, ids: Sequence[str]) -> None:
    """Whichever machine next has its ref is this VM, and has not been idle yet."""
    await assume_active(tx, ids, "registered again")
    await _update(
        tx,
        ids,
        f"uid = NULL, seen_at = NULL, looked_at = NULL, may_rebind = false, lead_from = {_NOW},"
        f" fence = NULL, due_at = {_NOW}",
    )


async def move_executor(tx: Transaction, id: str, url: str, registered: str | None) -> None:
    changes = "executor = executor || :registered, executor_moved_to = :moved_to"
    moved_to = None if url == registered else url
    await _update(
        tx, [id], changes, registered=as_json({"url": registered}), moved_to=moved_to, review=False
    )


async def remove(tx: Transaction, ids: Sequence[str]) -> None:
    for table, key in (("hooks", "vm"), ("recycles", "vm"), ("vms", "id")):
        await tx.run(f"DELETE FROM ebbtide.{table} WHERE {key} = ANY(:ids)", ids=[*ids])
    _end_debounce(tx, ids)
    tx.announce(map(subject, ids))


# Use.

# Nobody knows what the VM did while its agent was down, so its timers start again, unless
# the agent was only slow to boot.
_AGENTS_REPORTED = f"""
WITH locked AS (
    SELECT id FROM ebbtide.vms WHERE id = ANY(:ids) FOR NO KEY UPDATE SKIP LOCKED
), noted AS (
    UPDATE ebbtide.vms SET agent_status = r.status, agent_due_at = {_NOW} + r.patience,
        watched_since = coalesce(watched_since, {_NOW}),
        active_until = greatest(active_until, CASE WHEN decision = 'unavailable'
            AND agent_due_at <= {_NOW} AND NOT {UNACCOUNTED}
            AND (boot_until > {_NOW}) IS NOT TRUE THEN {_NOW} END),
        review_at = CASE WHEN agent_status IS DISTINCT FROM r.status OR decision = 'unavailable'
                         THEN {_NOW} ELSE review_at END
    FROM json_to_recordset(:reports) AS r(vm text, status text, patience interval)
    WHERE id = r.vm AND id = ANY(ARRAY(SELECT id FROM locked)) AND {LIVE_VM}
    RETURNING id, provider, review_at <= {_NOW} AS review
)
SELECT id, noted.provider, review, id NOT IN (SELECT id FROM locked) AND {LIVE_VM} AS blocked
FROM ebbtide.vms LEFT JOIN noted USING (id) WHERE id = ANY(:ids)
"""

# Where several wait for one VM, the latest stands for them all.
_RECORD_DEFERRED = """
WITH taken AS (DELETE FROM ebbtide.deferred_signals WHERE vm = ANY(:ids) RETURNING *)
SELECT bool_or(waking) FROM (
    SELECT DISTINCT ON (vm, activity, reported) * FROM taken WHERE activity IS NOT NULL
    ORDER BY vm, activity, reported, happened_at DESC NULLS FIRST
) s, ebbtide.signal(ARRAY[s.vm], s.activity, s.source, s.happened_at, s.reported)
"""


@dataclass(slots=True)
class AgentStatus:
    vm: str
    status: str
    patience: timedelta


async def note_agent_reports(db: Queries, reports: Sequence[AgentStatus]) -> Sequence[Row]:
    """A row for each VM that exists: with its `provider` if it was noted, or `blocked` by a lock.

    It takes the locks itself, to cost one statement. The caller wakes the sweep on `review`.
    """
    return await db.all(_AGENTS_REPORTED, ids=[r.vm for r in reports], reports=as_json(reports))


async def remove_agent(tx: Transaction, id: str) -> None:
    """Its silence so far counts as activity, and nothing is known to watch it any more."""
    await count_as_active(tx, [id], "its agent was removed")
    await _update(tx, [id], "agent_status = NULL, agent_due_at = NULL, watched_since = NULL")
    _end_debounce(tx, [id])


async def count_as_active(tx: Transaction, ids: Sequence[str], source: str) -> None:
    """A signal of our own. It wakes a sleeping VM, and does not show that anything watches it."""
    if ids:
        await tx.run("SELECT ebbtide.signal(:ids, true, :why, NULL, false)", ids=[*ids], why=source)
        tx.wake(Pass.SWEEP, Pass.POWER)


async def assume_active(tx: Transaction, ids: Sequence[str], source: str) -> None:
    """Starts the timers again, and wakes nothing. One that is unaccounted for stays so."""
    await _update(
        tx,
        ids,
        f"kept_awake_by = :source, kept_awake_at = {_NOW},"
        f" active_until = greatest(active_until, {_NOW}),"
        f" awake_until = greatest(awake_until, {_NOW})",
        where=f"NOT {UNACCOUNTED}",
        source=source,
    )


async def import_activity(tx: Transaction, times: Mapping[str, datetime]) -> None:
    seen = [{"id": id, "at": at} for id, at in times.items()]
    await tx.run(_IMPORT_ACTIVITY, seen=as_json(seen))
    tx.wake(Pass.SWEEP)


@dataclass(slots=True)
class Use:
    """A stretch of load that a provider measured."""

    id: str
    began_at: datetime
    ended_at: datetime
    activity: str | None
    """Its figures. None if it was a boot's, which only keeps the VM awake."""


_USES = """json_to_recordset(:uses)
    AS u(id text, began_at timestamptz, ended_at timestamptz, activity text)"""

_SPELLS_BEFORE_USES = f"""
INSERT INTO ebbtide.quiet_spells (vm, signal, began_at, ended_at)
SELECT * FROM (
    SELECT u.id, s.signal, greatest(s.since,
        lag(u.ended_at) OVER (PARTITION BY u.id, s.signal ORDER BY u.began_at)) AS since, u.began_at
    FROM {_USES} JOIN ebbtide.vms v ON v.id = u.id, LATERAL (VALUES
        ('keep_awake', greatest(v.active_until, v.awake_until)),
        ('activity', greatest(v.active_until, v.registered_at))
    ) s(signal, since) WHERE u.activity IS NOT NULL OR s.signal = 'keep_awake'
) spells WHERE began_at > since + '1 min'
"""

_USED = f"""
UPDATE ebbtide.vms v SET awake_until = greatest(v.awake_until, used.until),
    last_active_at = greatest(v.last_active_at, used.active_at),
    active_until = greatest(v.active_until, used.active_at),
    last_signal = CASE WHEN used.active_at >= coalesce(v.last_active_at, used.active_at)
                       THEN used.source ELSE v.last_signal END
FROM (
    SELECT id, max(ended_at) AS until,
        max(ended_at) FILTER (WHERE activity IS NOT NULL) AS active_at,
        (array_remove(array_agg(activity ORDER BY ended_at DESC), NULL))[1] AS source
    FROM {_USES} GROUP BY id
) used WHERE v.id = used.id AND v.{LIVE_VM}
"""


async def note_uses(tx: Transaction, uses: Sequence[Use]) -> None:
    """Unlike a signal it wakes nothing: it is news of the past, and may be a shutdown's load."""
    for statement in (_SPELLS_BEFORE_USES, _USED) if uses else ():
        await tx.run(statement, uses=as_json(uses))


async def record_deferred(tx: Transaction, ids: Sequence[str]) -> None:
    """Records the signals that came while these rows were locked."""
    if await tx.value(_RECORD_DEFERRED, ids=[*ids]):
        tx.wake(Pass.POWER)


# Working weeks, and what owners ask for.


async def _end_spell(tx: Transaction, ids: Sequence[str], signal: str) -> None:
    """What `ebbtide.signal` records for a replay, for changes that are not signals."""
    since = f"greatest(active_until, {'registered_at' if signal == 'activity' else 'awake_until'})"
    await tx.run(
        "INSERT INTO ebbtide.quiet_spells (vm, signal, began_at, ended_at)"
        f" SELECT id, :signal, {since}, {_NOW} FROM ebbtide.vms"
        f" WHERE id = ANY(:ids) AND {since} < {_NOW}",
        ids=[*ids],
        signal=signal,
    )


async def wake_on_schedule(tx: Transaction, ids: Sequence[str]) -> None:
    """For sleeping VMs. It is no signal, so that a replay can tell it from someone's coming."""
    if not ids:
        return
    await _end_spell(tx, ids, SCHEDULE)
    await _update(
        tx,
        ids,
        f"state = 'waking', desired = 'running', state_since = {_NOW}, awake_until = {_NOW},"
        f" power_actor = :actor, power_error = NULL, boot_until = {_NOW} + :boot, {_CALL_SOON}",
        actor=SCHEDULE,
        boot=BOOT,
    )
    tx.wake(Pass.POWER)


async def keep_awake(tx: Transaction, id: str, actor: str) -> None:
    """If that starts the VM, its boot is no activity: or a keep-awake would postpone a recycle."""
    await _update(tx, [id], f"boot_until = {_NOW} + :boot", where="state = 'sleeping'", boot=BOOT)
    signal = "SELECT waking FROM ebbtide.signal(:ids, false, :actor, NULL, false)"
    # The sweep follows a wake anyway, and before it would only be in its way.
    tx.wake(Pass.POWER if await tx.value(signal, ids=[id], actor=actor) else Pass.SWEEP)


async def keep(tx: Transaction, id: str, source: str) -> None:
    """Activity that wakes nothing."""
    for signal in debounce.Signal:
        await _end_spell(tx, [id], signal)
    changes = f"last_active_at = {_NOW}, active_until = greatest(active_until, {_NOW})"
    await _update(tx, [id], f"{changes}, last_signal = :source", source=source)


async def stay_up(tx: Transaction, id: str, until: datetime | None) -> None:
    await _update(tx, [id], "up_until = :until", until=until)


async def note_away(tx: Transaction, id: str, until: datetime | None) -> None:
    """With no time, an absence ends now. The time stays, since idleness is counted from it."""
    changes = f"away_until = coalesce(CAST(:until AS timestamptz), {_NOW})"
    await _update(tx, [id], changes, where="true" if until else f"away_until > {_NOW}", until=until)


# Holds.


async def hold(
    tx: Transaction, id: str, reason: str, until: datetime | None, holder: str | None
) -> None:
    changes = "hold_reason = :reason, hold_by = :holder, hold_until = :until"
    await _update(tx, [id], changes, reason=reason, holder=holder, until=until)


async def hold_for_good(tx: Transaction, reasons: Mapping[str, str], holder: str) -> None:
    changes = "hold_reason = CAST(:reasons AS jsonb)->>id, hold_by = :holder, hold_until = NULL"
    await _update(tx, reasons, changes, reasons=as_json(reasons), holder=holder)


async def release(tx: Transaction, id: str) -> bool:
    """Whether it was held. `hold_until` stays, since a full lead time follows it."""
    changes = f"hold_reason = NULL, hold_by = NULL, hold_until = least(hold_until, {_NOW})"
    return bool(await _update(tx, [id], changes, where="hold_reason IS NOT NULL"))


# The sweep's findings.


@dataclass(slots=True)
class Review:
    id: str
    decision: str
    withheld: str | None
    brake: str | None
    review_at: datetime | None
    warned_due: datetime | None
    obstacle: str | None
    owner_error: str | None
    active_until: datetime | None
    """With the activity of its tasks, which may be deleted before the VM is due."""
    would_sleep: bool | None
    """Whether only observe mode keeps it awake. None leaves that as it was, until it is used."""


_REVIEWED = f"""
UPDATE ebbtide.vms v SET decision = n.decision, withheld = n.withheld, brake = n.brake,
    review_at = n.review_at, warned_due = n.warned_due, active_until = n.active_until,
    obstacle = n.obstacle, owner_error = n.owner_error, would_sleep_at = CASE n.would_sleep
        WHEN true THEN {_NOW} WHEN false THEN NULL ELSE v.would_sleep_at END,
    looked_at = CASE WHEN n.obstacle IS NOT DISTINCT FROM v.obstacle THEN v.looked_at END,
    obstacle_brake = CASE WHEN n.obstacle IS NOT NULL THEN v.obstacle_brake END,
    obstacle_since = CASE WHEN n.obstacle IS NOT NULL THEN v.obstacle_since END
FROM json_to_recordset(:reviews) AS n(id text, decision text, withheld text, brake text,
    review_at timestamptz, warned_due timestamptz, obstacle text, active_until timestamptz,
    would_sleep boolean, owner_error text)
WHERE v.id = n.id
"""


async def note_reviews(tx: Transaction, reviews: Sequence[Review]) -> None:
    if reviews:
        await tx.run(_REVIEWED, reviews=as_json(reviews))


async def review_now(tx: Transaction, ids: Sequence[str]) -> None:
    """Takes the locks that are free."""
    free = await _update(
        tx, ids, f"review_at = {_NOW}", where=_unlocked("id = ANY(:ids)"), review=False
    )
    await review_when_unlocked(tx, [*{*ids} - {*free}])


async def review_later(tx: Transaction, id: str, wait: timedelta) -> None:
    """Takes the lock if it is free."""
    free = _unlocked("id = ANY(:ids)")
    await _update(tx, [id], f"review_at = {_NOW} + :wait", where=free, review=False, wait=wait)


async def review_when_unlocked(tx: Transaction, ids: Sequence[str]) -> None:
    """For rows that someone else has locked, so that their own `review_at` cannot be set."""
    if ids:
        await tx.run(
            "INSERT INTO ebbtide.deferred_signals (vm) SELECT id FROM ebbtide.vms"
            " WHERE id = ANY(:ids) EXCEPT SELECT vm FROM ebbtide.deferred_signals",
            ids=[*ids],
        )


async def lift_brake(db: Queries, brake: str, providers: str) -> None:
    """Has the sweep review the VMs that it held back, where `providers` is true of their own."""
    of_those = f"provider = ANY(ARRAY(SELECT name FROM ebbtide.providers WHERE {providers}))"
    await db.run(
        f"UPDATE ebbtide.vms SET review_at = {_NOW}, brake = NULL"
        f" WHERE {_unlocked(f'brake = :brake AND {of_those}')}",
        brake=brake,
    )


async def attach_hooks(tx: Transaction, hooks: Mapping[str, str]) -> None:
    if hooks:
        changes = f"hook = CAST(:hooks AS jsonb)->>id, hooked_at = {_NOW}"
        await _update(tx, hooks, changes, hooks=as_json(hooks), review=False)


async def drop_hooks(tx: Transaction, ids: Sequence[str]) -> None:
    await _update(tx, ids, "hook = NULL, hooked_at = NULL", review=False)


# Warnings.


@dataclass(slots=True)
class IssuedWarning:
    id: str
    due: datetime | None
    lead: timedelta | None
    stated_at: datetime
    reminder: bool


_WARNED = f"""
UPDATE ebbtide.vms v SET warned_due = w.due, warned_lead = w.lead, stated_at = w.stated_at,
    warned_at = CASE WHEN w.reminder THEN v.warned_at ELSE {_NOW} END,
    warning_taken_at = CASE WHEN w.reminder THEN v.warning_taken_at END, warning_error = NULL
FROM json_to_recordset(:warnings)
    AS w(id text, due timestamptz, lead interval, stated_at timestamptz, reminder boolean)
WHERE v.id = w.id
"""


@dataclass(slots=True)
class WarningOutcome:
    id: str
    channel: str
    issued_at: datetime
    error: str | None


_WARNING_SENT = f"""
UPDATE ebbtide.vms v SET warning_channel = o.channel, warning_error = o.error,
    warning_taken_at = CASE WHEN o.error IS NULL THEN {_NOW} END,
    review_at = CASE WHEN o.error IS NULL THEN {_NOW} ELSE review_at END
FROM json_to_recordset(:outcomes) AS o(id text, channel text, issued_at timestamptz, error text)
WHERE v.id = o.id AND v.warned_at <= o.issued_at AND v.warned_due IS NOT NULL AND v.{LIVE_VM}
    AND v.warning_taken_at IS NULL AND (o.error IS NULL OR v.warning_error IS NULL)
RETURNING v.id, v.provider, v.owner, o.channel, o.error
"""


async def note_warnings(tx: Transaction, warnings: Sequence[IssuedWarning]) -> None:
    await tx.run(_WARNED, warnings=as_json(warnings))


async def restate_warning(tx: Transaction, id: str, stated_at: datetime) -> None:
    await _update(tx, [id], "stated_at = :stated_at", stated_at=stated_at, review=False)


async def void_warning(tx: Transaction, id: str, issued_at: datetime) -> None:
    """Forgets a warning that was dropped unsent, unless a later one has been issued.

    If its cause (a hold, say) were gone before the next review, the sweep would otherwise wait for
    a message that never goes.
    """
    same = "warned_due IS NOT NULL AND warned_at <= :issued_at"
    await _update(tx, [id], "warned_due = NULL", where=same, issued_at=issued_at)


async def note_warnings_sent(tx: Transaction, outcomes: Sequence[WarningOutcome]) -> Sequence[Row]:
    """Returns what is news: a warning's first failure, and the first channel to take it."""
    if not outcomes:
        return ()
    tx.wake(Pass.SWEEP)
    return await tx.all(_WARNING_SENT, outcomes=as_json(outcomes))


# Calls to the provider, and what they showed.

# `power_calls` counts calls since the two states last agreed: any may have changed the machine.
_LEASE = f"""
UPDATE ebbtide.vms SET due_at = {_NOW} + :lease, fence = {NEW_FENCE},
    power_calls = power_calls + CAST(state <> desired AS int)
WHERE id = ANY({due_rows("vms", "id")}) RETURNING id
"""

_PIN = f"""
UPDATE ebbtide.vms v SET seen_at = {_NOW}, uid = coalesce(v.uid, p.uid)
FROM json_to_recordset(:pins) AS p(vm text, ref text, uid text)
WHERE v.id = p.vm AND v.ref = p.ref AND {_unlocked("id = ANY(:ids)")}
"""

_TYPED = f"""
UPDATE ebbtide.vms v SET machine_type = t.type, type_price = t.price
FROM json_to_recordset(:types) AS t(vm text, type text, price float8)
WHERE v.id = t.vm AND {_unlocked("id = ANY(:ids)")}
"""


@dataclass(slots=True)
class PowerChange:
    id: str
    state: str
    desired: str
    error: str | None = None
    again_in: timedelta | None = None
    uid: str | None = None
    shown: bool | None = None
    """Whether the provider has the machine. None if the call did not tell."""
    at_rest: bool = False
    """It is running or asleep, and not on its way."""
    restarts: bool = False
    """The sleep timer starts again."""
    sleep_began_at: datetime | None = None
    sleeps_undone: int = 0
    undone_by: str | None = None
    may_rebind: bool = False
    sleep_refusal: str | None = None


_FALLS_ASLEEP = "c.state = 'sleeping' AND v.state <> 'sleeping'"
_AS_IDLE = (
    f"""((v.state, v.desired, v.power_actor) = ('running', 'sleeping', '{SYSTEM}')) IS TRUE"""
)

_POWER_CHANGED = f"""
UPDATE ebbtide.vms v SET state = c.state, desired = c.desired, power_error = c.error,
    fence = NULL, due_at = {_NOW} + c.again_in, uid = coalesce(v.uid, c.uid),
    may_rebind = c.may_rebind,
    sleep_refusal = CASE WHEN c.state <> 'sleeping'
                         THEN coalesce(c.sleep_refusal, v.sleep_refusal) END,
    power_actor = CASE WHEN v.state = v.desired AND c.state <> v.state THEN 'outside'
                       ELSE power_actor END,
    power_calls = CASE WHEN c.at_rest THEN 0 ELSE power_calls END,
    seen_at = CASE WHEN c.shown THEN {_NOW} ELSE seen_at END,
    missing_since = CASE c.shown WHEN true THEN NULL WHEN false THEN coalesce(missing_since, {_NOW})
                    ELSE missing_since END,
    state_since = CASE WHEN c.state = v.state THEN state_since ELSE {_NOW} END,
    review_at = CASE WHEN (c.state, c.desired) = (v.state, v.desired)
                          AND c.shown IS DISTINCT FROM (missing_since IS NOT NULL)
                     THEN review_at ELSE {_NOW} END,
    awake_until = greatest(awake_until, CASE WHEN c.restarts THEN {_NOW} END),
    agent_due_at = CASE WHEN c.restarts AND agent_due_at IS NOT NULL AND v.state <> 'running'
                        THEN greatest(agent_due_at, {_NOW} + :agent_restart) ELSE agent_due_at END,
    boot_until = CASE WHEN c.restarts AND v.state = 'waking' AND boot_until > v.state_since
                      THEN {_NOW} + :boot ELSE boot_until END,
    slept_at = CASE WHEN {_FALLS_ASLEEP}
        THEN coalesce(CASE WHEN {_AS_IDLE} THEN c.sleep_began_at END, {_NOW}) ELSE slept_at END,
    slept_idle = CASE WHEN {_FALLS_ASLEEP} THEN {_AS_IDLE} ELSE slept_idle END,
    woke_at = CASE c.state WHEN 'sleeping' THEN NULL WHEN 'waking' THEN woke_at
        ELSE coalesce(woke_at, {_NOW}) END,
    sleep_began_at = c.sleep_began_at, sleeps_undone = c.sleeps_undone,
    undone_at = CASE WHEN c.sleeps_undone > v.sleeps_undone THEN {_NOW} ELSE undone_at END,
    undone_by = CASE WHEN c.sleeps_undone > v.sleeps_undone THEN c.undone_by ELSE v.undone_by END
FROM json_to_recordset(:changes) AS c(id text, state text, desired text, error text,
    again_in interval, uid text, shown boolean, at_rest boolean, restarts boolean,
    sleep_began_at timestamptz, sleeps_undone int, undone_by text, may_rebind boolean,
    sleep_refusal text)
WHERE v.id = c.id
"""


@dataclass(slots=True)
class LastLook:
    id: str
    at: datetime
    obstacle: str | None = None
    brake: str | None = None


# Lifting a machine's protection grants a full lead time, as the end of a hold does.
_LOOKED = f"""
UPDATE ebbtide.vms v SET wants_last_look = false, looked_at = l.at, review_at = {_NOW},
    obstacle = l.obstacle, obstacle_brake = l.brake,
    obstacle_since = CASE WHEN l.obstacle IS NOT NULL THEN coalesce(obstacle_since, l.at) END,
    lead_from = CASE WHEN obstacle_brake = 'protected' AND l.brake IS DISTINCT FROM obstacle_brake
                     THEN {_NOW} ELSE lead_from END
FROM json_to_recordset(:looks) AS l(id text, at timestamptz, obstacle text, brake text)
WHERE v.id = l.id
"""


async def order_sleep(tx: Transaction, ids: Sequence[str], actor: str) -> None:
    changes = f"desired = 'sleeping', power_actor = :actor, sleep_began_at = NULL, {_CALL_SOON}"
    if await _update(tx, ids, changes, where="desired = 'running'", review=False, actor=actor):
        tx.wake(Pass.POWER)
    _end_debounce(tx, ids)


async def order_last_look(tx: Transaction, ids: Sequence[str]) -> None:
    if await _update(tx, ids, f"wants_last_look = true, {_CALL_SOON}", review=False):
        tx.wake(Pass.POWER)


async def ask_for_a_look(tx: Transaction, ids: Sequence[str]) -> None:
    """Takes the locks that are free."""
    idle = _unlocked("id = ANY(:ids) AND fence IS NULL")
    if await _update(tx, ids, f"due_at = least(due_at, {_NOW})", where=idle, review=False):
        tx.wake(Pass.POWER)


async def forget_undone_sleeps(tx: Transaction, ids: Sequence[str]) -> None:
    await _update(tx, ids, "sleeps_undone = 0", where="sleeps_undone > 0")


async def lease_calls(tx: Transaction, room: Room, lease: timedelta) -> list[str]:
    """Takes the locks that are free."""
    return await tx.column(_LEASE, room=encode(room), lease=lease)


async def pin(tx: Transaction, pins: Sequence[Mapping[str, str | None]]) -> None:
    """Notes that each `vm` was listed under `ref`, with `uid`. Takes the locks that are free."""
    await tx.run(_PIN, pins=as_json(pins), ids=[pin["vm"] for pin in pins])


async def note_types(tx: Transaction, types: Sequence[Mapping[str, Any]]) -> None:
    """Notes each `vm`'s machine `type`, and its `price`. Takes the locks that are free."""
    if types:
        await tx.run(_TYPED, types=as_json(types), ids=[typed["vm"] for typed in types])


async def note_power(tx: Transaction, changes: Sequence[PowerChange]) -> None:
    await tx.run(_POWER_CHANGED, changes=as_json(changes), agent_restart=_AGENT_RESTART, boot=BOOT)
    tx.wake(Pass.SWEEP)
    _end_debounce(tx, [change.id for change in changes if change.state == State.SLEEPING])
    tx.announce(subject(change.id) for change in changes if change.state == State.RUNNING)


async def note_last_looks(tx: Transaction, looks: Sequence[LastLook]) -> None:
    if looks:
        await tx.run(_LOOKED, looks=as_json(looks))
        tx.wake(Pass.SWEEP)


# The end.


async def begin_recycling(tx: Transaction, ids: Sequence[str]) -> list[str]:
    """From here on, `desired` keeps whether the machine was last known to be asleep."""
    claimed = await _update(
        tx,
        ids,
        f"state = 'recycling', state_since = {_NOW}, decision = 'already_recycled',"
        " desired = CASE state WHEN 'sleeping' THEN state ELSE 'running' END,"
        " review_at = NULL, withheld = NULL, brake = NULL, due_at = NULL, fence = NULL,"
        f" missing_since = NULL, hook = NULL, owner_error = NULL, {_NO_OBSTACLE}",
        review=False,
    )
    _end_debounce(tx, claimed)
    tx.announce(map(subject, claimed))
    return claimed


async def finish_recycling(tx: Transaction, ids: Sequence[str], leaked: Sequence[str]) -> None:
    await tx.run(
        "UPDATE ebbtide.vms SET state = 'recycled', is_recycled = true, executor = NULL,"
        f" leaked = id = ANY(:leaked), state_since = {_NOW} WHERE id = ANY(:ids)",
        ids=[*ids],
        leaked=[*leaked],
    )
    _end_debounce(tx, ids)


async def note_uids(tx: Transaction, uids: Mapping[str, str]) -> None:
    if uids:
        await tx.run(
            "UPDATE ebbtide.vms SET uid = coalesce(uid, CAST(:uids AS jsonb)->>id)"
            " WHERE id = ANY(:ids)",
            uids=as_json(uids),
            ids=[*uids],
        )


async def set_leaked(tx: Transaction, ids: Sequence[str], leaked: bool) -> None:
    if ids:
        query = "UPDATE ebbtide.vms SET leaked = :leaked WHERE id = ANY(:ids)"
        await tx.run(query, ids=[*ids], leaked=leaked)


async def disown(tx: Transaction, id: str) -> None:
    """Of a recycled VM. Its machine is left alone, and the row stays so that its id does."""
    query = "UPDATE ebbtide.vms SET leaked = false, origin = 'forgotten' WHERE id = :id"
    await tx.run(query, id=id)
