"""Decides whether a VM may be recycled, and says why.

Pure: the caller gathers the evidence, and must hold the VM's lock to act on the answer.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from app.core.durations import format_duration, roughly
from app.lifecycle.decide import readings
from app.lifecycle.decide.evidence import Evidence
from app.vms.policy import Policy
from app.vms.state import GONE, UNACCOUNTED

_USUAL_WATCH = timedelta(days=3)


class Verdict(StrEnum):
    NOT_FOUND = "not_found"
    ALREADY_RECYCLED = "already_recycled"
    MISSING = "missing"
    UNAVAILABLE = "unavailable"
    HELD = "held"
    DISABLED = "disabled"
    UNACCOUNTED = "orphan"
    """Unregistered, or imported with no activity. In the code, an orphan is always a task."""
    UNWATCHED = "unwatched"
    HISTORICAL_UNCERTAIN = "historical_uncertain"
    CANDIDATE = "candidate"
    DEADLINE_MISSING = "deadline_missing"
    NOT_DUE = "not_due"


class Cause(StrEnum):
    IDLE = "idle"
    EXPIRED = "expired"
    MAX_LIFETIME = "max_lifetime"


@dataclass(frozen=True, slots=True)
class Decision:
    verdict: Verdict
    reason: str
    due: datetime | None = None
    """When the VM may be recycled automatically. None if, as things stand, it may not."""
    cause: Cause | None = None


UNREGISTERED = Decision(Verdict.UNACCOUNTED, "at the provider, but never registered or adopted")


POSSIBLE_IF: dict[Verdict | None, str] = {
    Verdict.MISSING: "missing_since IS NOT NULL",
    Verdict.HELD: "hold_reason IS NOT NULL",
    Verdict.UNACCOUNTED: UNACCOUNTED,
    Verdict.UNWATCHED: "origin <> 'registered' AND watched_since IS NULL",
    Verdict.HISTORICAL_UNCERTAIN: "origin = 'imported'",
    Verdict.CANDIDATE: """least(
        greatest(created_at, active_until) + CAST(:recycle_after AS interval),
        created_at + CAST(:max_lifetime AS interval), expires_at
    ) <= ebbtide.now()""",
}
"""SQL that holds for the row of every VM that gets this verdict, so that the rest of a fleet need
not be judged. Its parameters come from `shortest_limits`."""


def shortest_limits(*policies: Policy) -> dict[str, timedelta | None]:
    return {
        limit: min(filter(None, (getattr(policy, limit) for policy in policies)), default=None)
        for limit in ("recycle_after", "max_lifetime")
    }


def analyze(vm: Evidence | None, *, has_deadline: bool = True) -> Decision:
    if vm is None:
        return Decision(Verdict.NOT_FOUND, "there is no such VM")
    if vm.state in GONE:
        return Decision(Verdict.ALREADY_RECYCLED, f"it is {vm.state}")
    if vm.missing_since:
        absent = roughly(vm.now - vm.missing_since)
        return Decision(Verdict.MISSING, f"provider {vm.provider} has not shown it for {absent}")
    if vm.policy is None:
        return Decision(Verdict.UNAVAILABLE, f"its policy {vm.policy_name} cannot be read")
    if vm.mode is None:
        return Decision(Verdict.UNAVAILABLE, f"its provider {vm.provider} cannot be read")
    if vm.state == "running" and vm.agent_due_at and vm.agent_due_at <= vm.now:
        late = roughly(vm.now - vm.agent_due_at)
        return Decision(Verdict.UNAVAILABLE, f"its agent has stopped reporting ({late} overdue)")
    if vm.held:
        return Decision(Verdict.HELD, f"held: {vm.hold_reason}")
    if not (limits := _limits(vm, vm.policy)):
        return Decision(Verdict.DISABLED, f"policy {vm.policy_name} does not recycle")
    if vm.unaccounted:
        return Decision(Verdict.UNACCOUNTED, "imported with no task and no activity")
    if vm.watched_since is None:
        limits.pop(Cause.IDLE, None)
        if not limits:
            return Decision(Verdict.UNWATCHED, "no agent, task or signal has ever reported on it")

    by_history = min(limits.values())
    # Imported dates may be wrong, so it is first watched for a full window. An expiry is set here,
    # and needs none.
    if vm.origin == "imported":
        watched = vm.registered_at + (vm.policy.recycle_after or _USUAL_WATCH)
        limits = {c: at if c is Cause.EXPIRED else max(at, watched) for c, at in limits.items()}
    if vm.origin != "registered" and vm.watched_since and vm.policy.recycle_after:
        # Its silence before the first report says nothing.
        limits[Cause.IDLE] = max(limits[Cause.IDLE], vm.watched_since + vm.policy.recycle_after)
    if vm.policy.measure and any(at <= vm.now for c, at in limits.items() if c is not Cause.IDLE):
        limits.pop(Cause.IDLE, None)  # Only idleness waits for readings.
    cause = min(limits, key=limits.__getitem__)
    due = limits[cause]

    if due <= vm.now and cause is Cause.IDLE and not readings.cover(vm, due):
        reason = "its provider's readings do not cover the whole quiet spell"
        return Decision(Verdict.NOT_DUE, reason, due, cause)
    if due <= vm.now:
        return Decision(Verdict.CANDIDATE, grounds(vm, cause, vm.now), due, cause)
    if by_history <= vm.now and vm.origin == "imported":
        watching = roughly(vm.now - max(vm.registered_at, vm.watched_since or vm.registered_at))
        reason = f"due by its imported history, but watched for only {watching}"
        return Decision(Verdict.HISTORICAL_UNCERTAIN, reason, due, cause)
    if not has_deadline:
        return Decision(Verdict.DEADLINE_MISSING, "Redis holds no deadline for it", due, cause)
    return Decision(Verdict.NOT_DUE, f"not due for {roughly(due - vm.now)}", due, cause)


def grounds(vm: Evidence, cause: Cause, at: datetime) -> str:
    """Why the VM is due, as of `at`."""
    tense = "has been" if at <= vm.now else "will have been"
    if cause is Cause.IDLE:
        idle = roughly(at - (vm.last_active_at or vm.created_at))
        return f"it {tense} idle for {idle} (policy {vm.policy_name})"
    if cause is Cause.MAX_LIFETIME and vm.policy and vm.policy.max_lifetime:
        limit = format_duration(vm.policy.max_lifetime)
        return f"policy {vm.policy_name} limits a VM's life to {limit}"
    return "it has reached its expiry time" if at <= vm.now else "it is set to expire"


def busy_until(vm: Evidence, *statuses: str) -> datetime:
    """An agent's word stands until its next is overdue, so its crash never reads as idleness."""
    standing = vm.state == "running" and vm.agent_status in statuses
    return max(
        filter(None, (vm.created_at, vm.active_until, vm.agent_due_at if standing else None))
    )


def _limits(vm: Evidence, policy: Policy) -> dict[Cause, datetime]:
    limits = {}
    if policy.recycle_after:
        uses = (vm.created_at, vm.active_until, vm.away_until, readings.quiet_from(vm))
        since = max(filter(None, uses))
        limits[Cause.IDLE] = max(since + policy.recycle_after, busy_until(vm, "active"))
    if vm.expires_at:
        limits[Cause.EXPIRED] = vm.expires_at
    if policy.max_lifetime:
        limits[Cause.MAX_LIFETIME] = vm.created_at + policy.max_lifetime
    return limits
