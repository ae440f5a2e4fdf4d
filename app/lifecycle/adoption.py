"""Registers the machines that a provider's selector matches, and keeps to their labels afterwards.

Each gets a full window from the moment that it is adopted. A machine that stops matching is let go.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import structlog

from app.core.database import Row, Transaction, as_json
from app.core.errors import Conflict, Refusal
from app.core.fields import MAX_LABELS, storable
from app.core.hub import Hub
from app.core.passes import Pass
from app.events.log import SYSTEM, emit, vm_event
from app.providers.base import Adoption, Machine, Power
from app.vms import operations, registry
from app.vms.registry import Registration, VmSpec

BY_LABEL = "label"

log = structlog.get_logger()

_BATCH = 1000

_RELABEL = """
UPDATE ebbtide.vms v SET labels = g.labels, policy = g.policy, owner = g.owner,
    lead_from = CASE WHEN g.policy = v.policy THEN v.lead_from ELSE ebbtide.now() END,
    warned_due = CASE WHEN g.owner IS NOT DISTINCT FROM v.owner THEN v.warned_due END,
    review_at = ebbtide.now()
FROM json_to_recordset(:vms) AS g(id text, labels jsonb, policy text, owner text) WHERE v.id = g.id
"""


async def adopt(
    hub: Hub,
    provider: str,
    selector: Adoption,
    unowned: Sequence[Machine],
    adopted: Sequence[tuple[str, Machine]],
) -> set[str]:
    """Returns the refs that it registered."""
    policies = {*await hub.db.column("SELECT name FROM ebbtide.policies")}
    reader = _LabelReader(provider, selector, policies)
    new = [machine for machine in unowned if reader.matches(machine)]
    refs: set[str] = set()
    for start in range(0, len(new), _BATCH):
        try:
            async with hub.db.transaction() as tx:
                await _register(tx, reader, new[start : start + _BATCH])
            refs |= {machine.ref for machine in new[start : start + _BATCH]}
        except Conflict as error:  # Someone registered one meanwhile; the next listing knows.
            log.warning("adoption_deferred", provider=provider, error=str(error))
    for start in range(0, len(adopted), _BATCH):
        await _follow_labels(hub, reader, dict(adopted[start : start + _BATCH]))
    return refs


class _LabelReader:
    def __init__(self, provider: str, selector: Adoption, policies: set[str]) -> None:
        self.provider, self.selector, self.policies = provider, selector, policies

    def matches(self, machine: Machine) -> bool:
        return self.selector.labels.items() <= machine.labels.items()

    def labels(self, machine: Machine) -> dict[str, str]:
        ours_first = sorted(machine.labels, key=lambda key: (not key.startswith("ebbtide."), key))
        return {
            storable(key, 1000): storable(machine.labels[key], 1000)
            for key in islice(filter(None, ours_first), MAX_LABELS)
        }

    def spec(self, machine: Machine) -> VmSpec:
        labels = self.labels(machine)
        policy = labels.get("ebbtide.policy", self.selector.policy)
        return VmSpec(
            provider=self.provider,
            ref=machine.ref,
            policy=policy if policy in self.policies else self.selector.policy,
            owner=labels.get("ebbtide.owner") or None,
            labels=labels,
        )

    def hold(self, machine: Machine) -> str | None:
        labels = self.labels(machine)
        if (policy := labels.get("ebbtide.policy", self.selector.policy)) not in self.policies:
            return f"its label names the policy {policy!r}, which does not exist"
        value = labels.get("ebbtide.hold", "false")
        return None if value.lower() in ("false", "no") else f"ebbtide.hold={value}"


async def _register(tx: Transaction, reader: _LabelReader, machines: Sequence[Machine]) -> None:
    ids = [re.sub(r"[^A-Za-z0-9._:@-]", ".", m.ref).lstrip("._:@-")[:180] or "vm" for m in machines]
    used = {*await tx.column("SELECT id FROM ebbtide.vms WHERE id = ANY(:ids)", ids=ids)}
    named = {}
    for id, machine in zip(ids, machines, strict=True):
        if id in used or id in named:  # An id is never reused, though a machine's name may be.
            identity = f"{reader.provider} {machine.ref} {machine.uid}".encode()
            id = f"{id}-{hashlib.sha256(identity).hexdigest()[:8]}"
        named[id] = machine
    registrations = [
        Registration(id, reader.spec(m), uid=m.uid, asleep=m.power is Power.SLEEPING)
        for id, m in named.items()
    ]
    await registry.register(tx, registrations, SYSTEM, origin="adopted")
    for id, machine in named.items():
        if reason := reader.hold(machine):
            await operations.hold(tx, id, reason, None, BY_LABEL)


async def _follow_labels(hub: Hub, reader: _LabelReader, machines: dict[str, Machine]) -> None:
    vms = await hub.db.all(
        "SELECT id, provider, owner, labels, hold_reason, hold_by, hold_until FROM ebbtide.vms"
        " WHERE id = ANY(:ids) AND state <> 'recycling'",
        ids=[*machines],
    )
    for vm in vms:
        machine = machines[vm.id]
        if reader.matches(machine) and not _differs(vm, reader, machine):
            continue
        with suppress(Refusal):  # It is being recycled or has live tasks: the next listing retries.
            async with hub.db.transaction() as tx:
                await _update(tx, vm, reader, machine)


def _differs(vm: Row, reader: _LabelReader, machine: Machine) -> bool:
    return bool(vm.labels != reader.labels(machine) or _hold_differs(vm, reader.hold(machine)))


def _hold_differs(vm: Row, wanted: str | None) -> bool:
    """An operator's own hold is left alone, unless it would end while the label still asks."""
    if vm.hold_reason and vm.hold_by != BY_LABEL:
        return bool(wanted and vm.hold_until)
    return bool(vm.hold_reason != wanted)


async def _update(tx: Transaction, vm: Row, reader: _LabelReader, machine: Machine) -> None:
    if not reader.matches(machine):
        return await operations.forget(tx, vm.id, BY_LABEL)
    await registry.lock_live(tx, vm.id)
    spec = reader.spec(machine)
    await tx.run(_RELABEL, vms=as_json([spec.stored() | {"id": vm.id}]))
    await emit(tx, vm_event("vm.updated", vm, BY_LABEL, policy=spec.policy))
    tx.wake(Pass.SWEEP)
    if not _hold_differs(vm, reason := reader.hold(machine)):
        return None
    if reason:
        return await operations.hold(tx, vm.id, reason, None, BY_LABEL)
    return await operations.release(tx, vm.id, BY_LABEL)
