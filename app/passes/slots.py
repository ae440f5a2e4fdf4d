"""Slots cap how many passes of one kind run at once, and carry wake-ups to those that do.

They only schedule. Two passes in one slot, or a wake-up lost with Redis, cost only time.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import RedisError

from app.core.pass_kinds import Pass
from app.hub import Hub
from app.redis.wakeups import LAST_SEEN, keys_of

_Check = Callable[[Hub], Awaitable[None]]

_SLOT_MS = 3000
_LONGEST_PASS_SECONDS = 60  # Then a busy pass hands over, so that its counts are seen.

# Takes or renews a slot, and returns the id of the latest wake-up.
_TAKE = """
local slots, wakeups, starting, last_seen = unpack(KEYS)
local me, limit, lasts, kind = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('DEL', starting)
redis.call('ZREMRANGEBYSCORE', slots, '-inf', now)
if not redis.call('ZSCORE', slots, me) and redis.call('ZCARD', slots) >= tonumber(limit) then
  return false
end
redis.call('ZADD', slots, now + lasts, me)
redis.call('PEXPIRE', slots, lasts)
redis.call('HSET', last_seen, kind, time[1])
local wakeup = redis.call('XREVRANGE', wakeups, '+', '-', 'COUNT', 1)[1]
return wakeup and wakeup[1] or '0-0'
"""


class Slot:
    """Lets a pass wait for work. This plain one never does: the pass ends when nothing is due."""

    def __init__(self, horizon: float = 0) -> None:
        self.horizon = horizon
        """A pass stays for work that falls due within this many seconds."""
        self.woken = asyncio.Event()

    async def should_leave(self) -> bool:
        return False

    async def give_up(self) -> None:
        """Leaves the work of a failing pass to the next tick. A successor now could spin."""

    def ask_for_another_pass(self) -> None:
        """Says that there is more work than one pass can take."""

    async def wait(self, seconds: float) -> None:
        """Until it is woken, or for at most a second so that shutdown is noticed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, 1)):
                await self.woken.wait()


class _SharedSlot(Slot):
    def __init__(
        self, hub: Hub, kind: Pass, stopping: Callable[[], bool], check: _Check | None
    ) -> None:
        super().__init__(horizon=kind.period + 0.5)
        self._hub, self._kind, self._stopping = hub, kind, stopping
        self._check = check
        self._keys = keys_of(kind)
        self._limit = hub.settings.delivery_passes if kind is Pass.DELIVER else 1
        self._name = uuid.uuid4().hex
        self._ends_at = time.monotonic() + _LONGEST_PASS_SECONDS
        self._may_ask_at = 0.0
        self._last_wakeup: Any = None
        self._renewer: asyncio.Task[None] | None = None

    async def take(self, *, alone: bool) -> bool:
        self._last_wakeup = await self._take_or_renew(1 if alone else self._limit)
        if self._last_wakeup:
            self._renewer = asyncio.create_task(self._renew())
        return self._renewer is not None

    async def should_leave(self) -> bool:
        if self._stopping() or time.monotonic() > self._ends_at:
            # So that leaving starts another pass, for whatever is left.
            self.woken.set()
            await self.leave()
            self.woken.clear()
        if self._renewer and self._check:
            await self._check(self._hub)
        return self._renewer is None

    def ask_for_another_pass(self) -> None:
        if self._limit > 1 and (now := time.monotonic()) >= self._may_ask_at:
            self._may_ask_at = now + 1
            self._hub.wakeups.start_another(self._kind)

    async def give_up(self) -> None:
        self.woken.clear()
        await self.leave()

    async def leave(self) -> None:
        if self._renewer is None:
            return
        # Python 3.11's wait_for, which the Redis client sends with, can swallow a cancellation.
        while self._renewer.cancel():
            await asyncio.wait([self._renewer], timeout=0.05)
        self._renewer = None
        with suppress(RedisError):
            leaving = self._hub.redis.pipeline()
            leaving.zrem(self._keys.slots, self._name)
            leaving.xread({self._keys.wakeups: self._last_wakeup})
            _, unheard = await leaving.execute()
            if unheard or self.woken.is_set():
                self._hub.wakeups.wake(self._kind)

    async def _take_or_renew(self, limit: int) -> Any:
        args = self._name, limit, _SLOT_MS, self._kind.value
        return await self._hub.redis.eval(_TAKE, 4, *self._keys, LAST_SEEN, *args)

    async def _next_wakeup(self) -> Any:
        heard: Any = await self._hub.redis.xread({self._keys.wakeups: self._last_wakeup}, block=500)
        return next((entries[-1][0] for _, entries in heard), None)

    async def _renew(self) -> None:
        # Most passes find nothing and end within this time. Cancelling a blocked read closes its
        # connection, so they never start one.
        await asyncio.sleep(0.02)
        renew_at = 0.0
        while True:
            try:
                heard = await self._next_wakeup()
                if heard and time.monotonic() < renew_at:
                    wakeup = heard
                else:
                    wakeup = await self._take_or_renew(self._limit)
                    renew_at = time.monotonic() + 0.5
            except RedisError:
                await asyncio.sleep(0.5)
                continue
            if wakeup is None:  # We were frozen, and another pass has the slot.
                self._ends_at = 0
                return
            if wakeup != self._last_wakeup:
                self._last_wakeup = wakeup
                self.woken.set()


@asynccontextmanager
async def take_slot(
    hub: Hub,
    kind: Pass,
    stopping: Callable[[], bool],
    check: _Check | None = None,
    *,
    alone: bool = False,
) -> AsyncIterator[Slot | None]:
    """A slot for one pass, or None if they are all taken, or with `alone` if any is.

    `check` runs before each round.
    """
    slot = _SharedSlot(hub, kind, stopping, check)
    try:
        yield slot if await slot.take(alone=alone) else None
    except Exception:
        await slot.give_up()
        raise
    finally:
        await slot.leave()
        await hub.wakeups.flush()
        await hub.news.flush()
