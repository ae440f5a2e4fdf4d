"""Registers the machines that a provider's selector matches, and keeps to their labels afterwards.

Each gets a full window from the moment that it is adopted. A machine that stops matching is let go.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import structlog

from app.core.database import Row, Transaction
from app.core.errors import Conflict, Invalid
from app.core.fields import MAX_LABELS
from app.core.hub import Hub
from app.core.schema import LIVE_VM
from app.core.text import storable
from app.events.log import SYSTEM
from app.providers.base import Adoption, Machine, Power
from app.vms import operations, registry
from app.vms.registry import Registration, VmSpec

BY_LABEL = "label"
POLICY, OWNER, HOLD = "ebbtide.policy", "ebbtide.owner", "ebbtide.hold"

log = structlog.get_logger()

_BATCH = 1000

_ADOPTED = f"""
SELECT id, {", ".join(VmSpec.model_fields)}, hold_until, hold_by,
    CASE WHEN hold_until IS NULL OR hold_until > ebbtide.now() THEN hold_reason END AS hold
FROM ebbtide.vms WHERE id = ANY(:ids) AND {LIVE_VM}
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
    try:
        for start in range(0, len(adopted), _BATCH):
            await _follow_labels(hub, reader, dict(adopted[start : start + _BATCH]))
        for start in range(0, len(new), _BATCH):
            async with hub.db.transaction() as tx:
                await _register(tx, reader, batch := new[start : start + _BATCH])
            refs |= {machine.ref for machine in batch}
    except (Conflict, Invalid) as error:  # A VM or policy changed meanwhile: next listing, then.
        log.warning("adoption_deferred", provider=provider, error=str(error))
    return refs


@dataclass(frozen=True, slots=True)
class _LabelReader:
    provider: str
    selector: Adoption
    policies: set[str]

    def matches(self, machine: Machine) -> bool:
        return self.selector.labels.items() <= machine.labels.items()

    def labels(self, machine: Machine) -> dict[str, str]:
        ours_first = sorted(machine.labels, key=lambda key: (key not in (POLICY, OWNER, HOLD), key))
        return {
            storable(key, 1000): storable(machine.labels[key], 1000)
            for key in islice(filter(None, ours_first), MAX_LABELS)
        }

    def spec(self, machine: Machine, vm: Row | None = None) -> VmSpec:
        """What an operator has set on `vm` stands, unless a label says otherwise."""
        labels = self.labels(machine)
        spec = {"provider": self.provider, "ref": machine.ref, "policy": self.selector.policy}
        if vm:
            was_labelled = {"policy": POLICY in vm.labels, "owner": OWNER in vm.labels}
            spec |= {f: getattr(vm, f) for f in VmSpec.model_fields if not was_labelled.get(f)}
        if labels.get(POLICY) in self.policies:
            spec["policy"] = labels[POLICY]
        if labels.get(OWNER):
            spec["owner"] = labels[OWNER]
        return VmSpec.parse(spec | {"labels": labels})

    def hold(self, machine: Machine) -> str | None:
        if (policy := machine.labels.get(POLICY)) and policy not in self.policies:
            return storable(f"its label names the policy {policy!r}, which does not exist")
        value = machine.labels.get(HOLD, "false")
        return None if value.lower() in ("false", "no") else storable(f"{HOLD}={value}")

    def hold_differs(self, machine: Machine, vm: Row) -> bool:
        """An operator's own hold is left alone, unless it would end while the label still asks."""
        if _held_by_operator(vm):
            return bool(self.hold(machine) and vm.hold_until)
        return bool(vm.hold != self.hold(machine))

    def disagrees(self, machine: Machine, vm: Row) -> bool:
        if not self.matches(machine):
            return not _held_by_operator(vm)  # If it matched again, it would come back unheld.
        return bool(vm.labels != self.labels(machine) or self.hold_differs(machine, vm))


def _held_by_operator(vm: Row) -> bool:
    return bool(vm.hold and vm.hold_by != BY_LABEL)


async def _register(tx: Transaction, reader: _LabelReader, machines: Sequence[Machine]) -> None:
    ids = [re.sub(r"[^A-Za-z0-9._:@-]", ".", m.ref).lstrip("._:@-")[:180] or "vm" for m in machines]
    used = {*await tx.column("SELECT id FROM ebbtide.vms WHERE id = ANY(:ids)", ids=ids)}
    named: dict[str, Machine] = {}
    for id, machine in zip(ids, machines, strict=True):
        # An id is never reused, though a machine's name may be.
        named[f"{id}-{secrets.token_hex(4)}" if id in used or id in named else id] = machine
    registrations = [
        Registration(id, reader.spec(m), uid=m.uid, asleep=m.power is Power.SLEEPING)
        for id, m in named.items()
    ]
    await registry.register(tx, registrations, SYSTEM, origin="adopted")
    for id, machine in named.items():
        if reason := reader.hold(machine):
            await operations.hold(tx, id, reason, None, BY_LABEL)


async def _follow_labels(hub: Hub, reader: _LabelReader, machines: Mapping[str, Machine]) -> None:
    vms = await hub.db.all(_ADOPTED, ids=[*machines])
    if not (ids := [vm.id for vm in vms if reader.disagrees(machines[vm.id], vm)]):
        return
    async with hub.db.transaction() as tx:
        await registry.lock(tx, ids)
        relabelled = []
        for vm in await tx.all(_ADOPTED, ids=ids):
            if reader.matches(machine := machines[vm.id]):
                relabelled.append(Registration(vm.id, reader.spec(machine, vm)))
                await _follow_hold(tx, reader, machine, vm)
            elif not _held_by_operator(vm):
                with suppress(Conflict):  # It has live tasks: the next listing tries again.
                    await operations.forget(tx, vm.id, BY_LABEL)
        await registry.register(tx, relabelled, BY_LABEL)


async def _follow_hold(tx: Transaction, reader: _LabelReader, machine: Machine, vm: Row) -> None:
    if not reader.hold_differs(machine, vm):
        return
    if reason := reader.hold(machine):
        await operations.hold(tx, vm.id, reason, None, BY_LABEL)
    else:
        await operations.release(tx, vm.id, BY_LABEL)
