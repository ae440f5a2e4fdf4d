"""Housekeeping: lost deadlines are put back, and what is past its retention is removed."""

from collections import Counter

from app.core.hub import Hub
from app.core.passes import Counts
from app.core.seats import Seat
from app.events.log import WARNING
from app.lifecycle.repairer import DeadlineRepairer

_BATCH = 1000
_TIDIED = "ebbtide:tidied"
_TIDY_EVERY_SECONDS = 60

_AUDIT = "('vm.recycled', 'vm.leaked', 'vm.cleanup', 'vm.delete_failed', 'vm.recycle_requested')"

# Each is a table, and the rows of it that may go. A warning that nobody has taken is kept.
_EXPIRED = {
    "tasks": "ended_at < ebbtide.now() - :retention",
    "quiet_spells": "ended_at < ebbtide.now() - :retention",
    "events": f"""type = ANY(ARRAY(SELECT type FROM types))
        AND at < ebbtide.now() - CAST(:retention AS interval)
        AND (type NOT IN {_AUDIT} OR at < ebbtide.now() - :audit_retention)
        AND (type <> '{WARNING}'
             OR NOT EXISTS (SELECT FROM ebbtide.notifications WHERE event = events.id))""",
}
_TYPES = """RECURSIVE types AS (
    SELECT min(type) AS type FROM ebbtide.events
    UNION ALL
    SELECT (SELECT min(type) FROM ebbtide.events WHERE type > types.type) FROM types
    WHERE type IS NOT NULL
)"""


async def upkeep(hub: Hub, seat: Seat) -> Counts:
    counts = +await DeadlineRepairer(hub).repair_if_due()
    if await hub.redis.set(_TIDIED, 1, nx=True, ex=_TIDY_EVERY_SECONDS):
        counts += await remove_expired(hub, seat)
    return counts


async def remove_expired(hub: Hub, seat: Seat) -> Counts:
    """In small batches, so that no lock is held for long."""
    counts: Counts = Counter()
    ages = {"retention": hub.settings.retention, "audit_retention": hub.settings.audit_retention}
    for table, expired in _EXPIRED.items():
        removed = _BATCH
        while removed == _BATCH and not await seat.should_leave():
            async with hub.db.transaction() as tx:
                removed = await tx.value(
                    f"""
                    WITH {_TYPES}, removed AS (
                        DELETE FROM ebbtide.{table} WHERE ctid = ANY(ARRAY(
                            SELECT ctid FROM ebbtide.{table} WHERE {expired}
                            LIMIT {_BATCH} FOR UPDATE SKIP LOCKED
                        )) RETURNING 1
                    ) SELECT count(*) FROM removed
                    """,
                    **ages,
                )
            counts[f"{table}_removed"] += removed
    return +counts
