"""Sorted sets in Redis of when to look at each VM. A deadline decides nothing by itself."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, TypeAlias

from redis.asyncio import Redis


class Deadline(StrEnum):
    SLEEP = "sleep"
    WARN = "warn"
    RECYCLE = "recycle"
    WAKE = "wake"

    @property
    def key(self) -> str:
        return f"ebbtide:deadlines:{self}"


Schedule: TypeAlias = Mapping[str, Mapping[Deadline, datetime]]
"""Each VM's deadlines."""


async def replace(redis: Redis, schedule: Schedule) -> None:
    """Leaves each of these VMs with exactly the deadlines given."""
    pipeline = redis.pipeline(transaction=False)
    for kind in Deadline:
        scores = _scores(schedule, kind)
        if scores:
            pipeline.zadd(kind.key, scores)
        if cleared := schedule.keys() - scores.keys():
            pipeline.zrem(kind.key, *cleared)
    await pipeline.execute()


async def clear(redis: Redis, ids: Iterable[str]) -> None:
    await replace(redis, {id: {} for id in ids})


async def add_missing(redis: Redis, schedule: Schedule) -> int:
    """Atomic, so a deadline that someone has just written stands. Returns how many it added."""
    pipeline = redis.pipeline(transaction=False)
    for kind in Deadline:
        if scores := _scores(schedule, kind):
            pipeline.zadd(kind.key, scores, nx=True)
    return int(sum(await pipeline.execute()))


async def present(redis: Redis, ids: Sequence[str]) -> dict[Deadline, set[str]]:
    """Which of these VMs have a deadline of each kind."""
    if not ids:
        return {}
    pipeline = redis.pipeline(transaction=False)
    for kind in Deadline:
        pipeline.zmscore(kind.key, list(ids))
    return {
        kind: {id for id, score in zip(ids, scores, strict=True) if score is not None}
        for kind, scores in zip(Deadline, await pipeline.execute(), strict=True)
    }


async def lacking(redis: Redis, kind: Deadline, ids: Sequence[str]) -> set[str]:
    scores = await redis.zmscore(kind.key, list(ids)) if ids else []
    return {id for id, score in zip(ids, scores, strict=True) if score is None}


async def upcoming(redis: Redis, now: datetime, limit: int) -> tuple[list[str], datetime | None]:
    """The VMs that are due, and the next deadline after now."""
    pipeline, score = redis.pipeline(transaction=False), now.timestamp()
    for kind in Deadline:
        pipeline.zrangebyscore(kind.key, "-inf", score, start=0, num=limit)
        pipeline.zrangebyscore(kind.key, f"({score}", "+inf", start=0, num=1, withscores=True)
    answers: list[Any] = await pipeline.execute()
    due = {id for ids in answers[::2] for id in ids}
    later = [datetime.fromtimestamp(head[0][1], UTC) for head in answers[1::2] if head]
    return [*due], min(later, default=None)


def _scores(schedule: Schedule, kind: Deadline) -> dict[str, float]:
    return {id: times[kind].timestamp() for id, times in schedule.items() if kind in times}
