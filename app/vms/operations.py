"""What an operator can do to one VM, short of recycling it. Each is audited with its actor."""

from datetime import timedelta

from app.core.answers import Answer, already, done
from app.core.durations import format_duration
from app.core.errors import Conflict
from app.core.lanes import LaneKind
from app.core.pass_kinds import Pass
from app.db.database import Transaction
from app.db.schema import LIVE_TASK_OF_VM, USES_ITS_VM
from app.events.log import emit, vm_event
from app.hub import Hub
from app.passes import breakers
from app.vms import signals, state
from app.vms.debounce import Signal
from app.vms.state import State, lock_live, lock_one

_HOLD = """
SELECT CASE WHEN coalesce(hold_until > ebbtide.now(), true) THEN hold_reason END,
    hold_by, hold_until, ebbtide.now() + CAST(:lasts AS interval) AS wanted
FROM ebbtide.vms WHERE id = :id
"""

_POWER = f"SELECT {state.SHOWN} AS state, desired FROM ebbtide.vms WHERE id = :id"

_EXECUTOR = "SELECT executor, executor_moved_to FROM ebbtide.vms WHERE id = :id"

# Locked, so that no worker sends a delete from here on.
_BETWEEN_DELETES = """
SELECT 1 FROM ebbtide.recycles WHERE vm = :id AND stage = 'delete' AND fence IS NULL FOR UPDATE
"""


async def sleep(hub: Hub, id: str, actor: str, *, force: bool = False) -> Answer:
    async with hub.db.transaction() as tx:
        vm = await lock_live(tx, id)
        if not force and await _has_live_tasks(tx, id):
            raise Conflict(
                f"VM {id!r} has a live task, which a sleep would freeze or interrupt; "
                "let it end, cancel it, or force the sleep"
            )
        was = await tx.one(_POWER, id=id)
        if was.state == State.MISSING:
            raise Conflict(
                f"VM {id!r} is missing: its provider does not show it, so there is nothing to put "
                f"to sleep; see `ebbtide vm show {id}`"
            )
        await state.forget_undone_sleeps(tx, [id])
        await state.order_sleep(tx, [id], actor)
        await emit(tx, vm_event("vm.sleep_requested", vm, actor, force=force))
    if was.desired != State.SLEEPING:
        return done(f"Asked {id} to sleep.")
    return already(f"{id} was already {'' if was.state == was.desired else 'asked to be '}asleep.")


async def wake(hub: Hub, id: str, actor: str) -> Answer:
    was = await hub.db.first(_POWER, id=id)
    refused = await signals.record(
        hub, Signal.KEEP_AWAKE, [id], actor, debounced=False, reported=False
    )
    refused.raise_for_one()
    async with hub.db.transaction() as tx:
        await emit(tx, vm_event("vm.wake_requested", await lock_live(tx, id), actor))
    if was and was.desired == State.RUNNING and was.state != State.MISSING:
        return already(f"{id} was already {was.state}. Its sleep timer starts again.")
    return done(f"Asked {id} to wake.")


async def hold(
    tx: Transaction, id: str, reason: str, lasts: timedelta | None, actor: str
) -> Answer:
    vm = await lock_live(tx, id)
    held, holder, until, wanted = await tx.one(_HOLD, id=id, lasts=lasts)
    if held and wanted and (until is None or until > wanted):
        ends = f"{until:%Y-%m-%d %H:%M} UTC" if until else "it is released"
        raise Conflict(
            f"VM {id!r} is already held for longer, by {holder} until {ends} ({held}); "
            "to shorten that, release it first"
        )
    span = f"for {format_duration(lasts)}" if lasts else "until it is released"
    if (held, holder, until) == (reason, actor, wanted):
        return already(f"{id} was already held {span}.")
    await state.hold(tx, id, reason, wanted, actor)
    await emit(tx, vm_event("vm.held", vm, actor, reason=reason, until=wanted))
    replacing = f", in place of the hold by {holder} ({held})" if held else ""
    return done(f"Holding {id} {span}{replacing}.")


async def release(tx: Transaction, id: str, actor: str) -> None:
    """Ends the hold now. As at the end of any hold, a full lead time follows."""
    vm = await lock_live(tx, id)
    if await state.release(tx, id):
        await emit(tx, vm_event("vm.released", vm, actor))


async def stop_expecting_agent(tx: Transaction, id: str, actor: str) -> None:
    """For a VM whose agent was removed on purpose."""
    vm = await lock_live(tx, id)
    await state.remove_agent(tx, id)
    await emit(tx, vm_event("vm.agent_removed", vm, actor))


async def move_executor(
    tx: Transaction, id: str, url: str, actor: str, *, vouched_for: bool
) -> None:
    """Some VMs come back from sleep at a new address. A VM's own word does not register it."""
    vm = await lock_live(tx, id)
    executor, moved_to = await tx.one(_EXECUTOR, id=id)
    if not executor:
        raise Conflict(f"VM {id!r} has no executor to move: register it with one, and its secret")
    registered = executor["url"]
    if url != (moved_to or registered) or (vouched_for and moved_to):
        await state.move_executor(tx, id, url, registered=url if vouched_for else registered)
        await emit(tx, vm_event("vm.executor_moved", vm, actor, url=url))
    await breakers.reset(tx, LaneKind.VM, id)
    tx.wake(Pass.DELIVER)


async def forget(tx: Transaction, id: str, actor: str) -> Answer:
    """Stops managing a VM and leaves the machine as it is. Of a leaked VM, forgets the leak."""
    vm = await lock_one(tx, id)
    if vm.state == State.RECYCLED:
        await state.disown(tx, id)
    elif await _has_live_tasks(tx, id):
        raise Conflict(f"VM {id!r} has live tasks; cancel them or let them end first")
    elif vm.state == State.RECYCLING and not await tx.value(_BETWEEN_DELETES, id=id):
        raise Conflict(f"VM {id!r} is being deleted just now; see `ebbtide vm show {id}`")
    else:
        await state.remove(tx, [id])
    await emit(tx, vm_event("vm.forgotten", vm, actor))
    if vm.state == State.RECYCLED:
        return done(f"Forgot {id}, which was recycled. No more deletes are sent for it.")
    if vm.origin == "adopted":
        return done(
            f"Forgot {id}. The machine is left as it is, but provider {vm.provider} adopts it "
            "again unless you remove the label that `adopt` selects."
        )
    return done(f"Forgot {id}. The machine is left as it is.")


async def _has_live_tasks(tx: Transaction, id: str) -> bool:
    live = f"SELECT FROM ebbtide.tasks WHERE vm = :id AND {LIVE_TASK_OF_VM} AND {USES_ITS_VM}"
    query = f"SELECT EXISTS ({live})"
    return bool(await tx.value(query, id=id))
