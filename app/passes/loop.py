"""The one pass: claim due rows under a lease, call concurrently, settle in batches.

If a call raises or the process dies, nothing is settled, the lease runs out, and the item is due
again.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import ClassVar, Generic

from app.core.errors import Unavailable
from app.core.pass_kinds import Counts
from app.hub import Hub
from app.passes import failures, throttles
from app.passes.calls import Calls, Item, Outcome
from app.passes.queues import Load, Room, survey
from app.passes.slots import Slot
from app.passes.throttles import Busy

_WORTH_A_ROUND = 64

# In seconds.
_SHORTEST_WAIT, _NEXT_TURN = 0.002, 0.02
_SETTLE_TOGETHER = 0.005
_LONGEST_GATHER = 0.03
_LINGER = 0.5  # After its last claim, as waking a pass is quicker than starting one.


class Work(ABC, Generic[Item, Outcome]):
    """One kind of remote work: its own SQL and its own retry rule."""

    table: ClassVar[str]
    width: ClassVar[int] = 512
    lane_width: ClassVar[int] = 128
    singly_when_paced: ClassVar[bool] = False
    """For calls that are too precious to have several refused at once."""
    gathers: ClassVar[float] = 0
    """After a small claim, seconds for each item to let more gather, where a round is dear."""
    outwaits_locks: ClassVar[bool] = False
    """For work that is always claimed when due, unless someone else holds its row just then."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.lease = hub.settings.lease_time

    async def release(self) -> float | None:
        """Lets in work that was kept out of the queue, and returns the seconds until more is."""
        return None

    @abstractmethod
    async def claim(self, room: Room) -> Sequence[Item]: ...

    @abstractmethod
    async def call(self, item: Item) -> Outcome: ...

    @abstractmethod
    async def settle(self, done: Sequence[tuple[Item, Outcome]]) -> Counts:
        """Records only the outcomes whose fence still stands."""

    async def renew(self, items: Sequence[Item]) -> None:
        """Extends the leases of items that are done, for work that can be slow to settle."""

    def weight(self, item: Item) -> int:
        """How many places in its lane the item takes."""
        return 1

    def uptake(self, item: Item, outcome: Outcome) -> Busy | bool:
        """That the far side was busy, or else whether it took the call."""
        return False


async def drain(work: Work[Item, Outcome], slot: Slot) -> Counts:
    """Runs until nothing is in flight or nearly due, or until the slot says to leave."""
    rounds = _Rounds(work, slot)
    calls = rounds.calls
    try:
        while True:
            slot.woken.clear()
            await rounds.settle()
            wait = None if await slot.should_leave() else await rounds.start_due_work()
            if wait is None and not (calls.unfinished or calls.done or slot.woken.is_set()):
                return rounds.counts + Counter(errors=calls.errors)
            if wait != 0 and not calls.done:
                await slot.wait(wait or 1)
    except Exception:  # What has been sent is still worth recording, if that can be done.
        await slot.give_up()
        await calls.finish()
        with suppress(Exception):
            await rounds.settle()
        raise
    finally:
        calls.cancel()


class _Rounds(Generic[Item, Outcome]):
    """The two halves of a round, and what one pass remembers between them."""

    def __init__(self, work: Work[Item, Outcome], slot: Slot) -> None:
        self._work, self._slot, self._db = work, slot, work.hub.db
        self._load = Load(work.width, work.lane_width)
        self._paced: set[str] = set()
        self._stays_until = 0.0
        self.calls = Calls(work.call, self._load, slot.woken)
        self.counts: Counts = Counter()

    async def start_due_work(self) -> float | None:
        """Returns the seconds until there may be more, if that is soon."""
        release_in = await self._work.release()
        waits, paced = await survey(self._db, self._work.table)
        self._paced = self._paced - waits.keys() | paced
        room = await self._room_for([lane for lane, wait in waits.items() if wait <= 0])
        if room and await self._start(room):
            return 0
        if room and self._work.outwaits_locks and self._slot.horizon:
            return _NEXT_TURN
        # Another worker may just have taken a paced lane's turn.
        soon = [max(wait, _NEXT_TURN) if lane in paced else wait for lane, wait in waits.items()]
        if release_in is not None:
            soon.append(max(release_in, _SHORTEST_WAIT))
        soon.append(self._stays_until - time.monotonic())
        return min((wait for wait in soon if 0 < wait <= self._slot.horizon), default=None)

    async def _room_for(self, lanes: list[str]) -> Room:
        room = self._load.share(lanes)
        if self._work.singly_when_paced:
            room |= {lane: int(self._load.is_idle(lane)) for lane in self._paced & room.keys()}
        return await throttles.admit(self._db, {k: n for k, n in room.items() if n}, self._paced)

    async def _start(self, room: Room) -> bool:
        work = self._work
        lease_ends = time.monotonic() + work.lease.total_seconds()
        if not (items := await work.claim(room)):
            return False
        weights = [*map(work.weight, items)]
        for item, weight in zip(items, weights, strict=True):
            self.calls.add(item, weight, lease_ends)
        self._stays_until = time.monotonic() + min(_LINGER, self._slot.horizon)
        if self._load.total >= (much := work.lane_width // 4):
            self._slot.ask_for_another_pass()
        if sum(weights) < much:
            await asyncio.sleep(min((len(items) - 1) * work.gathers, _LONGEST_GATHER))
        return True

    async def settle(self) -> None:
        if not self.calls.done:
            return
        await self._let_more_finish()
        batch, self.calls.done = self.calls.done, []
        renewing = asyncio.create_task(self._cover_for_slow_settle(batch))
        try:
            await self._note_uptake(batch)
            self.counts.update(await failures.in_halves(self._work.settle, batch))
        finally:
            renewing.cancel()

    async def _let_more_finish(self) -> None:
        """Longer if many are in flight and few are done, or each few would cost a round."""
        calls = self.calls
        for _ in range(1 + min(calls.unfinished // _WORTH_A_ROUND, 4)):
            if calls.unfinished > len(calls.done):
                await asyncio.sleep(_SETTLE_TOGETHER)
            if len(calls.done) >= _WORTH_A_ROUND:
                return

    async def _cover_for_slow_settle(self, batch: Sequence[tuple[Item, Outcome]]) -> None:
        """Or new work would wait for it, and what is done would be sent again."""
        while True:
            await asyncio.sleep(self._work.lease.total_seconds() / 10)
            self._slot.ask_for_another_pass()
            with suppress(Unavailable):
                await self._work.renew([item for item, _ in (*batch, *self.calls.done)])

    async def _note_uptake(self, batch: Sequence[tuple[Item, Outcome]]) -> None:
        taken: Counter[str] = Counter()
        busy: dict[str, Busy] = {}
        for item, outcome in batch:
            uptake = self._work.uptake(item, outcome)
            if isinstance(uptake, Busy):
                busy[item.lane] = max(uptake, busy.get(item.lane, uptake), key=_pause_asked)
            elif uptake and item.lane in self._paced:
                taken[item.lane] += 1
        if taken or busy:
            async with self._db.transaction() as tx:
                await throttles.record(tx, taken, busy)


def _pause_asked(busy: Busy) -> timedelta:
    return busy.retry_after or timedelta()
