"""Fair shares of a queue. A lane is one target, provider or channel; none can starve another."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TypeAlias

from app.db.database import Queries, as_json

Room: TypeAlias = Mapping[str, int]
"""How much more each lane may start."""

NEW_FENCE = "(SELECT nextval('ebbtide.fences'))"


async def survey(db: Queries, table: str) -> tuple[dict[str, float], set[str]]:
    """Seconds until each lane next has work, and the lanes that are paced.

    It costs one index probe a lane, however long the queue.
    """
    head = f"SELECT lane, due_at FROM ebbtide.{table} WHERE due_at IS NOT NULL"
    rows = await db.all(f"""
        WITH RECURSIVE heads AS (
            ({head} ORDER BY lane, due_at LIMIT 1)
            UNION ALL
            SELECT next.* FROM heads,
                LATERAL ({head} AND lane > heads.lane ORDER BY lane, due_at LIMIT 1) next
        )
        SELECT lane, next_at IS NOT NULL AS paced,
            date_part('epoch', greatest(due_at, probe_at, next_at) - ebbtide.now()) AS wait
        FROM heads LEFT JOIN ebbtide.breakers USING (lane) LEFT JOIN ebbtide.throttles USING (lane)
    """)
    return {row.lane: row.wait for row in rows}, {row.lane for row in rows if row.paced}


def due_rows(table: str, key: str, *, where: str = "true", order: str = "due_at") -> str:
    """SQL for an array of the keys of due rows, now locked, as many as `:room` allows each lane."""
    return f"""ARRAY(
        SELECT due.{key} FROM json_each_text(:room) room, LATERAL (
            SELECT {key} FROM ebbtide.{table} queued
            WHERE lane = room.key AND due_at <= ebbtide.now() AND {where}
            ORDER BY {order} LIMIT CAST(room.value AS int) FOR NO KEY UPDATE SKIP LOCKED
        ) due
    )"""


def encode(room: Room) -> str:
    return as_json({lane: size for lane, size in room.items() if size > 0})


def backoff(failures: int) -> timedelta:
    """From 1 s to 60 s, with jitter."""
    ceiling = min(60, 2 ** min(max(failures - 1, 0), 6))
    return timedelta(seconds=random.uniform(max(1, ceiling / 2), ceiling))


class Load:
    """What one pass has in flight."""

    def __init__(self, width: int, lane_width: int) -> None:
        self._width, self._lane_width = width, lane_width
        self._lanes: Counter[str] = Counter()

    def add(self, lane: str, weight: int) -> None:
        self._lanes[lane] += weight
        if not self._lanes[lane]:
            del self._lanes[lane]

    @property
    def total(self) -> int:
        return self._lanes.total()

    def is_idle(self, lane: str) -> bool:
        return lane not in self._lanes

    def share(self, due: Iterable[str]) -> dict[str, int]:
        """Splits the free width evenly, the least busy lanes first.

        A lane takes at most half of what is free, and a lane with nothing in flight always gets a
        place, up to a quarter over the width. So calls that hang cannot shut the others out.
        """
        lanes = sorted(due, key=lambda lane: (self._lanes[lane], random.random()))
        free = self._width - self.total
        each = max(0, free) // max(2, len(lanes))
        room = {}
        for lane in lanes[: max(0, free + self._width // 4)]:
            busy = self._lanes[lane]
            if (size := max(min(each, self._lane_width - busy), not busy)) > 0:
                room[lane] = int(size)
        return room
