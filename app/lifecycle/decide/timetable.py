"""When a VM is to sleep, wake, be warned about and be recycled, and which of those is due now.

Pure, like the Analyzer that it builds on. The sweep acts on a timetable; the API shows it.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum

from app.lifecycle.decide import readings
from app.lifecycle.decide.analyzer import Cause, Decision, Verdict, analyze, busy_until
from app.lifecycle.decide.evidence import Evidence
from app.vms.deadlines import Deadline
from app.vms.policy import Policy
from app.vms.state import BOOT
from app.vms.weeks import labelled_zone

LOOK_STANDS = timedelta(seconds=5)
"""A claim follows its last look within this time, or needs another."""
MOST_UNDONE = 3
UNUSED_AFTER = timedelta(days=7)
"""No schedule starts a VM that has had no activity for this long."""

_LATEST_WAKE = timedelta(hours=1)  # After a longer delay, a wake is left for the next time.
_CONTEST_LASTS = timedelta(days=1)
_HEARTBEAT_STANDS = timedelta(seconds=90)
_TASK_RETRY = timedelta(seconds=30)
_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=2), timedelta(minutes=5)


class Brake(StrEnum):
    """Why something that is due does not happen."""

    MODE = "mode"
    PAUSED = "paused"
    OUTAGE = "outage"
    WARNING = "warning_undelivered"
    SILENCE = "silent_provider"
    RATE = "rate_cap"
    IDENTITY = "identity_changed"
    UNWATCHED = "unwatched"
    UNMEASURED = "unmeasured"
    LIVE_TASK = "live_task"
    CONTESTED = "contested"
    PROTECTED = "protected"
    CHANGING = "changing"
    LOOK_FAILED = "look_failed"
    SLEEP_REFUSED = "sleep_refused"


FLEET_LIMITS = (Brake.SILENCE, Brake.RATE)


@dataclass(slots=True)
class Timetable:
    decision: Decision
    times: dict[Deadline, datetime] = field(default_factory=dict)
    warned: bool = False
    """A warning has gone out, and still stands."""
    next_lead: timedelta | None = None
    ready: list[Deadline] = field(default_factory=list)
    """What is due and not braked, the gravest first."""
    held_back: dict[Deadline, Brake] = field(default_factory=dict)
    """What is due and braked."""
    withheld: Deadline | None = None
    brake: Brake | None = None
    """The first of those, or else a brake that keeps anything from falling due."""
    retry_at: datetime | None = None
    """When a brake that lifts by itself may have."""
    at_last_look: bool = False
    """Only what a look at the machine shows stands between it and its claim."""
    look: bool = False
    """That look is to be taken now."""
    measure_at: datetime | None = None
    """When its provider's figures are needed, if that is sooner than planned."""

    @property
    def action(self) -> Deadline | None:
        """What to do now."""
        return self.ready[0] if self.ready else None

    @property
    def inconclusive(self) -> bool:
        """An agent that fell silent in an outage may only have had nobody to report to."""
        return self.decision.verdict is Verdict.UNAVAILABLE and self.retry_at is not None

    def withhold(self, action: Deadline, brake: Brake, retry_at: datetime | None = None) -> None:
        self.ready = [other for other in self.ready if other is not action]
        self.retry_at = retry_at or self.retry_at
        self.held_back.setdefault(action, brake)
        if self.withheld is None:
            self.withheld, self.brake = action, brake

    def await_last_look(self, vm: Evidence) -> None:
        self.at_last_look = True
        if not (vm.obstacle_brake and vm.obstacle_since and vm.looked_at):
            self.look = not vm.looked_at or vm.now - vm.looked_at > LOOK_STANDS
            return
        pause = min(max((vm.looked_at - vm.obstacle_since) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self.withhold(Deadline.RECYCLE, Brake(vm.obstacle_brake), vm.looked_at + pause)
        self.look = vm.looked_at + pause <= vm.now

    def deadlines(self, vm: Evidence) -> dict[Deadline, datetime]:
        """When to look again. Whoever lifts a brake that has no `retry_at` asks for a review."""
        moments = [
            *self.times.items(),
            (self.withheld or Deadline.RECYCLE, self.retry_at),
            # A hold's end, a due time and an overdue agent each change the stored decision.
            (Deadline.RECYCLE, vm.hold_until if vm.held else self.decision.due),
            (Deadline.SLEEP, vm.agent_due_at if vm.state == "running" else None),
        ]
        later: dict[Deadline, datetime] = {}
        for kind, at in moments:
            if at and at > vm.now and self.decision.verdict is not Verdict.ALREADY_RECYCLED:
                later[kind] = min(at, later.get(kind, at))
        return later


def plan(
    vm: Evidence, grace_ends: datetime | None = None, fresh: timedelta = readings.FRESH
) -> Timetable:
    """`grace_ends` is the end of the grace that follows an outage, if one is running.

    A measured VM is idle only if its provider was asked within `fresh`.
    """
    decision = analyze(vm)
    if decision.verdict is Verdict.UNAVAILABLE:
        return Timetable(decision, retry_at=grace_ends)
    table = Timetable(decision)
    if decision.verdict in (Verdict.ALREADY_RECYCLED, Verdict.MISSING) or vm.policy is None:
        return table
    if sleep_at := sleep_time(vm, vm.policy):
        table.times[Deadline.SLEEP] = sleep_at
    if decision.due:
        _schedule_recycle(table, vm, vm.policy, decision.due)

    idle = _idle_until(table)
    for action in (Deadline.RECYCLE, Deadline.WARN, Deadline.SLEEP):
        if action not in table.times or table.times[action] > vm.now:
            continue
        as_idle = action is not Deadline.SLEEP and decision.cause is Cause.IDLE
        if as_idle and decision.due and _is_working(vm, decision.due):
            table.withhold(action, Brake.LIVE_TASK, vm.now + _TASK_RETRY)
        elif as_idle and _is_contested(vm):
            table.withhold(action, Brake.CONTESTED)
        elif action in idle and not readings.cover(vm, idle[action]):
            table.withhold(action, Brake.UNMEASURED)
        elif brake := provider_brake(vm, action):
            table.withhold(action, brake)
        elif grace_ends:
            table.withhold(action, Brake.OUTAGE, grace_ends)
        else:
            table.ready.append(action)
    if wake_at := _wake_at(vm, table.times.get(Deadline.RECYCLE)):
        table.times[Deadline.WAKE] = wake_at
        if wake_at <= vm.now:
            table.ready.append(Deadline.WAKE)
    elif vm.policy.wake_at and table.held_back.get(Deadline.SLEEP) is Brake.MODE:
        # What observe mode would have saved ends when the VM would have been started again.
        asleep = vm.but(state="sleeping", state_since=vm.now, sleep_brake=None)
        table.retry_at = table.retry_at or _wake_at(asleep, None)
    if _held_up_by_warning(table, vm, vm.policy):
        table.withhold(Deadline.RECYCLE, Brake.WARNING)
    if table.action is Deadline.RECYCLE:
        table.await_last_look(vm)
    if vm.policy.measure:
        _await_readings(table, vm, idle, fresh)
    if vm.watched_since is None and (vm.policy.sleep_after or vm.policy.recycle_after):
        table.brake = table.brake or Brake.UNWATCHED
    if _is_contested(vm):
        table.brake = table.brake or Brake.CONTESTED
    if vm.sleep_refusal and vm.policy.sleep_after and vm.state == "running":
        table.brake = table.brake or Brake.SLEEP_REFUSED
    return table


def recycle_time(vm: Evidence, decision: Decision | None = None) -> datetime | None:
    """That of its `plan`, for callers that go through many VMs and need no more."""
    table = Timetable(decision or analyze(vm))
    if vm.policy and table.decision.due:
        _schedule_recycle(table, vm, vm.policy, table.decision.due)
    return table.times.get(Deadline.RECYCLE)


def provider_brake(vm: Evidence, action: Deadline) -> Brake | None:
    brake = vm.sleep_brake if action in (Deadline.SLEEP, Deadline.WAKE) else vm.delete_brake
    if action is Deadline.WAKE and brake == Brake.PAUSED:
        return None
    return Brake(brake) if brake else None


def brake_on(vm: Evidence, table: Timetable, action: Deadline | None = None) -> Brake | None:
    """What stands in the way of this action, due or not. With none given, of the VM's next."""
    if action is None:
        return table.brake or next(
            filter(None, (brake_on(vm, table, a) for a in table.times)), None
        )
    if action is table.action is Deadline.RECYCLE and vm.brake in FLEET_LIMITS:
        return Brake(vm.brake)  # Only the sweep, which sees the whole fleet, can work these out.
    # A warning that cannot go out holds up the recycle that follows it.
    earlier = table.held_back.get(Deadline.WARN) if action is Deadline.RECYCLE else None
    return table.held_back.get(action) or earlier or provider_brake(vm, action)


def _idle_until(table: Timetable) -> dict[Deadline, datetime | None]:
    """The actions that rest on idleness, each with the end of the quiet spell that it needs."""
    idle = {Deadline.SLEEP: table.times.get(Deadline.SLEEP)}
    if table.decision.cause is Cause.IDLE:
        idle |= {Deadline.WARN: None, Deadline.RECYCLE: table.decision.due}
    return idle


def _await_readings(
    table: Timetable, vm: Evidence, idle: dict[Deadline, datetime | None], fresh: timedelta
) -> None:
    """This comes after every other brake, so that what cannot happen anyway costs no request."""
    if not readings.are_fresh(vm, fresh):
        for action in [action for action in table.ready if action in idle]:
            table.withhold(action, Brake.UNMEASURED)
            table.look = table.look and action is not Deadline.RECYCLE
    awaited = [idle[a] for a, brake in table.held_back.items() if brake is Brake.UNMEASURED]
    table.measure_at = readings.next_ask(vm, awaited, len(table.held_back) > len(awaited))


def _is_working(vm: Evidence, due: datetime) -> bool:
    """A live task is use, unless it sends heartbeats and has shown no progress for a window."""
    assert vm.policy and vm.policy.recycle_after
    window = vm.policy.recycle_after
    if not (vm.heartbeat_at and vm.newest_run_at):
        return vm.live_tasks > 0
    heartbeating = vm.now - vm.heartbeat_at <= min(_HEARTBEAT_STANDS, window / 2)
    return not heartbeating or vm.newest_run_at + window > max(due, vm.now)


def _is_contested(vm: Evidence) -> bool:
    return vm.sleeps_undone >= MOST_UNDONE and vm.state == "running"


def _held_up_by_warning(table: Timetable, vm: Evidence, policy: Policy) -> bool:
    if not (table.warned and vm.warned_at):
        return bool(policy.warn_before) and Deadline.RECYCLE in table.ready  # It has no channel.
    if vm.warning_taken_at:
        return False
    # Each attempt to send a warning states a later time, so behind a dead channel the recycle never
    # falls due. Show the brake once the warning is half a lead time late.
    stuck = table.decision.verdict is Verdict.CANDIDATE and vm.now - vm.warned_at > policy.lead / 2
    return stuck or Deadline.RECYCLE in table.ready


def sleep_time(vm: Evidence, policy: Policy) -> datetime | None:
    if not (policy.sleep_after and vm.watched_since) or vm.desired != "running" or vm.unaccounted:
        return None
    needed = vm.live_tasks or vm.state == "waking"
    busy = (vm.awake_until, vm.active_until, vm.watched_since, vm.now if needed else None)
    quiet_from = max(filter(None, (*busy, readings.quiet_from(vm))))
    sleep_at = max(quiet_from + policy.sleep_after, busy_until(vm, "active", "awake"))
    sleep_at = max(sleep_at, vm.up_until or sleep_at)
    if _is_contested(vm) and vm.undone_at:  # Then one more try shows whether the fight is over.
        sleep_at = max(sleep_at, vm.undone_at + _CONTEST_LASTS)
    if policy.sleep_window:
        opens = policy.sleep_window.next_open(max(sleep_at, vm.now), labelled_zone(vm.labels))
        return opens if opens > vm.now else sleep_at
    return sleep_at


def _wake_at(vm: Evidence, recycle_at: datetime | None) -> datetime | None:
    # One that nothing watches would never be put to sleep again.
    if not (vm.watched_since and (start := next_start(vm))) or vm.unaccounted:
        return None
    # Its last look would take a boot for someone's use.
    ends_first = recycle_at and not vm.delete_brake and recycle_at < start + BOOT
    if ends_first or is_unused(vm, start) or provider_brake(vm, Deadline.WAKE):
        return None
    return start


def next_start(vm: Evidence) -> datetime | None:
    """The next of its policy's times to wake, if it is asleep."""
    if not (vm.policy and vm.policy.wake_at and vm.state == "sleeping"):
        return None
    # A sleep that was still under way at that time is undone as soon as it is over.
    after = max(vm.sleep_began_at or vm.state_since, vm.now - _LATEST_WAKE)
    if vm.away_until:
        after = max(after, vm.away_until - timedelta.resolution)
    return vm.policy.wake_at.next_after(after, labelled_zone(vm.labels), vm.policy.holidays)


def is_unused(vm: Evidence, at: datetime) -> bool:
    """Being new counts as use, but not for a machine that was already stopped when it was found."""
    has_run = vm.origin == "registered" or vm.state_since > vm.registered_at
    uses = (vm.active_until, vm.away_until, vm.created_at if has_run else None)
    return all(at - used > UNUSED_AFTER for used in uses if used)


def _schedule_recycle(table: Timetable, vm: Evidence, policy: Policy, due: datetime) -> None:
    granted = vm.lead_from and vm.lead_from + policy.lead
    recycle_at = max(filter(None, (due, granted, vm.stated_at)))
    table.times[Deadline.RECYCLE] = recycle_at
    if not policy.warn_before or provider_brake(vm, Deadline.WARN):
        return

    table.warned = _warning_stands(vm, due)
    if not vm.has_channel:
        return
    if not table.warned:
        warn_at = recycle_at - policy.lead
        if table.decision.cause is Cause.IDLE and policy.recycle_after:
            # A lead this long would warn after every short pause in work.
            if policy.lead >= policy.recycle_after:
                warn_at = max(warn_at, due - policy.recycle_after / 2)
            warn_at = max(warn_at, busy_until(vm, "active"))
        table.next_lead, table.times[Deadline.WARN] = policy.lead, warn_at
        table.times[Deadline.RECYCLE] = max(recycle_at, max(warn_at, vm.now) + policy.lead)
        return
    reminders = [lead for lead in policy.warn_before if vm.warned_lead and lead < vm.warned_lead]
    if reminders and vm.warning_taken_at and recycle_at > vm.now:
        # If several reminders are overdue, only the last is sent.
        overdue = [lead for lead in reminders if recycle_at - lead <= vm.now]
        table.next_lead = min(overdue, default=max(reminders))
        table.times[Deadline.WARN] = recycle_at - table.next_lead


def _warning_stands(vm: Evidence, due: datetime) -> bool:
    """Activity and edits move `due`. A new lead time, or a new channel, needs a new warning."""
    if vm.warned_at is None or vm.warned_due != due:
        return False
    voided_by = (vm.lead_from, None if vm.warning_taken_at else vm.channels_changed_at)
    return all(moment <= vm.warned_at for moment in voided_by if moment)
