"""How a live task moves on. The rules are in db/functions/transitions.sql."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from app.core.errors import NotFound
from app.core.pass_kinds import Pass
from app.db.database import Queries, Row, Transaction, as_array, as_json
from app.events.log import SYSTEM

TerminalState = Literal["succeeded", "failed", "cancelled", "expired"]

MAX_RESULT_BYTES = 2**20


@dataclass(slots=True)
class Ending:
    task: str
    state: TerminalState
    reason: str | None = None
    """A word for programs, or what the executor or operator said."""
    detail: str | None = None
    result: Any = None
    result_truncated: bool = False
    stopped: bool = False
    """No run of it can be going on."""


@dataclass(slots=True)
class SignOfLife:
    task: str
    running: bool = True
    progress: Any = None
    heartbeat: bool = False
    """It was sent unasked, unlike the answer to a delivery."""


async def lock(tx: Transaction, ids: Sequence[str]) -> None:
    """Anything that writes several tasks, or their outbox rows, starts here."""
    await tx.run(
        """
        SELECT count(*) FROM (
            SELECT FROM ebbtide.tasks WHERE id = ANY(CAST(:ids AS uuid[]))
            ORDER BY id FOR NO KEY UPDATE
        ) locked
        """,
        ids=as_array(ids),
    )


async def end(tx: Transaction, endings: Sequence[Ending], actor: str = SYSTEM) -> list[str]:
    """Returns the tasks that were still live."""
    call = "end_tasks(CAST(:batch AS jsonb), :actor)"
    return await _move_on(tx, call, endings, actor=actor)


async def hear(tx: Transaction, signs: Sequence[SignOfLife]) -> list[str]:
    """Returns the tasks that were still live."""
    return await _move_on(tx, "hear(CAST(:batch AS jsonb))", signs)


async def _move_on(
    tx: Transaction, call: str, batch: Sequence[Ending | SignOfLife], **params: str
) -> list[str]:
    if not batch:
        return []
    await lock(tx, [each.task for each in batch])
    query = f"SELECT to_json(live), wake FROM ebbtide.{call}"
    live, wake = await tx.one(query, batch=as_json(batch), **params)
    tx.wake(*map(Pass, wake or ()))
    tx.announce(live or ())
    return live or []


def unknown_task(id: str) -> NotFound:
    return NotFound(f"there is no task {id}; see `ebbtide task list`")


async def find(db: Queries, id: str) -> Row:
    task = await db.first(
        "SELECT id, state, ended_at, secret_names, retried_as FROM ebbtide.tasks WHERE id = :id",
        id=id,
    )
    if task is None:
        raise unknown_task(id)
    return task


def expiry(task: str, may_have_arrived: bool, last_error: str | None) -> Ending:
    reason = "delivery_unconfirmed" if may_have_arrived else "undelivered"
    return Ending(task, "expired", reason, last_error)
