"""When a VM is to sleep, be warned about and be recycled, and which of those is due now.

Pure, like the Analyzer that it builds on. The sweep acts on a timetable; the API shows it.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum

from app.lifecycle.analyzer import Cause, Decision, Verdict, analyze, busy_until, is_unclaimed
from app.lifecycle.evidence import Evidence
from app.vms.deadlines import Deadline
from app.vms.policy import Policy


class Brake(StrEnum):
    """Why something that is due does not happen."""

    MODE = "mode"
    PAUSED = "paused"
    OUTAGE = "outage"
    WARNING = "warning_undelivered"
    SILENCE = "silent_provider"
    RATE = "rate_cap"


@dataclass(slots=True)
class Timetable:
    decision: Decision
    times: dict[Deadline, datetime] = field(default_factory=dict)
    warned: bool = False
    """A warning has gone out, and still stands."""
    next_lead: timedelta | None = None
    action: Deadline | None = None
    """What to do now."""
    withheld: Deadline | None = None
    brake: Brake | None = None
    retry_at: datetime | None = None
    """When a brake that lifts by itself may have."""

    def withhold(self, action: Deadline, brake: Brake, retry_at: datetime | None = None) -> None:
        self.action, self.withheld, self.brake, self.retry_at = None, action, brake, retry_at

    def deadlines(self, vm: Evidence) -> dict[Deadline, datetime]:
        """When to look again. Whoever lifts any other brake asks for a review."""
        later = {kind: at for kind, at in self.times.items() if at > vm.now}
        if self.retry_at and self.withheld:
            later[self.withheld] = self.retry_at
        if self.decision.verdict is Verdict.HELD and vm.hold_until:
            later[Deadline.RECYCLE] = vm.hold_until
        elif self.decision.due and self.decision.due > vm.now:  # So the stored verdict keeps up.
            later[Deadline.RECYCLE] = self.decision.due
        return later


def plan(vm: Evidence, grace_ends: datetime | None = None) -> Timetable:
    """`grace_ends` is the end of the grace that follows an outage, if one is running."""
    table = Timetable(analyze(vm))
    if vm.policy is None or table.decision.verdict in (
        Verdict.UNAVAILABLE,
        Verdict.ALREADY_RECYCLED,
    ):
        return table
    if sleep_at := _sleep_at(vm, vm.policy):
        table.times[Deadline.SLEEP] = sleep_at
    if table.decision.due:
        _schedule_recycle(table, vm, vm.policy, table.decision.due)

    for action in (Deadline.RECYCLE, Deadline.WARN, Deadline.SLEEP):
        if action not in table.times or table.times[action] > vm.now:
            continue
        if not (brake := _brake(vm, table, action, grace_ends)):
            table.action = action
            break
        if table.withheld is None:
            table.withhold(action, brake, grace_ends if brake is Brake.OUTAGE else None)
        elif brake is Brake.OUTAGE:
            table.retry_at = grace_ends
    return table


def standing_brake(vm: Evidence, action: Deadline) -> Brake | None:
    """The brakes that an operator sets."""
    if vm.mode != "enforce" and (vm.mode != "sleep" or action is not Deadline.SLEEP):
        return Brake.MODE
    return Brake.PAUSED if vm.paused else None


def _brake(
    vm: Evidence, table: Timetable, action: Deadline, grace_ends: datetime | None
) -> Brake | None:
    if brake := standing_brake(vm, action):
        return brake
    if grace_ends:
        return Brake.OUTAGE
    if action is Deadline.RECYCLE and table.warned and not vm.warning_taken_at:
        return Brake.WARNING
    return None


def _sleep_at(vm: Evidence, policy: Policy) -> datetime | None:
    if not policy.sleep_after or vm.desired != "running" or is_unclaimed(vm):
        return None
    needed = vm.queued_tasks or vm.state == "waking"
    since = max(
        vm.awake_until, vm.active_until or vm.awake_until, vm.now if needed else vm.awake_until
    )
    sleep_at = max(since + policy.sleep_after, busy_until(vm, "active", "awake"))
    if policy.sleep_window:
        opens = policy.sleep_window.next_open(max(sleep_at, vm.now))
        return opens if opens > vm.now else sleep_at
    return sleep_at


def _schedule_recycle(table: Timetable, vm: Evidence, policy: Policy, due: datetime) -> None:
    granted = vm.lead_from and vm.lead_from + policy.lead
    recycle_at = max(filter(None, (due, granted, vm.stated_at)))
    table.times[Deadline.RECYCLE] = recycle_at
    if not (vm.has_channel and policy.warn_before) or standing_brake(vm, Deadline.WARN):
        return

    table.warned = _warning_stands(vm, due)
    if not table.warned:
        warn_at = recycle_at - policy.lead
        if table.decision.cause is Cause.IDLE and policy.recycle_after:
            if policy.lead >= policy.recycle_after:  # Else every pause in work would bring one.
                warn_at = max(warn_at, due - policy.recycle_after / 2)
            warn_at = max(warn_at, busy_until(vm, "active"))
        table.next_lead, table.times[Deadline.WARN] = policy.lead, warn_at
        table.times[Deadline.RECYCLE] = max(recycle_at, max(warn_at, vm.now) + policy.lead)
        return
    reminders = [lead for lead in policy.warn_before if vm.warned_lead and lead < vm.warned_lead]
    if reminders and vm.warning_taken_at and recycle_at > vm.now:
        table.next_lead = max(reminders)
        table.times[Deadline.WARN] = recycle_at - table.next_lead


def _warning_stands(vm: Evidence, due: datetime) -> bool:
    """Activity and edits move `due`. A new lead time, or a new channel, needs a new warning."""
    if vm.warned_at is None or vm.warned_due != due:
        return False
    voided_by = (vm.lead_from, None if vm.warning_taken_at else vm.channels_changed_at)
    return all(moment <= vm.warned_at for moment in voided_by if moment)
