"""The one pass: claim due rows under a lease, call concurrently, settle in batches.

A call that hangs holds up only its own item. If a call raises or the process dies, nothing is
settled, the lease runs out, and the item is due again.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar, Generic, Protocol, TypeVar

from app.core.calls import Calls
from app.core.hub import Hub
from app.core.lanes import Load, Room, survey
from app.core.passes import Counts
from app.core.seats import Seat


class Claimed(Protocol):
    @property
    def lane(self) -> str: ...


Item = TypeVar("Item", bound=Claimed)
Outcome = TypeVar("Outcome")


class Work(ABC, Generic[Item, Outcome]):
    """One kind of remote work: its own SQL and its own retry rule."""

    table: ClassVar[str]
    width: ClassVar[int] = 512
    lane_width: ClassVar[int] = 128

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.lease = hub.settings.lease_time

    @abstractmethod
    async def claim(self, room: Room) -> Sequence[Item]: ...

    @abstractmethod
    async def call(self, item: Item) -> Outcome: ...

    @abstractmethod
    async def settle(self, done: Sequence[tuple[Item, Outcome]]) -> Counts:
        """Records only the outcomes whose fence still stands."""

    def weight(self, item: Item) -> int:
        """How many places in its lane the item takes."""
        return 1


async def drain(work: Work[Item, Outcome], seat: Seat) -> Counts:
    """Runs until nothing is in flight or nearly due, or until the seat says to leave."""
    counts: Counts = Counter()
    load = Load(work.width, work.lane_width)
    calls = Calls(work.call, load, seat.stirred)

    async def start_due_work() -> float | None:
        """Returns the seconds until there may be more, if that is soon."""
        waits = await survey(work.hub.db, work.table)
        room = load.share(lane for lane, wait in waits.items() if wait <= 0)
        lease_ends = time.monotonic() + work.lease.total_seconds()
        items = await work.claim(room) if room else ()
        weights = [*map(work.weight, items)]
        for item, weight in zip(items, weights, strict=True):
            calls.add(item, item.lane, weight, lease_ends)
        if sum(weights) >= work.lane_width // 4:
            seat.ask_for_company()
        if items:
            return 0
        return min((wait for wait in waits.values() if 0 < wait <= seat.horizon), default=None)

    async def settle_done() -> None:
        if calls.unfinished > len(calls.done):
            await asyncio.sleep(0.005)  # More are about to finish: settle them together.
        batch, calls.done = calls.done, []
        counts.update(await work.settle(batch))

    try:
        while True:
            seat.stirred.clear()
            if calls.done:
                await settle_done()
            wait = None if await seat.should_leave() else await start_due_work()
            if wait is None and not (calls.unfinished or calls.done or seat.stirred.is_set()):
                return counts + Counter(errors=calls.errors)
            if wait != 0 and not calls.done:
                await seat.wait(wait or 1)
    except Exception:  # What has been sent is still worth recording, if that can be done.
        await seat.give_up()
        await calls.finish()
        if calls.done:
            with suppress(Exception):
                await settle_done()
        raise
    finally:
        calls.cancel()
