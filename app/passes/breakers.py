"""Circuit breakers, shared by all workers. An open lane gets one probe at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from app.core.lanes import Lane, LaneKind
from app.db.database import Queries, Transaction, as_json
from app.passes.queues import Room

THRESHOLD = 5

_ADMIT = """
WITH probing AS (
    UPDATE ebbtide.breakers SET probe_at = ebbtide.now() + :lease
    WHERE lane = ANY(ARRAY(
        SELECT lane FROM ebbtide.breakers WHERE lane = ANY(:lanes) AND probe_at <= ebbtide.now()
        FOR UPDATE SKIP LOCKED
    ))
    RETURNING lane
)
SELECT lane, lane IN (SELECT lane FROM probing) AS probe
FROM ebbtide.breakers WHERE lane = ANY(:lanes) AND probe_at IS NOT NULL
"""

_LOCK = "SELECT lane FROM ebbtide.breakers WHERE lane = ANY(:lanes) ORDER BY lane FOR UPDATE"

_COUNT_FAILURES = f"""
INSERT INTO ebbtide.breakers AS b (lane, failed, last_error)
SELECT * FROM json_to_recordset(:lanes) AS f(lane text, failed text[], error text) ORDER BY lane
ON CONFLICT (lane) DO UPDATE SET last_error = excluded.last_error,
    failed = ARRAY(SELECT DISTINCT unnest(b.failed || excluded.failed) LIMIT {THRESHOLD})
"""

# By default the pause grows with the outage, so a blip costs a second and a long one little load.
_SCHEDULE_PROBES = f"""
UPDATE ebbtide.breakers SET probe_at = ebbtide.now() + coalesce(
    :pause, least(greatest((ebbtide.now() - failing_since) / 2, '1 s'), '60 s'))
WHERE lane = ANY(:lanes)
  AND CASE WHEN probe_at IS NULL THEN cardinality(failed) >= {THRESHOLD}
           ELSE lane = ANY(:probed) END
"""


@dataclass(slots=True)
class Report:
    """How one call went. With neither `answered` nor `error`, it says nothing about the lane."""

    lane: str
    probe: bool
    answered: bool = False
    error: str | None = None
    subject: str = ""
    """Failures with the same subject count once."""


async def admit(db: Queries, room: Room, lease: timedelta) -> tuple[Room, list[str]]:
    """The room that breakers leave, and the lanes whose one place is a probe."""
    lanes = [lane for lane, size in room.items() if size > 0]
    opened = await db.all(_ADMIT, lanes=lanes, lease=lease)
    narrowed = {row.lane: int(row.probe) for row in opened}
    return {**room, **narrowed}, [row.lane for row in opened if row.probe]


async def record(
    tx: Transaction, reports: Iterable[Report], pause: timedelta | None = None
) -> None:
    """Takes reports in the order that the calls ended."""
    answered, probed = set(), set()
    failures: dict[str, list[Report]] = {}
    for report in reports:
        if report.answered:
            answered.add(report.lane)
            failures.pop(report.lane, None)
        elif report.error:
            failures.setdefault(report.lane, []).append(report)
        if report.probe:
            probed.add(report.lane)

    # All at once and in order, or two passes with opposite news would deadlock.
    failing = await tx.column(_LOCK, lanes=[*answered | probed | failures.keys()])
    if mended := answered.intersection(failing):
        await close(tx, *mended)
    if failures:
        lanes = [
            {
                "lane": lane,
                "failed": [*{r.subject for r in run}][:THRESHOLD],
                "error": run[-1].error,
            }
            for lane, run in failures.items()
        ]
        await tx.run(_COUNT_FAILURES, lanes=as_json(lanes))
        await tx.run(_SCHEDULE_PROBES, lanes=[*failures], probed=[*probed], pause=pause)
    if inconclusive := probed - answered - failures.keys():
        await probe_soon(tx, *inconclusive)


async def reset(db: Queries, kind: LaneKind, *subjects: str) -> None:
    """What was failing has been changed, mended or removed, so its lanes get a fresh chance."""
    lanes = [kind.of(subject) for subject in subjects]
    lanes += [LaneKind.RESCUE.of(lane) for lane in lanes]
    await close(db, *lanes)
    await db.run("DELETE FROM ebbtide.throttles WHERE lane = ANY(:lanes)", lanes=lanes)


async def close(db: Queries, *lanes: str) -> None:
    await db.run(f"DELETE FROM ebbtide.breakers WHERE lane = ANY(ARRAY({_LOCK}))", lanes=[*lanes])


async def trip(db: Queries, lane: Lane, error: str, pause: timedelta = timedelta()) -> None:
    """Opens a breaker on other evidence than failed calls, for at least `pause`."""
    await db.run(
        """
        INSERT INTO ebbtide.breakers AS b (lane, failed, last_error, probe_at)
        VALUES (:lane, '{}', :error, ebbtide.now() + :pause)
        ON CONFLICT (lane) DO UPDATE
        SET last_error = :error, probe_at = greatest(b.probe_at, excluded.probe_at)
        """,
        lane=lane,
        error=error,
        pause=pause,
    )


async def probe_soon(db: Queries, *lanes: str) -> None:
    await db.run(
        """
        UPDATE ebbtide.breakers SET probe_at = ebbtide.now() + '250 ms'
        WHERE lane = ANY(:lanes) AND probe_at IS NOT NULL
        """,
        lanes=[*lanes],
    )
