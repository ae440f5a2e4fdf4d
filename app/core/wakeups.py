"""Tells a pass that there is work: a ring if one is seated, else one Celery message.

A wake-up carries no state, never delays or fails its sender, and is covered by beat if lost.
"""

import asyncio
from functools import cached_property
from typing import Any, NamedTuple

import structlog
from celery import Celery
from redis.asyncio import Redis

from app.core.passes import Pass
from app.core.redis import broker_settings

BEAT = "beat"
LAST_SEEN = "ebbtide:last-seen"
"""A hash of when each pass last ran and beat last ticked, by Redis's clock."""

log = structlog.get_logger()

_RING = """
local seats, bell, summoned = unpack(KEYS)
redis.call('XADD', bell, 'MAXLEN', 1, '*', 'ring', 1)
local time = redis.call('TIME')
if redis.call('ZCOUNT', seats, time[1] * 1000 + time[2] / 1000, '+inf') >= tonumber(ARGV[1]) then
  return false
end
return redis.call('SET', summoned, 1, 'NX', 'PX', 1000)
"""


class PassKeys(NamedTuple):
    seats: str
    bell: str
    summoned: str


def keys_of(kind: Pass) -> PassKeys:
    return PassKeys(*(f"ebbtide:{name}:{kind}" for name in PassKeys._fields))


class Wakeups:
    def __init__(self, redis: Redis, redis_url: str) -> None:
        self._redis, self._redis_url = redis, redis_url
        self._wanted: dict[Pass, int] = {}
        self._sender: asyncio.Task[None] | None = None

    def wake(self, *kinds: Pass) -> None:
        for kind in kinds:
            self._want(kind, passes=1)

    def summon(self, kind: Pass) -> None:
        """Asks for one more pass even though some are seated."""
        self._want(kind, passes=2**31)

    async def flush(self) -> None:
        if self._sender:
            await self._sender

    def _want(self, kind: Pass, passes: int) -> None:
        self._wanted[kind] = max(passes, self._wanted.get(kind, 0))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._wanted:
            kind = next(iter(self._wanted))
            try:
                if await self._redis.eval(_RING, 3, *keys_of(kind), self._wanted.pop(kind)):
                    await asyncio.to_thread(self._celery.send_task, kind.task_name)
            except Exception as error:
                log.warning("wakeup_lost", kind=kind, error=str(error))

    @cached_property
    def _celery(self) -> "Celery[Any]":
        celery: Celery[Any] = Celery(set_as_current=False)
        celery.conf.update(broker_settings(self._redis_url))
        return celery
