"""Finds the tasks that nothing else would move on, and redelivers or ends them.

Every live task has a `check_at`, so a pass reads only those that may need it. It locks them, reads
them again and decides: of two racing sweeps one gets each task, and a task that ended stays so.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

import structlog

from app.core.durations import format_duration, roughly
from app.core.errors import Invalid
from app.core.lanes import LaneKind
from app.core.metrics import ORPHANS_DISCOVERED
from app.core.pass_kinds import Counts, Pass
from app.db.database import as_array, as_json
from app.db.schema import ALL_LIVE_TASKS, LIVE_TASK
from app.events.log import Event, emit
from app.hub import Hub
from app.passes import failures
from app.passes.slots import Slot
from app.tasks import transitions
from app.tasks.targets import read_destination
from app.tasks.transitions import Ending
from app.vms import outage

RESCUES = 3
BATCH = 1000
BATCH_BYTES = 4 * 2**20

log = structlog.get_logger()

_DUE = f"{ALL_LIVE_TASKS} AND check_at <= ebbtide.now()"

# Sizes as stored, which cost nothing to read.
_NEXT_BATCH = f"""
SELECT id FROM (
    SELECT id, sum(size) OVER (ORDER BY check_at, id) - size AS ahead FROM (
        SELECT id, check_at,
            pg_column_size(prompt) + pg_column_size(model_params) + pg_column_size(metadata) AS size
        FROM ebbtide.tasks WHERE {_DUE} ORDER BY check_at LIMIT {BATCH}
        FOR NO KEY UPDATE SKIP LOCKED
    ) due
) sized WHERE ahead < {BATCH_BYTES}
"""

_LOCK = f"""
SELECT id FROM ebbtide.tasks
WHERE id = ANY(CAST(:ids AS uuid[])) AND {LIVE_TASK} AND check_at <= ebbtide.now()
FOR NO KEY UPDATE SKIP LOCKED
"""

_SET_ASIDE = f"""
UPDATE ebbtide.tasks SET check_at = ebbtide.now() + '{failures.SET_ASIDE_SECONDS} s' WHERE id = :id
"""

_READ = """
SELECT t.id, t.state, t.created_at, t.ttl, t.timeout, t.rescues, ebbtide.now() AS now,
    coalesce(t.accepted_at, t.created_at) AS accepted_at, t.heard_at, t.rescued_at,
    CASE WHEN o.task IS NULL THEN CASE WHEN t.order_key IS NULL AND t.not_before IS NULL
        THEN t.created_at END WHEN o.due_at IS NOT NULL THEN o.queued_at END AS turn_at,
    o.task IS NOT NULL AS in_outbox, o.may_have_arrived OR o.fence IS NOT NULL AS may_have_arrived,
    coalesce(o.last_error, (SELECT last_error FROM ebbtide.breakers WHERE lane = o.lane)) AS error,
    (SELECT * FROM ebbtide.destination(t.target, t.vm)) AS destination
FROM ebbtide.tasks t LEFT JOIN ebbtide.outbox o ON o.task = t.id WHERE t.id = ANY(:ids)
"""

_APPLY = f"""
WITH checked AS (
    UPDATE ebbtide.tasks t SET check_at = c.check_at,
        rescues = rescues + CAST(c.orphan IS NOT DISTINCT FROM 'silent' AS int),
        rescued_at = CASE c.orphan WHEN 'silent' THEN ebbtide.now() ELSE rescued_at END
    FROM json_to_recordset(:checks) AS c(task uuid, check_at timestamptz, orphan text)
    WHERE t.id = c.task
    RETURNING t.id, c.orphan, ebbtide.lane(target, vm) AS lane, tenant, priority, created_at,
        CASE WHEN c.orphan IS NOT NULL THEN ebbtide.weight(prompt, model_params, metadata,
            (SELECT bytes FROM ebbtide.agents WHERE name = agent)) END AS weight
), in_line AS (
    -- Its turn may have come before it had an outbox row.
    UPDATE ebbtide.turns SET check_at = greatest(place, ebbtide.now())
    WHERE task = ANY(ARRAY(SELECT id FROM checked WHERE orphan = 'unsent')) RETURNING task
)
INSERT INTO ebbtide.outbox (task, lane, weight, orphan, tenant, priority, queued_at, due_at)
SELECT id, CASE orphan WHEN 'silent' THEN {LaneKind.RESCUE.sql("lane")} ELSE lane END,
    weight, orphan, coalesce(tenant, ''), priority, created_at,
    CASE WHEN id NOT IN (SELECT task FROM in_line) THEN ebbtide.ready() END
FROM checked WHERE orphan IS NOT NULL
ON CONFLICT (task) DO UPDATE SET lane = excluded.lane, orphan = excluded.orphan,
    due_at = CASE WHEN outbox.fence IS NULL THEN excluded.due_at ELSE outbox.due_at END
"""


@dataclass(slots=True)
class LiveTask:
    id: str
    state: str
    created_at: datetime
    ttl: timedelta
    timeout: timedelta
    rescues: int
    now: datetime
    accepted_at: datetime
    heard_at: datetime | None
    rescued_at: datetime | None
    turn_at: datetime | None
    """When its `ttl` started. None while it waits for its turn."""
    in_outbox: bool
    may_have_arrived: bool | None
    error: str | None
    destination: str | None


@dataclass(slots=True)
class Check:
    task: str
    check_at: datetime
    orphan: str | None = None
    """`unsent` or `silent`, if the task is to be delivered now."""


async def recover_orphans(hub: Hub, slot: Slot) -> Counts:
    counts: Counts = Counter()
    while not await slot.should_leave():
        async with hub.db.transaction() as tx:
            ids = await tx.column(_NEXT_BATCH)
        if not ids:
            break
        counts += await failures.in_halves(
            partial(_check, hub), ids, lambda id: hub.db.run(_SET_ASIDE, id=id)
        )
    return counts


async def _check(hub: Hub, ids: Sequence[str]) -> Counts:
    async with hub.db.transaction() as tx:
        locked = await tx.column(_LOCK, ids=as_array(ids))
        grace_ends = await outage.grace_ends_at(tx, hub.settings)
        tasks = await tx.records(LiveTask, _READ, ids=locked)
        verdicts = [judge(task, hub, grace_ends) for task in tasks]
        checks = [v for v in verdicts if isinstance(v, Check)]
        endings = [v for v in verdicts if isinstance(v, Ending)]
        orphans = [check for check in checks if check.orphan]
        await tx.run(_APPLY, checks=as_json(checks))
        await transitions.end(tx, endings)
        await emit(tx, *(Event("task.orphaned", {"kind": o.orphan}, task=o.task) for o in orphans))
        if orphans:
            tx.wake(Pass.DELIVER)

    ORPHANS_DISCOVERED.inc(len(orphans))
    for orphan in orphans:
        log.info("orphan_discovered", task_id=orphan.task, kind=orphan.orphan)
    for ending in endings:
        log.info("task_ended", task_id=ending.task, state=ending.state, reason=ending.reason)
    reasons = Counter(str(ending.reason) for ending in endings)
    return Counter(checked=len(locked), discovered=len(orphans)) + reasons


def judge(task: LiveTask, hub: Hub, grace_ends: datetime | None) -> Check | Ending:
    settings = hub.settings
    if task.state == "queued":
        return _judge_queued(task, settings.orphan_grace)
    patience = settings.heartbeat_timeout
    if task.destination:
        # If its target cannot be read, the redelivery fails with that error.
        with suppress(Invalid):
            patience = read_destination(task.destination, hub.cipher).patience(settings)
    return _judge_accepted(task, patience, grace_ends)


def _judge_queued(task: LiveTask, grace: timedelta) -> Check | Ending:
    age = task.now - task.created_at
    expires_at = task.turn_at + task.ttl if task.turn_at else task.now + max(grace, age)
    if task.now >= expires_at:
        return transitions.expiry(task.id, bool(task.may_have_arrived), task.error)
    if not task.in_outbox and age < grace:
        return Check(task.id, min(expires_at, task.created_at + grace))
    # Checks thin out with age, so that a long backlog is not read over and over.
    again = min(expires_at, task.now + max(grace, age))
    return Check(task.id, again, None if task.in_outbox else "unsent")


def _judge_accepted(
    task: LiveTask, patience: timedelta | None, grace_ends: datetime | None
) -> Check | Ending:
    times_out_at = task.accepted_at + task.timeout
    if task.now >= times_out_at:
        detail = f"it had not ended {format_duration(task.timeout)} after it was accepted"
        return Ending(task.id, "failed", "timeout", detail)
    if patience is None:
        return Check(task.id, times_out_at)

    heard_at = task.heard_at or task.accepted_at
    silent_at = max(heard_at, task.rescued_at or heard_at) + patience
    if task.now < silent_at or grace_ends:
        return Check(task.id, min(times_out_at, max(silent_at, grace_ends or silent_at)))
    if task.rescues >= RESCUES:
        detail = f"no sign of life for {roughly(task.now - heard_at)}, through {RESCUES} rescues"
        return Ending(task.id, "failed", "executor_lost", detail, stopped=True)
    return Check(task.id, min(times_out_at, task.now + patience), "silent")
