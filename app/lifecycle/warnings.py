"""Recycle warnings. The time that one states is committed before it is sent, so it holds."""

import hmac
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from app.core.database import Row, Transaction, as_json
from app.core.errors import Gone, NotFound
from app.core.hub import Hub, Signer
from app.core.passes import Pass
from app.core.schema import LIVE_VM
from app.events.channels import Notification
from app.events.log import WARNING, emit, vm_event
from app.events.notifier import Notifier
from app.lifecycle import evidence
from app.lifecycle.analyzer import grounds
from app.lifecycle.evidence import Evidence
from app.lifecycle.timetable import Timetable, plan
from app.vms import registry, signals
from app.vms.deadlines import Deadline
from app.vms.debounce import Signal

_LINK_OUTLIVES_WARNING = timedelta(days=1)

_ISSUE = """
UPDATE ebbtide.vms v SET warned_due = w.due, warned_lead = w.lead, stated_at = w.stated_at,
    warned_at = CASE WHEN w.reminder THEN v.warned_at ELSE ebbtide.now() END,
    warning_taken_at = CASE WHEN w.reminder THEN v.warning_taken_at END
FROM json_to_recordset(:warnings)
    AS w(id text, due timestamptz, lead interval, stated_at timestamptz, reminder boolean)
WHERE v.id = w.id
"""

# What voided a warning may be undone before the sweep looks, and it would wait for this one.
_VOID = f"""
UPDATE ebbtide.vms SET warned_due = NULL, review_at = ebbtide.now()
WHERE id = :id AND {LIVE_VM} AND warned_due IS NOT NULL AND warned_at <= :issued_at
"""

# Else a channel that is behind would spend its time on warnings that no longer stand.
_DROP_SUPERSEDED = f"""
DELETE FROM ebbtide.notifications WHERE id = ANY(ARRAY(
    SELECT n.id FROM ebbtide.events e JOIN ebbtide.notifications n ON n.event = e.id
    WHERE e.vm = ANY(:ids) AND e.type = '{WARNING}' AND n.fence IS NULL
    FOR UPDATE OF n SKIP LOCKED
))
"""

_TAKEN = f"""
UPDATE ebbtide.vms v
SET warning_taken_at = ebbtide.now(), warning_channel = r.channel, review_at = ebbtide.now()
FROM json_to_recordset(:receipts) AS r(vm text, channel text, issued_at timestamptz)
WHERE v.id = r.vm AND v.warned_at <= r.issued_at AND v.warned_due IS NOT NULL
    AND v.warning_taken_at IS NULL AND v.{LIVE_VM}
RETURNING v.id, v.provider, v.owner, r.channel
"""


async def issue(tx: Transaction, due: Sequence[tuple[Evidence, Timetable]]) -> None:
    """Queues a warning for each of these VMs, whose locks the caller holds."""
    rows, events = [], []
    for vm, table in due:
        assert table.decision.cause
        stated, cause = table.times[Deadline.RECYCLE], table.decision.cause
        rows.append(
            {"id": vm.id, "due": table.decision.due, "lead": table.next_lead}
            | {"stated_at": stated, "reminder": table.warned}
        )
        reason = grounds(vm, cause, stated)
        events.append(vm_event(WARNING, vm, recycle_at=stated, cause=cause, reason=reason))
    if rows:
        await tx.run(_ISSUE, warnings=as_json(rows))
        anew = [vm.id for vm, table in due if vm.warned_at and not table.warned]
        await tx.run(_DROP_SUPERSEDED, ids=anew)
        await emit(tx, *events)


class WarningNotifier(Notifier):
    """The notification pass, which works out each warning again whenever it tries to send it."""

    async def compose(self, item: Row) -> Notification | None:
        if item.type != WARNING:
            return await super().compose(item)
        async with self.hub.db.transaction() as tx:
            await registry.lock(tx, [item.vm])
            vm = next(iter(await evidence.gather(tx, [item.vm])), None)
            stated = _true_time(vm, issued_at=item.at) if vm else None
            if stated is None:
                await tx.run(_VOID, id=item.vm, issued_at=item.at)
                tx.wake(Pass.SWEEP)
                return None
            await tx.run(
                "UPDATE ebbtide.vms SET stated_at = :at WHERE id = :id", at=stated, id=item.vm
            )
        token = keep_token(await self.hub.signer(), item.vm, stated + _LINK_OUTLIVES_WARNING)
        fresh = {
            "recycle_at": stated.isoformat(),
            "keep_url": f"{self.hub.settings.public_url}/keep/{quote(token)}",
        }
        return Notification(item.id, item.type, item.now, item.data | fresh)

    async def taken(self, tx: Transaction, items: Sequence[Row]) -> None:
        receipts = [
            {"vm": item.vm, "channel": item.channel, "issued_at": item.at}
            for item in items
            if item.type == WARNING
        ]
        if receipts:
            await registry.lock(tx, [receipt["vm"] for receipt in receipts])
            first = await tx.all(_TAKEN, receipts=as_json(receipts))
            await emit(
                tx, *(vm_event("vm.warning_delivered", vm, channel=vm.channel) for vm in first)
            )
            tx.wake(Pass.SWEEP)


def _true_time(vm: Evidence, issued_at: datetime) -> datetime | None:
    """None if this warning no longer stands."""
    table = plan(vm)
    if not (table.warned and vm.policy and vm.warned_at and vm.warned_at <= issued_at):
        return None
    recycle_at = table.times[Deadline.RECYCLE]
    # Once one channel has it, retries to a dead one must not put the recycle off for ever.
    return recycle_at if vm.warning_taken_at else max(recycle_at, vm.now + vm.policy.lead)


def keep_token(signer: Signer, vm: str, expires_at: datetime) -> str:
    claim = f"{vm}~{expires_at.timestamp():.0f}"
    return f"{claim}~{signer.sign(b'keep', claim)}"


async def vm_to_keep(hub: Hub, token: str) -> str:
    """The VM that a keep link is good for."""
    claim, _, signature = token.rpartition("~")
    expected = (await hub.signer()).sign(b"keep", claim)
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise NotFound("this link is not valid; check that all of it was copied")
    vm, _, expires_at = claim.partition("~")
    if datetime.fromtimestamp(int(expires_at), UTC) < await hub.db.now():
        raise Gone("this link has expired; use the one in the latest warning")
    return vm


async def keep(hub: Hub, token: str) -> str:
    """Counts as activity on the link's VM, and returns its id."""
    id = await vm_to_keep(hub, token)
    refused = await signals.record(
        hub, Signal.ACTIVITY, [id], "its keep link", debounced=False, reported=False
    )
    refused.raise_for_one()
    async with hub.db.transaction() as tx:
        await emit(tx, vm_event("vm.kept", await registry.lock_one(tx, id), "keep link"))
    return id
