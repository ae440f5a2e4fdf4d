"""What callers can do to tasks."""

from collections.abc import Mapping

from app.core.answers import Answer, already, done
from app.core.errors import Conflict, Invalid
from app.core.pass_kinds import Pass
from app.db.database import Transaction
from app.events.log import EXECUTOR, Event, emit
from app.hub import Hub
from app.tasks import secrets, submit, transitions
from app.tasks.submit import Submission
from app.tasks.transitions import Ending

_AGAIN = """
SELECT CAST(jsonb_build_object(
    'ttl', round(extract(epoch FROM ttl) * 1000) || 'ms',
    'timeout', round(extract(epoch FROM timeout) * 1000) || 'ms'
) || (
    SELECT jsonb_object_agg(key, value) FROM jsonb_each(to_jsonb(t))
    WHERE key = ANY(ebbtide.task_fields())
        AND key NOT IN ('ttl', 'timeout', 'idempotency_key', 'not_before')
) AS text) FROM ebbtide.tasks t WHERE id = :id
"""

# Not the task's own lock, which would come before its VM's.
_ONE_RETRY_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtextextended(:key, 0))"

_DELETE = """
WITH deleted AS (DELETE FROM ebbtide.tasks WHERE id = :id RETURNING id, vm, recycle_vm_on)
INSERT INTO ebbtide.hooks (task, vm, trigger)
SELECT id, vm, 'deleted' FROM deleted WHERE vm IS NOT NULL AND 'deleted' = ANY(recycle_vm_on)
ON CONFLICT DO NOTHING RETURNING vm
"""


class Retried(Answer):
    id: str
    state: str


async def cancel(hub: Hub, id: str, reason: str | None, actor: str) -> Answer:
    """The executor learns of it at its next heartbeat."""
    ending = Ending(id, "cancelled", reason or f"cancelled by {actor}", stopped=actor == EXECUTOR)
    async with hub.db.transaction() as tx:
        if await transitions.end(tx, [ending], actor):
            return done(f"Cancelled {id}.")
        if (task := await transitions.find(tx, id)).state != "cancelled":
            raise Conflict(f"task {id} has already ended: {task.state}")
    return already(f"{id} was already cancelled.")


async def retry(hub: Hub, id: str, actor: str, given: Mapping[str, str] | None = None) -> Retried:
    """Makes a new task like one that has ended, once. `given` is its secrets."""
    sealed = secrets.seal(hub.cipher, given)
    async with hub.db.transaction() as tx:
        await tx.run(_ONE_RETRY_AT_A_TIME, key=f"ebbtide retry {id}")
        if not (task := await transitions.find(tx, id)).ended_at:
            raise Conflict(f"task {id} is still {task.state}; cancel it before you retry it")
        if task.retried_as:
            return await _earlier_retry(tx, id, task.retried_as)
        if missing := sorted({*(task.secret_names or ())}.difference(given or ())):
            raise Invalid(
                f"secrets: task {id} had {', '.join(missing)}, which were erased when it ended; "
                "give them again with the retry, through the API or `ebbtide task retry --secret`"
            )
        if (again := await tx.value(_AGAIN, id=id)) is None:
            raise transitions.unknown_task(id)
        copy = Submission(again.encode(), [{"by": actor} | sealed])
        ((new, *_),) = await submit.store(tx, [copy])
        await tx.run("UPDATE ebbtide.tasks SET retry_of = :id WHERE id = :new", id=id, new=new)
        await tx.run("UPDATE ebbtide.tasks SET retried_as = :new WHERE id = :id", id=id, new=new)
        await emit(tx, Event("task.retried", {"as": new}, task=id, actor=actor))
        tx.wake(Pass.DELIVER)
    return Retried(id=new, state="queued", outcome="done", message=f"Retried {id} as {new}.")


async def _earlier_retry(tx: Transaction, id: str, retry: str) -> Retried:
    if not (state := await tx.value("SELECT state FROM ebbtide.tasks WHERE id = :id", id=retry)):
        raise Conflict(f"task {id} has had its retry, {retry}, which was deleted; submit it anew")
    message = f"{id} was already retried, as {retry} ({state}). Nothing new was started."
    return Retried(id=retry, state=state, outcome="already", message=message)


async def delete(hub: Hub, id: str, actor: str) -> None:
    """A live task is cancelled first, so that it too ends with a reason."""
    async with hub.db.transaction() as tx:
        await transitions.lock(tx, [id])
        await transitions.find(tx, id)
        await transitions.end(tx, [Ending(id, "cancelled", "deleted")], actor)
        if await tx.all(_DELETE, id=id):
            tx.wake(Pass.SWEEP)
        tx.announce([id])
        await emit(tx, Event("task.deleted", task=id, actor=actor))
