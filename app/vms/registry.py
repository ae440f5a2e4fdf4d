"""Registers VMs. An id is never reused, and a VM never changes provider."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field
from sqlalchemy.exc import IntegrityError

from app.core import breakers
from app.core.database import Row, Transaction, as_json
from app.core.errors import Conflict, Invalid
from app.core.fields import Labels, Line, Model, Moment, Name, SigningSecret, Text, Url
from app.core.passes import Pass
from app.core.schema import LIVE_VM
from app.events.log import Event, emit
from app.vms.signals import gone_vm, unknown_vm

MAX_REF = 500

Origin = Literal["registered", "imported", "adopted"]


class Executor(Model):
    url: Url
    secret: SigningSecret


class VmSpec(Model):
    provider: Name
    ref: Annotated[Text, Field(min_length=1, max_length=MAX_REF)] | None = None
    """The VM's name at its provider. By default its id, or on an update what it was."""
    policy: Name = "default"
    owner: Line | None = None
    labels: Labels = {}
    expires_at: Moment | None = None
    executor: Executor | None = None
    hourly_cost: float | None = Field(None, ge=0, le=1e9)


@dataclass(slots=True)
class Registration:
    id: str
    spec: VmSpec
    created_at: datetime | None = None
    """This and `last_active_at` are imported history."""
    last_active_at: datetime | None = None
    uid: str | None = None
    """This and `asleep` come from the provider's listing."""
    asleep: bool = False


_GIVEN = """json_to_recordset(:vms) AS g(id text, provider text, ref text, policy text, owner text,
    labels jsonb, expires_at timestamptz, executor jsonb, hourly_cost float8,
    created_at timestamptz, last_active_at timestamptz, uid text, state text)"""

# The first look at a new VM pins its unique id, where the provider has them.
_INSERT = f"""
INSERT INTO ebbtide.vms (id, provider, ref, policy, owner, labels, expires_at, executor,
    hourly_cost, origin, uid, state, desired, created_at, last_active_at, active_until,
    last_signal, seen_at, due_at)
SELECT id, provider, ref, policy, owner, labels, expires_at, executor, hourly_cost, :origin,
    uid, state, state,
    least(created_at, ebbtide.now()), seen, seen, CASE WHEN seen IS NOT NULL THEN 'imported' END,
    CASE WHEN :origin = 'adopted' THEN ebbtide.now() END,
    CASE WHEN :origin = 'registered' AND uid IS NULL
        AND (SELECT has_uids FROM ebbtide.providers WHERE name = g.provider) THEN ebbtide.now() END
FROM {_GIVEN}, LATERAL (
    SELECT CASE WHEN last_active_at IS NOT NULL THEN least(last_active_at, ebbtide.now()) END
) history(seen)
ORDER BY id ON CONFLICT DO NOTHING RETURNING id, due_at
"""

# A new policy or machine grants a full lead time, and a new owner gets a warning of their own.
_UPDATE = f"""
UPDATE ebbtide.vms v SET policy = g.policy, owner = g.owner, labels = g.labels,
    expires_at = g.expires_at, executor = g.executor, hourly_cost = g.hourly_cost, ref = g.ref,
    uid = CASE WHEN g.ref = v.ref THEN v.uid END,
    seen_at = CASE WHEN g.ref = v.ref THEN v.seen_at END,
    lead_from = CASE WHEN (g.policy, g.ref) = (v.policy, v.ref) THEN v.lead_from
                     ELSE ebbtide.now() END,
    warned_due = CASE WHEN g.owner IS NOT DISTINCT FROM v.owner THEN v.warned_due END,
    review_at = ebbtide.now()
FROM {_GIVEN} WHERE v.id = g.id
    AND (v.policy, v.owner, v.labels, v.expires_at, v.executor, v.hourly_cost, v.ref)
    IS DISTINCT FROM (g.policy, g.owner, g.labels, g.expires_at, g.executor, g.hourly_cost, g.ref)
RETURNING v.id
"""

_CLASHES = f"""
SELECT g.id, g.provider, g.ref, v.provider AS was, v.state, other.id AS other
FROM {_GIVEN} LEFT JOIN ebbtide.vms v ON v.id = g.id
LEFT JOIN ebbtide.vms other ON (other.provider, other.ref) = (g.provider, g.ref)
    AND NOT other.is_recycled AND other.id <> g.id
WHERE v.id IS NULL OR other.id IS NOT NULL OR v.provider <> g.provider OR NOT v.{LIVE_VM} LIMIT 1
"""


async def register(
    tx: Transaction,
    vms: Sequence[Registration],
    actor: str,
    origin: Origin = "registered",
) -> set[str]:
    """Creates or updates all of them, or none. Returns the ids that are new."""
    await _hold_named(tx, "provider", "providers", {vm.spec.provider for vm in vms})
    await _hold_named(tx, "policy", "policies", {vm.spec.policy for vm in vms})
    rows = {vm.id: _row(vm) for vm in vms}
    inserted = await tx.all(_INSERT, vms=as_json([*rows.values()]), origin=origin)
    created = {vm.id for vm in inserted}
    events = [_event(f"vm.{origin}", rows[vm.id], actor) for vm in inserted]

    if existing := [id for id in rows if id not in created]:
        unstated = {vm.id for vm in vms if vm.spec.ref is None}
        for stored in await lock(tx, existing):
            if stored.id in unstated:  # The default would point it at another machine.
                rows[stored.id]["ref"] = stored.ref
        given = as_json([rows[id] for id in existing])
        if clash := await tx.first(_CLASHES, vms=given):
            raise _conflict(clash)
        try:
            updated = await tx.column(_UPDATE, vms=given)
        except IntegrityError:
            raise Conflict("two VMs of one provider cannot have the same ref") from None
        # A VM's executor may have changed, so it gets a fresh chance.
        await breakers.close(tx, *(f"vm:{id}" for id in updated))
        events += [_event("vm.updated", rows[id], actor) for id in updated]

    await emit(tx, *events)
    tx.wake(Pass.SWEEP, *{Pass.POWER for vm in inserted if vm.due_at})
    return created


async def lock(tx: Transaction, ids: Sequence[str]) -> Sequence[Row]:
    return await tx.all(
        "SELECT id, provider, ref, owner, state FROM ebbtide.vms"
        " WHERE id = ANY(:ids) ORDER BY id FOR NO KEY UPDATE",
        ids=[*ids],
    )


async def lock_one(tx: Transaction, id: str) -> Row:
    for vm in await lock(tx, [id]):
        return vm
    raise unknown_vm(id)


async def lock_live(tx: Transaction, id: str) -> Row:
    vm = await lock_one(tx, id)
    if vm.state in ("recycling", "recycled"):
        raise gone_vm(id)
    return vm


async def _hold_named(tx: Transaction, noun: str, table: str, names: set[str]) -> None:
    """Keeps them from being deleted until this transaction ends."""
    query = f"SELECT name FROM ebbtide.{table} WHERE name = ANY(:names) FOR KEY SHARE"
    for name in sorted(names - {*await tx.column(query, names=[*names])}):
        raise Invalid(f"{noun}: there is no {noun} {name!r}; PUT /v1/{table}/{name} first")


def _row(vm: Registration) -> dict[str, Any]:
    return vm.spec.stored() | {
        "id": vm.id,
        "ref": vm.spec.ref or vm.id,
        "created_at": vm.created_at,
        "last_active_at": vm.last_active_at,
        "uid": vm.uid,
        "state": "sleeping" if vm.asleep else "running",
    }


def _event(type: str, row: dict[str, Any], actor: str) -> Event:
    return Event(
        type, {"provider": row["provider"], "policy": row["policy"]}, row["id"], actor=actor
    )


def _conflict(clash: Row) -> Conflict:
    if clash.state in ("recycling", "recycled"):
        return Conflict(
            f"VM {clash.id!r} is {clash.state}, and an id is never reused: pick a new id"
        )
    if clash.was not in (None, clash.provider):
        return Conflict(f"VM {clash.id!r} belongs to provider {clash.was!r}, which cannot change")
    return Conflict(
        f"ref {clash.ref!r} at provider {clash.provider!r} already belongs to VM {clash.other!r}, "
        f"so {clash.id!r} cannot have it: recycle or forget that VM first"
    )
