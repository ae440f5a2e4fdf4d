"""Adds up the meters: the spells that have ended, and the part of each open one that has passed."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from app.db.database import Queries

KEYS = {"owner": "owner", "policy": "policy", "provider": "provider", "type": "machine_type"}
LABEL = "label:"


class Savings(BaseModel):
    """Money is null where no VM has a price."""

    hours_saved: float
    money_saved: float | None
    hours_could_save: float
    """Of the hours running, those that would have been slept but for observe mode."""
    money_could_save: float | None


class Figures(Savings):
    hours_running: float
    cost: float | None
    vms: int
    vms_without_price: int


class Group(Figures):
    key: str | None
    """Null for the VMs that have no such owner, type or label."""


def _within(spells: str) -> str:
    """SQL for the seconds of each spell that lie between `start` and `end`."""
    return f"""
        SELECT meter, seconds * CAST(counts_as IN ('running', 'could_save') AS int) AS running,
            seconds * CAST(counts_as = 'saved' AS int) AS saved,
            seconds * CAST(counts_as = 'could_save' AS int) AS could_save
        FROM (
            SELECT meter, counts_as,
                date_part('epoch', least(ended_at, :end) - greatest(began_at, :start)) AS seconds
            FROM ({spells}) spells WHERE began_at < :end AND ended_at > :start
        ) clipped
    """


def _sums(seconds: str, hours: str, money: str) -> str:
    return f"""
        round(CAST(coalesce(sum({seconds}), 0) / 3600 AS numeric), :digits) AS {hours},
        round(CAST(sum({seconds} * price) / 3600 AS numeric), 2) AS {money}
    """


_OPEN = _within("""
    SELECT id AS meter, counts_as, since AS began_at, ebbtide.now() AS ended_at
    FROM ebbtide.meters WHERE closed_at IS NULL
""")
_SAVED = f"""{_sums("saved", "hours_saved", "money_saved")},
    {_sums("could_save", "hours_could_save", "money_could_save")}"""

_MONTH = f"""
WITH spent AS (
    SELECT meter, running, saved, could_save FROM ebbtide.meter_months WHERE month = :start
    UNION ALL {_OPEN}
), keyed AS (
    SELECT {{key}} COLLATE "C" AS written, {{same}} COLLATE "C" AS same, vm, price,
        running, saved, could_save
    FROM spent JOIN ebbtide.meters ON id = meter
)
SELECT max(written) AS key, count(DISTINCT vm) AS vms,
    count(DISTINCT vm) FILTER (WHERE price IS NULL) AS vms_without_price,
    {_sums("running", "hours_running", "cost")}, {_SAVED}
FROM keyed GROUP BY ROLLUP (same)
ORDER BY grouping(same) DESC, cost DESC NULLS LAST, hours_running DESC, key
"""

_LATELY = f"""
SELECT {_SAVED} FROM ({_within("TABLE ebbtide.savings")} UNION ALL {_OPEN}) spent
JOIN ebbtide.meters ON id = meter
"""


async def month(
    db: Queries, start: datetime, end: datetime, by: str
) -> tuple[Figures, list[Group]]:
    """The total, and each group, the dearest first."""
    key = "nullif(labels->>:label, '')" if by.startswith(LABEL) else KEYS[by]
    query = _MONTH.format(key=key, same="lower(owner)" if by == "owner" else key)
    total, *groups = await db.all(
        query, start=start, end=end, label=by.removeprefix(LABEL), digits=2
    )
    return Figures(**total._asdict()), [Group(**group._asdict()) for group in groups]


async def lately(db: Queries, now: datetime, span: timedelta) -> Savings:
    """Over a span of up to 31 days, for which single spells are kept."""
    return Savings(**(await db.one(_LATELY, start=now - span, end=now, digits=4))._asdict())
