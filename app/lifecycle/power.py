"""Brings each VM's observed state to its desired one, with one leased call at a time.

After an outcome that is not certain, it looks before it acts again. When the two already agree,
it only looks, and believes what it sees: that is how changes made from outside are taken in.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from app.core.database import Row, Transaction, as_json
from app.core.drain import Work
from app.core.errors import Refusal
from app.core.lanes import NEW_FENCE, Room, due_rows, encode
from app.core.passes import Counts, Pass
from app.core.schema import LIVE_VM
from app.core.text import storable
from app.events.log import SYSTEM, emit
from app.lifecycle import evidence, recycles, remotes
from app.lifecycle.sightings import Sighting, change_after, event_for, started_outside
from app.providers.base import Power, ProviderError, Unsupported
from app.tasks import outbox
from app.vms import debounce

NEWBORN = timedelta(minutes=5)
"""A VM that its provider has never shown may still be on its way for this long."""

_AGENT_RESTART = timedelta(minutes=2)

# `power_calls` counts calls since the two last agreed: any of them may have changed the machine.
_CLAIM = f"""
UPDATE ebbtide.vms v SET due_at = ebbtide.now() + :lease, fence = {NEW_FENCE},
    power_calls = power_calls + CAST(state <> desired AS int)
WHERE id = ANY({due_rows("vms", "id")})
RETURNING {remotes.HANDLE}, lane, fence, state, desired, power_calls, seen_at,
    desired = 'sleeping' AND power_actor = '{SYSTEM}'
        AND {remotes.AUTOMATION} NOT IN ('sleep', 'enforce') AS called_off
"""

_LOCK = f"""
SELECT id, provider, owner, ref, fence, state, desired, power_actor, power_error, power_calls,
    ebbtide.now() - state_since AS in_state
FROM ebbtide.vms WHERE id = ANY(:ids) AND {LIVE_VM} ORDER BY id FOR NO KEY UPDATE
"""

_SETTLE = """
UPDATE ebbtide.vms v SET state = c.state, desired = c.desired, power_error = c.error,
    fence = NULL, due_at = ebbtide.now() + c.again_in, uid = coalesce(v.uid, c.uid),
    power_calls = CASE WHEN c.observed THEN 0 ELSE power_calls END,
    seen_at = CASE WHEN c.observed THEN ebbtide.now() ELSE seen_at END,
    state_since = CASE WHEN c.state = v.state THEN state_since ELSE ebbtide.now() END,
    review_at = CASE WHEN (c.state, c.desired) = (v.state, v.desired) THEN review_at
                     ELSE ebbtide.now() END,
    awake_until = greatest(awake_until, CASE WHEN c.restarts THEN ebbtide.now() END),
    agent_due_at = CASE WHEN c.restarts AND agent_due_at IS NOT NULL AND v.state <> 'running'
                        THEN greatest(agent_due_at, ebbtide.now() + :agent_restart)
                        ELSE agent_due_at END
FROM json_to_recordset(:changes) AS c(id text, state text, desired text, error text,
    again_in interval, uid text, observed boolean, restarts boolean)
WHERE v.id = c.id
"""


class PowerKeeper(Work[Row, Sighting]):
    table = "vms"

    async def claim(self, room: Room) -> Sequence[Row]:
        async with self.hub.db.transaction() as tx:
            return await tx.all(_CLAIM, room=encode(room), lease=self.lease)

    async def call(self, item: Row) -> Sighting:
        try:
            async with remotes.within_lease(self.hub):
                return await self._reconcile(item)
        except (ProviderError, Refusal) as error:
            going_to_sleep = (item.state, item.desired) == ("running", "sleeping")
            refused = going_to_sleep and isinstance(error, Unsupported)
            seen = Power.RUNNING if refused else None
            return Sighting(seen, error=storable(str(error)), believed=refused)

    async def _reconcile(self, item: Row) -> Sighting:
        provider, vm = remotes.connect(self.hub, item.provider_spec), remotes.handle(item)
        only_look = item.state == item.desired or item.called_off
        if only_look or item.power_calls > 1 or (provider.has_uids and not vm.uid):
            machine = await remotes.look(provider, vm)
            if machine is None:
                if item.seen_at or item.age > NEWBORN:
                    return Sighting(gone=True)
                raise ProviderError("the provider does not have this VM yet")
            if only_look or machine.power in (item.desired, Power.CHANGING, Power.DELETING):
                return Sighting(machine.power, machine.uid, believed=only_look)
            if not vm.uid:
                vm = replace(vm, uid=machine.uid)
        act = provider.sleep if item.desired == "sleeping" else provider.wake
        return Sighting(await act(vm), vm.uid)

    async def settle(self, done: Sequence[tuple[Row, Sighting]]) -> Counts:
        async with self.hub.db.transaction() as tx:
            locked = {vm.id: vm for vm in await tx.all(_LOCK, ids=[item.id for item, _ in done])}
            ours = [
                (vm, item, seen)
                for item, seen in done
                if (vm := locked.get(item.id)) and (vm.fence, vm.ref) == (item.fence, item.ref)
            ]
            changed = [
                (vm, change_after(vm, item, seen)) for vm, item, seen in ours if not seen.gone
            ]
            await tx.run(
                _SETTLE, changes=as_json([c for _, c in changed]), agent_restart=_AGENT_RESTART
            )
            events = [event for vm, change in changed if (event := event_for(vm, change))]
            await emit(tx, *events)
            await outbox.hurry(tx, [c.id for _, c in changed if c.state == c.desired == "running"])
            await _count_as_active(tx, [c.id for vm, c in changed if started_outside(vm, c)])
            await _recycle_vanished(tx, [vm.id for vm, _, seen in ours if seen.gone])
            tx.wake(Pass.SWEEP)
        await debounce.bury(self.hub.redis, [c.id for _, c in changed if c.state == "sleeping"])
        return Counter(calls=len(done)) + Counter(e.type.removeprefix("vm.") for e in events)


async def _count_as_active(tx: Transaction, ids: list[str]) -> None:
    if ids:
        await tx.run("SELECT ebbtide.signal(:ids, true, 'started from outside', NULL)", ids=ids)


async def _recycle_vanished(tx: Transaction, ids: list[str]) -> None:
    reason = "its provider no longer has it"
    vms = await evidence.gather(tx, ids)
    await recycles.claim(tx, [recycles.Claim(vm, "external", reason) for vm in vms])
