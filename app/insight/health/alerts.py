"""What needs attention, in plain words, and what to do about each thing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, TypeAlias

from pydantic import BaseModel

from app.core.durations import roughly
from app.core.lanes import Lane, LaneKind
from app.core.pass_kinds import Pass
from app.lifecycle.backends import identity
from app.lifecycle.decide.timetable import Brake
from app.lifecycle.sweep.brakes import SILENT_RECYCLES
from app.redis.wakeups import BEAT

Level: TypeAlias = Literal["problem", "brake", "note"]

_DEAD_AFTER = timedelta(seconds=30)

FILTERS = {"leaked": {"leaked": "true"}, "unavailable": {"decision": "unavailable"}} | {
    kind: {"condition": kind}
    for kind in ("power_failing", "delete_failing", "misspelt_label", "owner_unreachable")
}
"""The filter of VMs for each alert that counts them, and is not a brake's."""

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
        "being recycled, and not deleted so far",
        "See the provider's error with `ebbtide vm show ID`. Ebbtide keeps trying.",
    ),
    Brake.WARNING: (
        "problem",
        "due, but kept because the warning has not been delivered",
        "Run `ebbtide channel test NAME --owner OWNER`, or add a channel if there is none. "
        "An owner channel needs VMs with owners that it can reach.",
    ),
    "misspelt_label": (
        "problem",
        "held for a label that is nearly ebbtide.hold or ebbtide.policy",
        "Correct the label at the provider.",
    ),
    "owner_unreachable": (
        "note",
        "owned by someone whom no channel can write to",
        "Correct each owner. `ebbtide vm show ID` says what is wrong.",
    ),
    Brake.UNWATCHED: (
        "problem",
        "never reported on by an agent, task or signal, so neither slept nor recycled as idle",
        "Give their policy `measure` (if it has that, the provider has no figures for them yet), "
        "run `ebbtide agent` in each, or have your platform send signals. If it already reports "
        "all use, run "
        "`ebbtide provider put NAME --set trust_silence:=true`.",
    ),
    Brake.PROTECTED: (
        "problem",
        "due, but unsafe to delete",
        "See each with `ebbtide vm list --brake protected`, then hold, forget or recycle it.",
    ),
    Brake.LOOK_FAILED: (
        "problem",
        "due, but kept because the last look at the machine failed",
        "Mend the provider or its permissions. Ebbtide keeps trying.",
    ),
    Brake.CHANGING: (
        "brake",
        "due, but starting or stopping",
        "It lifts when the machine comes to rest.",
    ),
    Brake.CONTESTED: (
        "problem",
        "started again soon after each sleep, so left running; a controller may be fighting",
        "Have it leave the VM's power or replicas alone, then run `ebbtide resume`.",
    ),
    Brake.SLEEP_REFUSED: (
        "problem",
        "left running, because the provider refuses to put it to sleep",
        "Mend what the provider names, or use a policy with `--sleep-after off`.",
    ),
    Brake.LIVE_TASK: (
        "brake",
        "due, but kept for a live task that may be at work",
        "It lifts when the task ends.",
    ),
    Brake.RATE: (
        "brake",
        "due, and waiting for the rate cap",
        "It lifts by itself; recycle_per_minute sets it.",
    ),
}

_TROUBLES: dict[str, tuple[Level, str, str]] = {
    Brake.UNMEASURED: (
        "problem",
        "not measured, so neither slept nor recycled as idle",
        "Mend that, or give them a policy without `measure`. Ebbtide keeps trying.",
    ),
    "readings_gap": (
        "note",
        "had a gap in the readings within the last hour, so the quiet spell began again",
        "If it keeps happening, check the provider's monitoring, and that workers keep up.",
    ),
    "snapshot_failing": (
        "problem",
        "past the retention, and not deleted whole",
        "See `ebbtide snapshot list`, and `--deleted`. `snapshot retain NAME --for off` keeps one.",
    ),
}


class Alert(BaseModel):
    kind: str
    level: Level
    subject: str | None = None
    message: str
    fix: str
    vms: int | None = None
    """How many VMs it is about, if it is about any."""
    filter: dict[str, str] | None = None
    """Lists exactly those, on `GET /v1/vms`."""
    examples: list[str] = []
    """The ids of the first few."""
    names: dict[str, str] = {}
    """Of those among them that have one."""

    def about(self, vms: int, **filter: str) -> "Alert":
        return self.model_copy(update={"vms": vms, "filter": filter}) if vms else self


class Braked(NamedTuple):
    brake: str
    provider: str
    policy: str
    vms: int


def _holding(alert: Alert, braked: Sequence[Braked], **filter: str) -> Alert:
    """The alert of a brake, with the VMs that it holds back."""
    n = sum(row.vms for row in braked if filter.items() <= row._asdict().items())
    if n:
        alert.message += f" That holds back {_vms(n)}."
        alert.level = "brake" if alert.level == "note" else alert.level
    return alert.about(n, **filter)


@dataclass(slots=True)
class FleetFacts:
    now: datetime
    paused_at: datetime | None
    vms: dict[str, int] | None
    tasks: dict[str, int] | None
    troubled: dict[str, int]
    """How many VMs each of `FILTERS` has."""


@dataclass(slots=True)
class ProviderFacts:
    name: str
    mode: str
    paused_at: datetime | None
    heard_at: datetime
    silenced: bool
    listing_error: str | None
    identity: str | None
    other_identity: str | None
    identity_error: str | None
    missing: int
    past_grace: int
    missing_together: bool


@dataclass(slots=True)
class FailingLane:
    lane: str
    failing_since: datetime
    last_error: str


@dataclass(slots=True)
class Trouble:
    """With measuring or with snapshots, at one provider."""

    kind: str
    provider: str
    count: int
    example: str | None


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


def about_failing_passes(errors: Mapping[Pass, str]) -> Iterator[Alert]:
    for kind, error in errors.items():
        message = f"The pass {kind} keeps failing: {error}."
        yield _alert("pass_failing", "problem", message, "See the worker's log.", kind)


def about_throttle(lane: FailingLane, now: datetime) -> Alert:
    subject = Lane(lane.lane).subject
    since = roughly(now - lane.failing_since)
    who = _who(Lane(lane.lane))
    message = f"{who} has been too busy to take anything for {since}: {lane.last_error}."
    return _alert(
        "busy", "brake", message, "Ebbtide keeps trying, at the pace that it asks.", subject
    )


def _who(lane: Lane) -> str:
    if lane.kind is LaneKind.VM:
        return f"The executor of VM {lane.subject}"
    of_provider = lane.kind not in (LaneKind.TARGET, LaneKind.CHANNEL, LaneKind.RESCUE)
    return f"{(LaneKind.PROVIDER if of_provider else lane.kind).title()} {lane.subject}"


def about_counts(counts: Mapping[str, int], examples: Mapping[str, str | None]) -> Iterator[Alert]:
    """`examples` has, for each brake, what is known of why it holds back one of its VMs."""
    for kind, (level, what, fix) in _COUNTED.items():
        if n := counts.get(kind):
            cause = f" ({examples[kind]})" if examples.get(kind) else ""
            alert = _alert(kind, level, f"{_vms(n)}: {what}{cause}.", fix)
            yield alert.about(n, **FILTERS.get(kind, {"brake": kind}))


def about_policies(unwarned: Sequence[str], braked: Sequence[Braked]) -> Iterator[Alert]:
    for name in unwarned:
        message = f"Policy {name} promises a warning and no channel takes one, so its deletes wait."
        fix = (
            "Add one with `ebbtide channel put`. To delete unannounced, run "
            f"`ebbtide policy put {name} --warn-before off`."
        )
        alert = _alert("no_warning_channel", "brake", message, fix, name)
        yield _holding(alert, braked, brake=Brake.WARNING, policy=name)


def about_fleet(
    fleet: FleetFacts, because: str | None, grace_ends: datetime | None, braked: Sequence[Braked]
) -> Iterator[Alert]:
    if fleet.paused_at:
        since = roughly(fleet.now - fleet.paused_at)
        why = f", because {because}" if because else ""
        message = f"Automatic sleeps and deletes have been paused for {since}{why}."
        alert = _alert(Brake.PAUSED, "brake", message, "Run `ebbtide resume`.")
        yield _holding(alert, braked, brake=Brake.PAUSED)
    if grace_ends:
        message = "The API was unreachable, so idle actions and rescues wait for late reports."
        fix = f"It lifts by itself in {roughly(grace_ends - fleet.now)}."
        yield _holding(_alert(Brake.OUTAGE, "brake", message, fix), braked, brake=Brake.OUTAGE)


def about_breaker(breaker: FailingLane, now: datetime) -> Alert:
    lane = Lane(breaker.lane)
    noun, name = lane.kind, lane.subject
    since = roughly(now - breaker.failing_since)
    message = f"{_who(lane)} has been failing for {since}: {breaker.last_error}."
    command = f"vm register {name}" if noun is LaneKind.VM else f"{noun} put {name}"
    fix = f"Mend it, or correct its settings with `ebbtide {command}`. Ebbtide keeps trying."
    return _alert(f"{noun}_failing", "problem", message, fix, name)


def about_provider(
    provider: ProviderFacts, now: datetime, braked: Sequence[Braked]
) -> Iterator[Alert]:
    for alert in _about_provider(provider, now):
        is_brake = alert.kind in tuple(Brake)
        yield (
            _holding(alert, braked, brake=alert.kind, provider=provider.name) if is_brake else alert
        )


def _about_provider(provider: ProviderFacts, now: datetime) -> Iterator[Alert]:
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
    if provider.other_identity:
        change = identity.change(name, provider.identity, provider.other_identity)
        fix = (
            "Mend its settings or credentials. Only if its machines have really moved, run "
            f"`ebbtide provider accept-identity {name}`."
        )
        yield _alert(
            Brake.IDENTITY,
            "problem",
            f"{change[0].upper()}{change[1:]}, so nothing is done there.",
            fix,
            name,
        )
    if provider.identity_error:
        message = f"Automatic deletes at provider {name} wait: {provider.identity_error}."
        yield _alert("permission_denied", "problem", message, "Grant that permission.", name)
    if provider.missing and not provider.other_identity:
        yield _about_missing(provider).about(provider.missing, state="missing", provider=name)
    if provider.listing_error:
        message = f"Provider {name} cannot be listed: {provider.listing_error}."
        yield _alert("listing_failing", "problem", message, "Check its permissions.", name)
    if provider.mode != "enforce":
        spared = "slept or deleted" if provider.mode == "observe" else "deleted"
        message = f"Provider {name} is in {provider.mode} mode: nothing is {spared} automatically."
        fix = f"When `ebbtide vm scan` looks right, run `ebbtide provider mode {name} MODE`."
        yield _alert(Brake.MODE, "note", message, fix, name)


def about_trouble(trouble: Trouble) -> Alert:
    level, what, fix = _TROUBLES[trouble.kind]
    n, name = trouble.count, trouble.provider
    who = f"{n:,} snapshot{'s' * (n != 1)}" if trouble.kind == "snapshot_failing" else _vms(n)
    message = f"{who} at provider {name}: {what} ({trouble.example})."
    alert = _alert(trouble.kind, level, message, fix, name)
    of_vms = trouble.kind != "snapshot_failing"
    return alert.about(n, condition=trouble.kind, provider=name) if of_vms else alert


def _about_missing(provider: ProviderFacts) -> Alert:
    name = provider.name
    message = f"Provider {name} does not show {_vms(provider.missing)}"
    if not provider.missing_together:
        fix = (
            "Each comes back by itself, or is written off after missing_grace. Nothing is deleted."
        )
        return _alert("missing", "brake", f"{message}.", fix, name)
    message += ". So many at once are not written off by themselves."
    fix = "Check the provider and its settings."
    if not provider.past_grace:
        return _alert("missing", "problem", message, fix, name)
    fix += f" If the machines are really gone, run `ebbtide provider write-off {name}`."
    return _alert("missing_together", "problem", message, fix, name)


def _vms(n: int) -> str:
    return f"{n:,} VM{'s' * (n != 1)}"
