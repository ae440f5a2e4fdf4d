"""Keeps one bad row from holding up its batch, and remembers which passes keep failing."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import structlog
from redis import RedisError
from redis.asyncio import Redis

from app.core.errors import TimedOut
from app.core.pass_kinds import Counts, Pass
from app.core.text import storable
from app.db.database import is_outage

Item = TypeVar("Item")

log = structlog.get_logger()

SET_ASIDE_SECONDS = 30
"""How long a row that fails by itself is left alone."""

_KEEPS_FAILING = 3
_REMEMBERED_SECONDS = 3 * SET_ASIDE_SECONDS


async def in_halves(
    attempt: Callable[[Sequence[Item]], Awaitable[Counts]],
    batch: Sequence[Item],
    set_aside: Callable[[Item], Awaitable[object]] | None = None,
) -> Counts:
    """Tries a batch, and if that fails each half of it. A row that fails alone is an error."""
    try:
        return await attempt(batch)
    except Exception as error:
        if is_outage(error):
            raise
        if len(batch) <= 1:
            log.error("row_failed", error=str(error), exc_info=not isinstance(error, TimedOut))
    if len(batch) > 1:
        half = len(batch) // 2
        first = await in_halves(attempt, batch[:half], set_aside)
        return first + await in_halves(attempt, batch[half:], set_aside)
    if batch and set_aside:
        await set_aside(batch[0])
    return Counter(errors=1)


async def note(redis: Redis, kind: Pass, error: str) -> None:
    with suppress(RedisError):
        noting = redis.pipeline(transaction=False)
        noting.hincrby(_key(kind), "times", 1)
        noting.hset(_key(kind), "error", storable(error, 200))
        noting.expire(_key(kind), _REMEMBERED_SECONDS)
        await noting.execute()


async def persistent(redis: Redis) -> dict[Pass, str]:
    """The last error of each pass that has failed again and again, and lately."""
    reading = redis.pipeline(transaction=False)
    for kind in Pass:
        reading.hgetall(_key(kind))
    with suppress(RedisError):
        found = zip(Pass, await reading.execute(), strict=True)
        return {kind: f["error"] for kind, f in found if int(f.get("times", 0)) >= _KEEPS_FAILING}
    return {}


def _key(kind: Pass) -> str:
    return f"ebbtide:failing:{kind}"
