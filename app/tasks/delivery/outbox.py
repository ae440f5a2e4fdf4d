"""The outbox's SQL: one row for each task that still has to be handed over."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from app.core.pass_kinds import Pass
from app.db.database import Queries, Transaction, as_array, as_json
from app.passes import breakers
from app.passes.queues import Room, encode
from app.tasks.delivery.request import Delivery
from app.tasks.targets import NO_ADDRESS

Acceptance: TypeAlias = tuple[str, int, int, int]
"""A task, its fence, the attempts made, and the milliseconds it may be silent (0 for no limit)."""

_CLAIM = "SELECT * FROM ebbtide.claim_tasks(CAST(:room AS jsonb), :probes, :lease)"

_ACCEPT = """
SELECT to_json(ebbtide.accept_tasks(CAST(:tasks AS uuid[]), CAST(:fences AS int8[]),
    CAST(:attempts AS int[]), CAST(:patience AS int8[])))
"""

_DEFER = """
UPDATE ebbtide.outbox o SET due_at = ebbtide.now() + d.wait, fence = NULL,
    waiting_on = d.waiting_on, last_error = coalesce(d.error, o.last_error),
    attempts = o.attempts - CAST(d.error IS NULL AS int),
    may_have_arrived = o.may_have_arrived OR d.may_have_arrived
FROM json_to_recordset(:rows) AS d(
    task uuid, fence bigint, wait interval, waiting_on text, error text, may_have_arrived boolean)
WHERE o.task = d.task AND o.fence = d.fence RETURNING o.task
"""

_RENEW = """
UPDATE ebbtide.outbox SET due_at = ebbtide.now() + :lease WHERE task = ANY(ARRAY(
    SELECT task FROM ebbtide.outbox WHERE fence = ANY(CAST(:fences AS int8[]))
    FOR NO KEY UPDATE SKIP LOCKED
))
"""

_STILL_OURS = """
SELECT o.task FROM ebbtide.outbox o JOIN json_to_recordset(:rows) AS r(task uuid, fence bigint)
    ON o.task = r.task AND o.fence = r.fence
FOR UPDATE OF o
"""

# Also those being delivered, so that we wait for a worker that is about to say "asleep" of one.
_LOCK_QUEUED = """
SELECT id FROM ebbtide.tasks t WHERE vm = ANY(:vms) AND ended_at IS NULL
    AND (SELECT due_at > ebbtide.ready() FROM ebbtide.outbox WHERE task = t.id)
ORDER BY id FOR NO KEY UPDATE
"""

_HURRY = f"""
UPDATE ebbtide.outbox o SET due_at = ebbtide.ready()
WHERE task = ANY(CAST(:tasks AS uuid[])) AND waiting_on = 'vm' AND fence IS NULL AND (
    SELECT v.state = 'running' AND v.desired = 'running' AND NOT {NO_ADDRESS}
    FROM ebbtide.tasks t JOIN ebbtide.vms v ON v.id = t.vm WHERE t.id = o.task
) RETURNING task
"""


async def take_turns(db: Queries, patience: timedelta | None) -> float | None:
    """Lets in the tasks whose turn has come, and returns the seconds until that is needed again."""
    wait: float | None = await db.value("SELECT ebbtide.take_turns(:patience)", patience=patience)
    return wait


async def claim(db: Queries, room: Room, lease: timedelta) -> list[Delivery]:
    room, probes = await breakers.admit(db, room, lease)
    claimed = await db.records(Delivery, _CLAIM, room=encode(room), probes=probes, lease=lease)
    if unused := set(probes).difference(item.lane for item in claimed):  # Its target is full.
        await breakers.probe_soon(db, *unused)
    return claimed


async def renew(db: Queries, fences: Iterable[int], lease: timedelta) -> None:
    await db.run(_RENEW, fences=as_array([*fences]), lease=lease)


async def _fenced(tx: Transaction, sql: str, rows: Sequence[dict[str, Any]]) -> list[str]:
    return await tx.column(sql, rows=as_json(rows)) if rows else []


async def accept(db: Queries, rows: Sequence[Acceptance]) -> list[str]:
    """This and the next two return the tasks whose fence still stood."""
    if not rows:
        return []
    tasks, fences, attempts, patience = map(as_array, zip(*sorted(rows), strict=True))
    ours: list[str] = await db.value(
        _ACCEPT, tasks=tasks, fences=fences, attempts=attempts, patience=patience
    )
    return ours


async def defer(tx: Transaction, rows: Sequence[dict[str, Any]]) -> list[str]:
    return await _fenced(tx, _DEFER, rows)


async def still_ours(tx: Transaction, rows: Sequence[dict[str, Any]]) -> list[str]:
    return await _fenced(tx, _STILL_OURS, rows)


async def note_awake(tx: Transaction, vms: list[str]) -> None:
    if vms:
        await hurry(tx, await tx.column(_LOCK_QUEUED, vms=vms))


async def hurry(tx: Transaction, tasks: Sequence[str]) -> None:
    """Those of these locked tasks that wait for a VM which is awake go back to their places."""
    if tasks and await tx.all(_HURRY, tasks=as_array(tasks)):
        tx.wake(Pass.DELIVER)
