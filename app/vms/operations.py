"""What an operator can do to one VM, short of recycling it. Each is audited with its actor."""

from datetime import timedelta

from app.core.database import Transaction, as_json
from app.core.errors import Conflict
from app.core.hub import Hub
from app.core.passes import Pass
from app.core.schema import LIVE_TASK
from app.events.log import emit, vm_event
from app.vms import debounce, signals
from app.vms.debounce import Signal
from app.vms.registry import lock_live, lock_one

# A call in flight keeps its lease, and its settling finds the new wish.
_ORDER_SLEEP = """
UPDATE ebbtide.vms SET desired = 'sleeping', power_actor = :actor,
    due_at = CASE WHEN fence IS NULL THEN ebbtide.now() ELSE due_at END
WHERE id = ANY(:ids) AND desired = 'running'
"""


async def order_sleep(tx: Transaction, ids: list[str], actor: str) -> None:
    """The caller holds these VMs' locks."""
    if ids:
        await tx.run(_ORDER_SLEEP, ids=ids, actor=actor)
        tx.wake(Pass.POWER)


async def sleep(hub: Hub, id: str, actor: str) -> None:
    async with hub.db.transaction() as tx:
        vm = await lock_live(tx, id)
        if await tx.value("SELECT 1 FROM ebbtide.tasks WHERE vm = :id AND state = 'queued'", id=id):
            raise Conflict(f"VM {id!r} has a queued task, which keeps it awake; cancel that first")
        await order_sleep(tx, [id], actor)
        await emit(tx, vm_event("vm.sleep_requested", vm, actor))
    await debounce.bury(hub.redis, [id])


async def wake(hub: Hub, id: str, actor: str) -> None:
    refused = await signals.record(
        hub, Signal.KEEP_AWAKE, [id], actor, debounced=False, reported=False
    )
    refused.raise_for_one()
    async with hub.db.transaction() as tx:
        await emit(tx, vm_event("vm.wake_requested", await lock_live(tx, id), actor))


async def hold(tx: Transaction, id: str, reason: str, lasts: timedelta | None, actor: str) -> None:
    vm = await lock_live(tx, id)
    until = await tx.value(
        """
        UPDATE ebbtide.vms SET hold_reason = :reason, hold_by = :actor, review_at = ebbtide.now(),
            hold_until = ebbtide.now() + CAST(:lasts AS interval)
        WHERE id = :id RETURNING hold_until
        """,
        id=id,
        reason=reason,
        lasts=lasts,
        actor=actor,
    )
    await emit(tx, vm_event("vm.held", vm, actor, reason=reason, until=until))
    tx.wake(Pass.SWEEP)


async def release(tx: Transaction, id: str, actor: str) -> None:
    """Ends the hold now. As at the end of any hold, a full lead time follows."""
    vm = await lock_live(tx, id)
    if await tx.value(
        """
        UPDATE ebbtide.vms SET hold_reason = NULL, hold_by = NULL, review_at = ebbtide.now(),
            hold_until = least(hold_until, ebbtide.now())
        WHERE id = :id AND hold_reason IS NOT NULL RETURNING id
        """,
        id=id,
    ):
        await emit(tx, vm_event("vm.released", vm, actor))
        tx.wake(Pass.SWEEP)


async def stop_expecting_agent(tx: Transaction, id: str, actor: str) -> None:
    """For a VM whose agent was removed on purpose. Its silence so far counts as activity."""
    vm = await lock_live(tx, id)
    await tx.run("SELECT ebbtide.signal(ARRAY[:id], true, 'its agent was removed', NULL)", id=id)
    await tx.run(
        "UPDATE ebbtide.vms SET agent_status = NULL, agent_due_at = NULL, review_at = ebbtide.now()"
        " WHERE id = :id",
        id=id,
    )
    await emit(tx, vm_event("vm.agent_removed", vm, actor))
    tx.wake(Pass.SWEEP, Pass.POWER)


async def move_executor(tx: Transaction, id: str, url: str, actor: str) -> None:
    """Some VMs come back from sleep at a new address."""
    vm = await lock_live(tx, id)
    executor = await tx.value("SELECT executor FROM ebbtide.vms WHERE id = :id", id=id)
    if not executor:
        raise Conflict(f"VM {id!r} has no executor to move: register it with one, and its secret")
    if executor["url"] != url:
        moved = as_json(executor | {"url": url})
        await tx.run("UPDATE ebbtide.vms SET executor = :moved WHERE id = :id", id=id, moved=moved)
        await emit(tx, vm_event("vm.executor_moved", vm, actor, url=url))
    await tx.run("DELETE FROM ebbtide.breakers WHERE lane = 'vm:' || :id", id=id)
    tx.wake(Pass.DELIVER)


async def forget(tx: Transaction, id: str, actor: str) -> None:
    """Stops managing a VM and leaves the machine as it is. Of a leaked VM, forgets the leak."""
    vm = await lock_one(tx, id)
    if vm.state == "recycling":
        raise Conflict(f"VM {id!r} is being recycled; end that with `vm recycle --force`")
    if vm.state == "recycled":  # The row stays, so that its id is never reused.
        await tx.run(
            "UPDATE ebbtide.vms SET leaked = false, origin = 'forgotten' WHERE id = :id", id=id
        )
    elif await tx.value(f"SELECT 1 FROM ebbtide.tasks WHERE vm = :id AND {LIVE_TASK}", id=id):
        raise Conflict(f"VM {id!r} has live tasks; cancel them or let them end first")
    else:
        await tx.run("DELETE FROM ebbtide.vms WHERE id = :id", id=id)
        await tx.run("DELETE FROM ebbtide.hooks WHERE vm = :id", id=id)
    await emit(tx, vm_event("vm.forgotten", vm, actor))
