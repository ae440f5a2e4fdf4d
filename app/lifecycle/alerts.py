"""What needs attention, in plain words, and what to do about each thing."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from pydantic import BaseModel

from app.core.database import Row
from app.core.durations import roughly
from app.core.passes import Pass
from app.core.wakeups import BEAT
from app.lifecycle.brakes import SILENT_RECYCLES
from app.lifecycle.timetable import Brake

Level: TypeAlias = Literal["problem", "brake", "note"]

_DEAD_AFTER = timedelta(seconds=30)

_COUNTED: dict[str, tuple[Level, str, str]] = {
    "leaked": (
        "problem",
        "recycled, but perhaps still at the provider",
        "Run `ebbtide vm recycle --leaked`, or `vm forget` those that you removed.",
    ),
    "unavailable": (
        "problem",
        "left alone for lack of evidence",
        "See why with `ebbtide vm list --decision unavailable`.",
    ),
    "power_failing": (
        "problem",
        "failing to sleep or wake",
        "See the provider's error with `ebbtide vm show ID`.",
    ),
    "delete_failing": (
        "problem",
        "being recycled, with errors so far",
        "See them with `ebbtide vm list --state recycling`.",
    ),
    Brake.WARNING: (
        "problem",
        "due, but kept because no channel has taken the warning",
        "Run `ebbtide channel test NAME`. An owner channel needs VMs with owners.",
    ),
    Brake.RATE: (
        "brake",
        "due, and waiting for the rate cap",
        "It lifts by itself; recycle_per_minute sets it.",
    ),
}


class Alert(BaseModel):
    kind: str
    level: Level
    subject: str | None = None
    message: str
    fix: str


def _alert(kind: str, level: Level, message: str, fix: str, subject: str | None = None) -> Alert:
    return Alert(kind=kind, level=level, subject=subject, message=message, fix=fix)


def about_processes(ages: Mapping[str, float | None]) -> Iterator[Alert]:
    dead = {name for name, age in ages.items() if age is None or age > _DEAD_AFTER.total_seconds()}
    if not ages:
        message = "Redis does not answer. Tasks and signals are still accepted, but nothing runs."
        yield _alert("redis_down", "problem", message, "Check Redis and redis_url.")
    elif BEAT in dead:
        message = "Beat is not ticking, so retries, orphans and deadlines may wait."
        yield _alert("beat_dead", "problem", message, "Start `celery -A app beat`.")
    elif dead:
        which = "any pass" if len(dead) == len(Pass) else ", ".join(sorted(dead))
        message = f"No worker has run {which} in the last {roughly(_DEAD_AFTER)}."
        yield _alert("worker_dead", "problem", message, "Start `celery -A app worker`.")


def about_fleet(fleet: Row, grace_ends: datetime | None) -> Iterator[Alert]:
    counts = fleet._asdict() | (fleet.braked or {})
    for kind, (level, what, fix) in _COUNTED.items():
        if n := counts.get(kind):
            yield _alert(kind, level, f"{n:,} VM{'s' * (n != 1)}: {what}.", fix)
    if fleet.paused_at:
        since = roughly(fleet.now - fleet.paused_at)
        message = f"Automatic sleeps and deletes have been paused for {since}."
        yield _alert(Brake.PAUSED, "brake", message, "Run `ebbtide resume`.")
    if grace_ends:
        message = "The API was unreachable, so idle actions and rescues wait for late reports."
        fix = f"It lifts by itself in {roughly(grace_ends - fleet.now)}."
        yield _alert(Brake.OUTAGE, "brake", message, fix)


def about_breaker(breaker: Row, now: datetime) -> Alert:
    noun, _, name = breaker.lane.partition(":")
    who = f"The executor of VM {name}" if noun == "vm" else f"{noun.title()} {name}"
    since = roughly(now - breaker.failing_since)
    message = f"{who} has been failing for {since}: {breaker.last_error}."
    command = f"vm register {name}" if noun == "vm" else f"{noun} put {name}"
    fix = f"Mend it, or correct its settings with `ebbtide {command}`. Ebbtide keeps trying."
    return _alert(f"{noun}_failing", "problem", message, fix, name)


def about_provider(provider: Row, now: datetime) -> Iterator[Alert]:
    name, resume = provider.name, f"`ebbtide resume --provider {provider.name}`"
    if provider.paused_at:
        message = f"Provider {name} has been paused for {roughly(now - provider.paused_at)}."
        yield _alert(Brake.PAUSED, "brake", message, f"Run {resume}.", name)
    if provider.silenced:
        message = (
            f"No VM of provider {name} has reported for {roughly(now - provider.heard_at)}, "
            f"so idle recycling stopped after {SILENT_RECYCLES} VMs."
        )
        fix = f"Any signal lifts this. If they really are all idle, run {resume}."
        yield _alert(Brake.SILENCE, "problem", message, fix, name)
    if provider.listing_error:
        message = f"Provider {name} cannot be listed: {provider.listing_error}."
        yield _alert("listing_failing", "problem", message, "Check its permissions.", name)
    if provider.mode != "enforce":
        spared = "slept or deleted" if provider.mode == "observe" else "deleted"
        message = f"Provider {name} is in {provider.mode} mode: nothing is {spared} automatically."
        fix = f"When `ebbtide vm scan` looks right, run `ebbtide provider mode {name} MODE`."
        yield _alert(Brake.MODE, "note", message, fix, name)
