"""What a call to sleep, wake or look at a VM showed, and what follows from it. Pure."""

from dataclasses import dataclass
from datetime import timedelta

from app.core.database import Row
from app.core.lanes import backoff
from app.events.log import SYSTEM, Event, vm_event
from app.providers.base import Power

_SLOW_WAKE = timedelta(minutes=15)


@dataclass(slots=True)
class Sighting:
    power: Power | None = None
    uid: str | None = None
    gone: bool = False
    error: str | None = None
    believed: bool = False
    """Whatever was seen becomes the desired state."""


@dataclass(slots=True)
class Change:
    id: str
    state: str
    desired: str
    error: str | None = None
    again_in: timedelta | None = None
    uid: str | None = None
    observed: bool = False
    restarts: bool = False
    """The sleep timer starts again."""


def change_after(vm: Row, item: Row, seen: Sighting) -> Change:
    """`vm` is the row now, and `item` as it was claimed: a signal may have come between."""
    if seen.power not in (Power.RUNNING, Power.SLEEPING):
        change = Change(vm.id, vm.state, vm.desired, seen.error, uid=seen.uid)
        if not seen.error and vm.state == "waking" and vm.in_state > _SLOW_WAKE:
            change.error = "it has been starting for too long"
        if vm.state != vm.desired:  # A look that failed is left to the next listing.
            change.again_in = backoff(vm.power_calls if seen.error else vm.power_calls // 5)
        return change

    power = str(seen.power)
    desired = power if seen.believed and vm.desired == item.desired else vm.desired
    state = "waking" if (power, desired) == ("sleeping", "running") else power
    return Change(
        vm.id,
        state,
        desired,
        seen.error,
        None if state == desired else timedelta(),
        seen.uid,
        observed=True,
        restarts=desired == state == "running" and (vm.state, vm.desired) != (state, desired),
    )


def started_outside(vm: Row, change: Change) -> bool:
    return bool(vm.state == vm.desired == "sleeping" and change.state == "running")


def event_for(vm: Row, change: Change) -> Event | None:
    actor = (vm.power_actor or SYSTEM) if vm.state != vm.desired else "outside"
    if change.error and not vm.power_error and vm.state != vm.desired:
        verb = "wake" if vm.desired == "running" else "sleep"
        return vm_event(f"vm.{verb}_failed", vm, error=change.error)
    if change.state == "sleeping" and vm.state != "sleeping":
        return vm_event("vm.slept", vm, by=actor)
    if change.state == "running" and vm.state != "running":
        return vm_event("vm.woke", vm, by=actor, took=round(vm.in_state.total_seconds(), 3))
    return None
