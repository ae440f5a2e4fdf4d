"""Concurrent requests share one statement, and so one commit.

A lone request goes at once. Those that arrive while a statement is out go together in the next, so
batches grow with the load by themselves. Nobody is answered before that statement has committed.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, TypeVar

from app.core.concurrency.capacity import LONGEST_WAIT_SECONDS, Overloaded
from app.core.errors import TimedOut
from app.db.database import is_outage

Context = TypeVar("Context")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

MOST_ITEMS = 256
MOST_BYTES = 2**20

_SLOW_SECONDS = 0.05  # The next batch does not wait longer than this for the last.
_LONGEST_LINE = 20_000


class Blocked(TimedOut):
    """Someone holds a row that this item needs. It is tried again for a while, in later batches."""


@dataclass(slots=True)
class _Request(Generic[Item, Outcome]):
    item: Item
    size: int
    key: Hashable | None
    answer: asyncio.Future[Outcome]
    since: float


class Together(Generic[Context, Item, Outcome]):
    """Wraps a function that takes a batch and gives each item an outcome or an error of its own.

    If it raises for any reason but an outage, each half of the batch is tried again.
    """

    def __init__(
        self, run: Callable[[Context, Sequence[Item]], Awaitable[Sequence[Outcome | Exception]]]
    ) -> None:
        self._run = run
        self._lines: dict[Context, deque[_Request[Item, Outcome]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def __call__(
        self, context: Context, item: Item, *, size: int = 0, key: Hashable | None = None
    ) -> asyncio.Future[Outcome]:
        """`size` is in bytes. Items with one `key` go in separate batches."""
        if len(self._lines.get(context, ())) >= _LONGEST_LINE:
            raise Overloaded("too many requests are waiting for PostgreSQL; try again")
        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._join(context, _Request(item, size, key, answer, monotonic()))
        return answer

    def _join(self, context: Context, request: _Request[Item, Outcome]) -> None:
        if context not in self._lines:
            self._lines[context] = deque()
            asyncio.get_running_loop().call_soon(self._send_next, context)
        self._lines[context].append(request)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _send_next(self, context: Context) -> None:
        """It is called again as this batch's statement ends, before anyone is answered."""
        if not (batch := _take(self._lines[context])):
            del self._lines[context]
            return

        def is_slow() -> None:
            turn.close()
            _cancel_if_all_leave(work, batch)

        turn = ExitStack()
        turn.callback(self._send_next, context)
        turn.callback(asyncio.get_running_loop().call_later(_SLOW_SECONDS, is_slow).cancel)
        work = self._spawn(self._try(context, batch, turn))

    async def _try(
        self, context: Context, batch: list[_Request[Item, Outcome]], turn: ExitStack | None = None
    ) -> None:
        outcomes: Sequence[Outcome | Exception]
        try:
            with turn or nullcontext():
                outcomes = await self._run(context, [request.item for request in batch])
        except Exception as error:
            if not is_outage(error) and (half := len(batch) // 2):
                self._spawn(self._try(context, batch[:half]))
                self._spawn(self._try(context, batch[half:]))
                return
            outcomes = [error] * len(batch)
        for request, outcome in zip(batch, outcomes, strict=True):
            if request.answer.done():
                continue
            if not isinstance(outcome, Exception):
                request.answer.set_result(outcome)
            elif isinstance(outcome, Blocked) and _waited(request) < LONGEST_WAIT_SECONDS:
                pause = min(0.001 + _waited(request) / 4, 0.25)
                asyncio.get_running_loop().call_later(pause, self._join, context, request)
            else:
                request.answer.set_exception(outcome)


def _cancel_if_all_leave(work: asyncio.Task[None], batch: Sequence[_Request[Any, Any]]) -> None:
    """So that no statement outlives its requests."""
    answers = asyncio.gather(*(request.answer for request in batch), return_exceptions=True)
    answers.add_done_callback(lambda _: work.cancel())


def _waited(request: _Request[Any, Any]) -> float:
    return monotonic() - request.since


def _take(line: deque[_Request[Item, Outcome]]) -> list[_Request[Item, Outcome]]:
    batch: list[_Request[Item, Outcome]] = []
    keys, repeats, size = set(), [], 0
    while line and len(batch) < MOST_ITEMS and not (batch and size + line[0].size > MOST_BYTES):
        request = line.popleft()
        if request.answer.done():  # Its caller has left.
            continue
        if _waited(request) > 2 * LONGEST_WAIT_SECONDS:
            request.answer.set_exception(Overloaded("PostgreSQL is too far behind; try again"))
        elif request.key is not None and request.key in keys:
            repeats.append(request)
        else:
            keys.add(request.key)
            batch.append(request)
            size += request.size
    line.extendleft(reversed(repeats))
    return batch
