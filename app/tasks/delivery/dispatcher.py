"""The delivery pass. A worker whose lease was taken over records nothing."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import structlog

from app.config.settings import Settings
from app.core.metrics import DELIVERY_LATENCY, ORPHANS_REDELIVERED
from app.core.pass_kinds import Counts, Pass
from app.db.database import Transaction
from app.hub import Hub
from app.passes import breakers
from app.passes.loop import Work
from app.passes.queues import Room, backoff
from app.passes.throttles import Busy
from app.tasks import transitions
from app.tasks.delivery import outbox
from app.tasks.delivery.request import Delivery, Post, Unread, outcomes, pack, send
from app.tasks.delivery.response import ACCEPTED, Outcome, Result
from app.tasks.targets import Target
from app.tasks.transitions import Ending, SignOfLife

log = structlog.get_logger()

_Sent: TypeAlias = list[Outcome] | Unread

_SETTLED_AT_ONCE_BYTES = 3 * 2**20
# For this long after a lane says that it is busy, its other claimed tasks are handed back unsent.
# By then the lane's pause is on record, and none is shorter.
_UNTIL_PACED_SECONDS = 0.25
_LANE_BUSY = Outcome(Result.LANE_BUSY, retry_after=timedelta(milliseconds=1))

_ANSWERED = {Result.DELIVERED, Result.REJECTED}
_WAITING_ON = {
    Result.BUSY: "target_busy",
    Result.LANE_BUSY: "target_busy",
    Result.FAILING: "retry",
    Result.VM_ASLEEP: "vm",
}

# A VM whose row is locked, as by a caller's open transaction, is skipped. Its task is retried, and
# wakes it then.
_WAKE = """
SELECT ebbtide.signal(ARRAY(
    SELECT id FROM ebbtide.vms WHERE id = ANY(:vms) AND desired = 'sleeping'
    FOR NO KEY UPDATE SKIP LOCKED
), false, 'a task', NULL)
"""


class Dispatcher(Work[Post, _Sent]):
    table = "outbox"
    width = 640  # Each large answer that waits to be read holds about 280 KB.
    lane_width = 512
    gathers = 0.001

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._busy_until: dict[str, float] = {}

    def weight(self, item: Post) -> int:
        """As in the outbox, but a task that shares a POST needs no connection of its own."""
        return 1 + item.size // 32768 + len(item.items) // 4

    async def release(self) -> float | None:
        return await outbox.take_turns(self.hub.db, self.hub.settings.heartbeat_timeout)

    async def claim(self, room: Room) -> Sequence[Post]:
        signer = await self.hub.signer()
        claimed = await outbox.claim(self.hub.db, room, self.lease)
        return pack(claimed, signer, self.hub.settings.public_url, self.hub.cipher)

    async def renew(self, items: Sequence[Post]) -> None:
        await outbox.renew(self.hub.db, {post.items[0].fence for post in items}, self.lease)

    async def call(self, item: Post) -> _Sent:
        if item.target and time.monotonic() < self._busy_until.get(item.lane, 0):
            return [_LANE_BUSY] * len(item.items)
        sent = await send(self.hub, item)
        if isinstance(self.uptake(item, sent), Busy):
            self._busy_until[item.lane] = time.monotonic() + _UNTIL_PACED_SECONDS
        return sent

    def uptake(self, item: Post, outcome: _Sent) -> Busy | bool:
        if isinstance(outcome, Unread):
            return True
        for each in outcome:
            if each.slows_lane:
                return Busy(str(each.error), each.retry_after)
        return outcome[0].result in _ANSWERED

    async def settle(self, done: Sequence[tuple[Post, _Sent]]) -> Counts:
        """Large answers come last, a few megabytes to a transaction."""
        small = [(post, sent) for post, sent in done if not isinstance(sent, Unread)]
        counts = await self._settle(small) if small else Counter()
        group, size = [], 0
        for post, sent in done:
            if isinstance(sent, Unread):
                group.append((post, outcomes(post, sent)))
                size += sent.answer.size
            if group and (size >= _SETTLED_AT_ONCE_BYTES or post is done[-1][0]):
                counts += await self._settle(group)
                group, size = [], 0
        return counts

    async def _settle(self, done: Sequence[tuple[Post, list[Outcome]]]) -> Counts:
        tried: list[tuple[Delivery, Outcome]] = []
        accepted, deferred, ending = [], [], []
        for post, of_post in done:
            patience = _patience(post.target, self.hub.settings)
            for item, outcome in zip(post.items, of_post, strict=True):
                tried.append((item, outcome))
                if outcome.result is Result.DELIVERED:
                    accepted.append((item.task, item.fence, item.attempts, patience))
                elif outcome.result is Result.UNNEEDED:
                    accepted.append((item.task, item.fence, item.attempts - 1, patience))
                elif outcome.result in _WAITING_ON:
                    deferred.append(_deferral(item, outcome))
                else:
                    ending.append({"task": item.task, "fence": item.fence})
                    if isinstance(outcome.news, Ending):  # This attempt started nothing.
                        outcome.news.stopped = item.state == "queued" and not item.may_have_arrived

        if all(outcome is ACCEPTED for _, outcome in tried):  # Callbacks wait for these rows.
            await outbox.accept(self.hub.db, accepted)
            await breakers.close(self.hub.db, *{post.lane for post, _ in done})
        else:
            async with self.hub.db.transaction() as tx:
                await transitions.lock(tx, [item.task for item, _ in tried])
                ours = {
                    *await outbox.accept(tx, accepted),
                    *await outbox.defer(tx, deferred),
                    *await outbox.still_ours(tx, ending),
                }
                settled = [(item, outcome) for item, outcome in _latest(tried) if item.task in ours]
                await _pass_on(tx, settled)
                await breakers.record(tx, [_report(*pair) for pair in done])
            await self._wake_vms(settled)

        # A result that beat the 2xx took the outbox row with it, and still counts as delivered.
        _observe([item for item, outcome in tried if outcome.result is Result.DELIVERED])
        return Counter([str(outcome.result) for _, outcome in tried])

    async def _wake_vms(self, settled: Sequence[tuple[Delivery, Outcome]]) -> None:
        if asleep := {i.vm for i, o in settled if i.vm and o.result is Result.VM_ASLEEP}:
            await self.hub.db.run(_WAKE, vms=[*asleep])
            self.hub.wakeups.wake(Pass.POWER)


async def _pass_on(tx: Transaction, settled: Sequence[tuple[Delivery, Outcome]]) -> None:
    """What these outcomes say of their tasks, beyond the delivery."""
    await outbox.hurry(tx, [i.task for i, o in settled if o.result is Result.VM_ASLEEP])
    news = [outcome.news for _, outcome in settled if outcome.news]
    await transitions.hear(tx, [n for n in news if isinstance(n, SignOfLife)])
    await transitions.end(tx, [n for n in news if isinstance(n, Ending)])


def _latest(tried: Sequence[tuple[Delivery, Outcome]]) -> Iterable[tuple[Delivery, Outcome]]:
    """A worker may retake its own lapsed lease. Fences only grow, so only the last can stand."""
    return {pair[0].task: pair for pair in sorted(tried, key=lambda pair: pair[0].fence)}.values()


def _patience(target: Target | None, settings: Settings) -> int:
    patience = target and target.patience(settings)
    return int(patience.total_seconds() * 1000) if patience else 0


def _deferral(item: Delivery, outcome: Outcome) -> dict[str, Any]:
    # The end of the wake makes it due at once. This retry is in case that is missed.
    if outcome.result is Result.VM_ASLEEP:
        wait = timedelta(seconds=min(max(item.age / 10, 0.5), 30))
    else:
        wait = outcome.retry_after or backoff(item.attempts)
    return {
        "task": item.task,
        "fence": item.fence,
        "wait": wait,
        "waiting_on": _WAITING_ON[outcome.result],
        "error": outcome.error,
        "may_have_arrived": outcome.may_have_arrived,
    }


def _report(post: Post, outcomes: list[Outcome]) -> breakers.Report:
    """One POST counts once, however many tasks it carried."""
    first, outcome = post.items[0], outcomes[0]
    for each in outcomes:
        if each.result in _ANSWERED:
            return breakers.Report(post.lane, first.probe, answered=True)
    error = outcome.error if outcome.result is Result.FAILING else None
    return breakers.Report(post.lane, first.probe, False, error, f"{first.task}/{first.attempts}")


def _observe(delivered: Sequence[Delivery]) -> None:
    for item in delivered:
        if item.orphan:
            ORPHANS_REDELIVERED.inc()
            log.info("orphan_redelivered", task_id=item.task, kind=item.orphan, lane=item.lane)
        if item.state == "queued":
            DELIVERY_LATENCY.observe(item.age)
