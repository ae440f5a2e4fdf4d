"""The snapshots that recycles took, and the end of those that were given a retention.

Only a snapshot in this table is ever deleted, and only at the backend where it was taken. Its
retention starts when its VM has been recycled, so no delete can outlive the copy that it rests on.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from app.core.errors import Conflict, NotFound, Refusal
from app.core.fields import Line, Model, Name
from app.core.pass_kinds import Counts
from app.core.text import storable
from app.db.database import Queries, Transaction, as_json
from app.db.schema import OWNED
from app.events.log import Event, emit
from app.lifecycle.backends import remotes
from app.lifecycle.decide.evidence import read_policy
from app.lifecycle.stops import standing_brake
from app.passes.loop import Work
from app.passes.queues import NEW_FENCE, Room, due_rows, encode
from app.passes.throttles import Busy
from app.providers.base import ProviderError

_RETRY = timedelta(minutes=15)

# A provider may give a name that it has given before.
_TAKEN = """
INSERT INTO ebbtide.snapshots (provider, name, identity, vm, vm_name, owner, policy, labels)
SELECT v.provider, taken.value, p.identity, v.id, v.name, v.owner, v.policy, v.labels
FROM json_each_text(:taken) taken JOIN ebbtide.vms v ON v.id = taken.key
LEFT JOIN ebbtide.providers p ON p.name = v.provider
ON CONFLICT (provider, name) WHERE deleted_at IS NULL
    DO UPDATE SET vm = excluded.vm, expires_at = NULL, due_at = NULL, fence = NULL
"""

_OF_RECYCLED = """
SELECT s.id, CAST(pol.spec AS text) AS policy FROM ebbtide.recycles r
JOIN ebbtide.snapshots s ON (s.provider, s.name) = (r.provider, r.snapshot) AND s.deleted_at IS NULL
LEFT JOIN ebbtide.policies pol ON pol.name = s.policy WHERE r.vm = ANY(:ids)
"""

_EXPIRE = """
UPDATE ebbtide.snapshots s SET expires_at = ebbtide.now() + e.after, error = NULL,
    due_at = ebbtide.now() + e.after, fence = NULL
FROM json_to_recordset(:expiries) AS e(id bigint, after interval) WHERE s.id = e.id
RETURNING s.vm, s.expires_at
"""

_KEEP_LONGER = """
UPDATE ebbtide.snapshots SET expires_at = expires_at + CAST(:extra AS interval),
    due_at = expires_at + CAST(:extra AS interval), error = NULL
WHERE policy = :policy AND due_at IS NOT NULL
"""

_TO_RETAIN = """
SELECT id, name, provider, vm, deleted_at, fence IS NOT NULL AND due_at > ebbtide.now() AS going,
    EXISTS (SELECT FROM ebbtide.vms v WHERE v.id = s.vm AND v.state = 'recycling') AS needed
FROM ebbtide.snapshots s WHERE id = :id FOR UPDATE
"""

_MAY_GO = f"""(
    SELECT {standing_brake(deletes=True)} IS NULL FROM ebbtide.providers p WHERE p.name = provider
)"""

_CLAIM = f"""
UPDATE ebbtide.snapshots s SET due_at = ebbtide.now() + :lease, fence = {NEW_FENCE}
FROM ebbtide.providers p
WHERE p.name = s.provider AND s.id = ANY({due_rows("snapshots", "id", where=_MAY_GO)})
RETURNING {remotes.PROVIDER_RECORD}, s.id, s.name, s.identity AS taken_at_backend, s.lane, s.fence
"""

_SETTLE = """
UPDATE ebbtide.snapshots s SET fence = NULL, error = o.error,
    deleted_at = CASE WHEN o.deleted THEN ebbtide.now() END,
    due_at = CASE WHEN NOT o.deleted THEN ebbtide.now() + o.wait END
FROM json_to_recordset(:outcomes)
    AS o(id bigint, fence bigint, deleted boolean, error text, wait interval)
WHERE s.id = o.id AND (s.fence = o.fence OR o.deleted AND s.deleted_at IS NULL)
RETURNING s.name, s.provider, s.vm, o.deleted, o.error
"""


class Snapshot(BaseModel):
    id: int
    name: str
    """As its provider knows it."""
    provider: str
    vm: str
    vm_name: str | None
    owner: str | None
    policy: str
    labels: dict[str, str]
    taken_at: datetime
    expires_at: datetime | None
    """When it is to be deleted. None is never."""
    deleted_at: datetime | None
    error: str | None
    """Why its delete is failing, or what that left behind."""


class SnapshotPage(BaseModel):
    snapshots: list[Snapshot]
    next: int | None


class SnapshotFilter(Model):
    name: Line | None = None
    vm: Name | None = None
    provider: Name | None = None
    owner: Line | None = None
    deleted: bool = False
    """Lists those that were deleted, in place of those that are kept."""
    cursor: int | None = Field(None, ge=0, lt=2**63)
    limit: int = Field(100, ge=1, le=200)


async def list_snapshots(db: Queries, wanted: SnapshotFilter) -> SnapshotPage:
    """Newest first."""
    params = wanted.model_dump(exclude_none=True)
    special = {"cursor": "id < :cursor", "deleted": "(deleted_at IS NOT NULL) = :deleted"}
    special["owner"] = OWNED
    where = [special.get(name, f"{name} = :{name}") for name in params if name != "limit"]
    rows = await db.all(
        f"SELECT * FROM ebbtide.snapshots WHERE {' AND '.join(where)}"
        " ORDER BY id DESC LIMIT :limit + 1",
        **params,
    )
    page = [Snapshot(**row._asdict()) for row in rows[: wanted.limit]]
    return SnapshotPage(snapshots=page, next=page[-1].id if len(rows) > len(page) else None)


async def note_taken(tx: Transaction, names: Mapping[str, str]) -> None:
    """Takes each VM's snapshot."""
    if names:
        await tx.run(_TAKEN, taken=as_json(names))


async def start_retention(tx: Transaction, recycled: Sequence[str]) -> dict[str, datetime]:
    """Returns when each VM's snapshot is to be deleted, where it is."""
    expiries = [
        {"id": id, "after": policy.snapshot_retention}
        for id, stored in (await tx.all(_OF_RECYCLED, ids=[*recycled]) if recycled else ())
        if (policy := read_policy(stored)) and policy.snapshot_retention
    ]
    rows = await tx.all(_EXPIRE, expiries=as_json(expiries)) if expiries else ()
    return {row.vm: row.expires_at for row in rows}


async def follow_policy(
    tx: Transaction, policy: str, old: timedelta | None, new: timedelta | None
) -> None:
    """A longer retention, or none, reaches the snapshots that exist. A shorter one never does."""
    if old and (new is None or new > old):
        await tx.run(_KEEP_LONGER, policy=policy, extra=new and new - old)


async def retain(tx: Transaction, id: int, span: timedelta | None, actor: str) -> Snapshot:
    """For this long from now, or for good."""
    if not (found := await tx.first(_TO_RETAIN, id=id)):
        raise NotFound.no_such("snapshot", str(id), "see `ebbtide snapshot list`")
    if found.deleted_at or found.going:
        raise Conflict(f"snapshot {found.name!r} is deleted, or being deleted just now")
    if found.needed:
        raise Conflict(f"VM {found.vm!r} is still being recycled; try again when that is over")
    await tx.run(_EXPIRE, expiries=as_json([{"id": id, "after": span}]))
    now = Snapshot(
        **(await tx.one("SELECT * FROM ebbtide.snapshots WHERE id = :id", id=id))._asdict()
    )
    data = {"name": now.name, "provider": now.provider, "until": now.expires_at}
    await emit(tx, Event("snapshot.retained", data, vm=now.vm, actor=actor))
    return now


@dataclass(slots=True)
class Expired(remotes.ProviderRecord):
    id: int
    name: str
    taken_at_backend: str | None
    lane: str
    fence: int


@dataclass(slots=True)
class Outcome:
    deleted: bool
    error: str | None = None
    busy: Busy | None = None


class SnapshotReaper(Work[Expired, Outcome]):
    table = "snapshots"
    width = 16
    lane_width = 4

    async def claim(self, room: Room) -> Sequence[Expired]:
        async with self.hub.db.transaction() as tx:
            return await tx.records(Expired, _CLAIM, room=encode(room), lease=self.lease)

    async def call(self, item: Expired) -> Outcome:
        if item.taken_at_backend not in (None, item.identity):
            return Outcome(False, f"it was taken in {item.taken_at_backend}, which does not answer")
        try:
            remote = remotes.connect(self.hub, item)
            async with remotes.within_lease(self.hub):
                await remote.verify()
                left = await remote.provider.delete_snapshot(item.name)
        except (ProviderError, Refusal) as error:
            return Outcome(False, storable(str(error)), remotes.busy(error))
        return Outcome(True, left and storable(left))

    def uptake(self, item: Expired, outcome: Outcome) -> Busy | bool:
        return outcome.busy or outcome.deleted

    async def settle(self, done: Sequence[tuple[Expired, Outcome]]) -> Counts:
        outcomes = [
            {"id": item.id, "fence": item.fence, "deleted": seen.deleted, "error": seen.error}
            | {"wait": timedelta() if seen.busy else _RETRY}
            for item, seen in done
        ]
        async with self.hub.db.transaction() as tx:
            settled = await tx.all(_SETTLE, outcomes=as_json(outcomes))
            events = [
                Event("snapshot.deleted", {"name": name, "provider": at, "error": error}, vm=vm)
                for name, at, vm, deleted, error in settled
                if deleted
            ]
            await emit(tx, *events)
        return Counter("snapshots_deleted" if s.deleted else "snapshots_failed" for s in settled)
