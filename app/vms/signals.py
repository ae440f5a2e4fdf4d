"""Activity and keep-awake. A signal that is not refused is committed, or covered by one that is.

One that could not be recorded is still no silence: Redis keeps it for the sweep.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from pydantic import BaseModel
from redis import RedisError

from app.core.errors import Unavailable
from app.core.metrics import SIGNALS
from app.core.pass_kinds import Pass
from app.db.database import as_json
from app.db.schema import LIVE_VM
from app.db.together import Together
from app.hub import Hub
from app.vms import debounce, state
from app.vms.debounce import Signal
from app.vms.state import gone_vm, unknown_vm

SILENCE = timedelta(hours=1)
"""After this long with no report from any of its VMs, a provider is silent."""

_UNRECORDED = "ebbtide:unrecorded:{}"
_UNRECORDED_AT_ONCE = 10_000

_RECORD = """
SELECT live, deferred, debounce, json_agg(vm) AS ids, provider,
    bool_or(waking) AS waking, bool_or(review) AS review
FROM ebbtide.signal(
    ARRAY(SELECT json_array_elements_text(:ids)), :activity, :source, :at, :reported)
GROUP BY live, deferred, debounce, provider
"""

# At most every 10 s, because all of a provider's VMs share this row.
_HEARD = """
UPDATE ebbtide.providers SET heard_at = ebbtide.now(), silent_recycles = 0
WHERE name = ANY(ARRAY(
    SELECT name FROM ebbtide.providers
    WHERE name = ANY(:providers) AND heard_at < ebbtide.now() - interval '10 s'
    ORDER BY name FOR NO KEY UPDATE
)) RETURNING name
"""

_DEFER = f"""
INSERT INTO ebbtide.deferred_signals (vm, activity, source, reported)
SELECT id, :activity, 'a signal that could not be recorded', false FROM ebbtide.vms
WHERE id = ANY(:ids) AND {LIVE_VM}
"""

_UNLOCKED = "SELECT id FROM ebbtide.vms WHERE id = ANY(:ids) FOR NO KEY UPDATE SKIP LOCKED"
_CLAIMED = f"SELECT id FROM ebbtide.vms WHERE id = ANY(:ids) AND NOT {LIVE_VM}"


class Refused(BaseModel):
    gone: list[str] = []
    unknown: list[str] = []

    def errors(self) -> dict[str, Exception]:
        return {id: unknown_vm(id) for id in self.unknown} | {id: gone_vm(id) for id in self.gone}

    def raise_for_one(self) -> None:
        for error in self.errors().values():
            raise error


async def record(
    hub: Hub,
    signal: Signal,
    ids: Sequence[str],
    source: str,
    *,
    at: datetime | None = None,
    debounced: bool = True,
    reported: bool = True,
) -> Refused:
    """`reported` says that the signal comes from something that watches the VM."""
    fresh, asked_at = list(ids), None
    if ids and debounced and at is None:
        fresh, asked_at = await debounce.uncovered(hub.redis, signal, ids)
        SIGNALS.labels("debounced").inc(len(ids) - len(fresh))
    if not fresh:
        return Refused()

    is_activity = signal is Signal.ACTIVITY
    try:
        groups = await hub.db.all(
            _RECORD,
            ids=as_json(fresh),
            activity=is_activity,
            source=source,
            at=at,
            reported=reported,
        )
    except Unavailable:
        with suppress(RedisError):
            await hub.redis.sadd(_UNRECORDED.format(signal), *fresh)
        raise
    gone = [id for group in groups if not group.live for id in group.ids]
    if deferred := [id for group in groups if group.deferred for id in group.ids]:
        gone += await _claimed_meanwhile(hub, deferred)
    live = [group for group in groups if group.live]
    if any(group.waking for group in live):
        hub.wakeups.wake(Pass.POWER)
    if any(group.review for group in live):
        hub.wakeups.wake(Pass.SWEEP)
    if live and reported:
        await heard_from(hub, {group.provider for group in live})
    if asked_at:
        for group in live:
            if not group.deferred:
                await debounce.cover(hub.redis, signal, group.ids, group.debounce, asked_at)

    refused = Refused(
        gone=sorted(gone),
        unknown=sorted({*fresh}.difference(*(group.ids for group in groups))),
    )
    SIGNALS.labels("recorded").inc(sum(len(group.ids) for group in live))
    SIGNALS.labels("gone").inc(len(refused.gone))
    SIGNALS.labels("unknown").inc(len(refused.unknown))
    return refused


async def record_one(
    hub: Hub, signal: Signal, id: str, source: str, at: datetime | None = None
) -> None:
    """Raises if the VM is unknown or gone. Like signals that come together share a commit."""
    await _record_alike((hub, signal, source, at), id)


@Together
async def _record_alike(
    alike: tuple[Hub, Signal, str, datetime | None], ids: Sequence[str]
) -> list[Exception | None]:
    hub, signal, source, at = alike
    errors = (await record(hub, signal, [*dict.fromkeys(ids)], source, at=at)).errors()
    return [errors.get(id) for id in ids]


async def defer_unrecorded(hub: Hub) -> None:
    """Takes in the signals that were refused because PostgreSQL did not answer."""
    for signal in Signal:
        key = _UNRECORDED.format(signal)
        with suppress(RedisError):
            while ids := await hub.redis.srandmember(key, _UNRECORDED_AT_ONCE):
                await hub.db.run(_DEFER, ids=ids, activity=signal is Signal.ACTIVITY)
                await hub.redis.srem(key, *ids)


async def _claimed_meanwhile(hub: Hub, deferred: list[str]) -> list[str]:
    """The lock in the way may have been a sweep's. Any later sweep sees the deferred signals."""
    async with hub.db.transaction() as tx:
        await tx.run("SELECT FROM ebbtide.control FOR KEY SHARE")  # Waits for that sweep.
        await state.record_deferred(tx, await tx.column(_UNLOCKED, ids=deferred))
        return await tx.column(_CLAIMED, ids=deferred)


async def heard_from(hub: Hub, providers: set[str]) -> None:
    if await hub.db.all(_HEARD, providers=[*providers]):
        hub.wakeups.wake(Pass.SWEEP)  # This may have lifted the brake on a silent provider.
