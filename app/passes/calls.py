"""Makes the remote calls of one pass. A call that hangs holds up only its own item."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Generic, Protocol, TypeVar

import structlog

from app.core.errors import Unavailable
from app.passes.queues import Load

_WAVE = 64
_BETWEEN_WAVES = 0.002

log = structlog.get_logger()


class Claimed(Protocol):
    @property
    def lane(self) -> str: ...


Item = TypeVar("Item", bound=Claimed)
Outcome = TypeVar("Outcome")


class Calls(Generic[Item, Outcome]):
    """The remote calls of one pass, from their claim until they are settled.

    Callers are added in waves for as long as items wait, and each takes another when it is done. So
    a slow remote soon has every item in flight, and a quick one is spared a connection for each.
    """

    def __init__(
        self, call: Callable[[Item], Awaitable[Outcome]], load: Load, ended: asyncio.Event
    ) -> None:
        self.unfinished = 0
        self.errors = 0
        self.done: list[tuple[Item, Outcome]] = []
        self._call, self._load, self._ended = call, load, ended
        self._waiting: deque[tuple[Item, int, float]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, item: Item, weight: int, lease_ends: float) -> None:
        if not self._waiting:
            self._spawn(self._add_callers())
        self._waiting.append((item, weight, lease_ends))
        self._load.add(item.lane, weight)
        self.unfinished += 1

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def cancel(self) -> None:
        self._waiting.clear()
        for task in self._tasks:
            task.cancel()

    def _spawn(self, coroutine: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def _add_callers(self) -> None:
        while self._waiting:
            for _ in range(min(len(self._waiting), _WAVE)):
                self._spawn(self._call_in_turn())
            await asyncio.sleep(_BETWEEN_WAVES)

    async def _call_in_turn(self) -> None:
        while self._waiting:
            item, weight, lease_ends = self._waiting.popleft()
            try:
                if time.monotonic() < lease_ends:  # After a freeze, another worker may have it.
                    outcome = await self._call(item)
                    self.done.append((item, outcome))
            except Exception as error:
                self.errors += 1
                unexpected = not isinstance(error, Unavailable)
                log.error("call_failed", lane=item.lane, error=str(error), exc_info=unexpected)
            finally:
                self._load.add(item.lane, -weight)
                self.unfinished -= 1
                self._ended.set()
