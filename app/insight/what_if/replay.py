"""What one policy would have done to one VM, by the sweep's own timetable.

Pure. It assumes that the provider enforced, that no brake was on, and that warnings arrived.
A VM that is wanted after its recycle is replaced there and then, and the replay goes on with that.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from app.lifecycle.decide.evidence import Evidence
from app.lifecycle.decide.timetable import plan, recycle_time, sleep_time
from app.vms.deadlines import Deadline
from app.vms.policy import Policy
from app.vms.state import BOOT, GONE


class Spell(NamedTuple):
    began_at: datetime
    ended_at: datetime
    scheduled: bool = False
    """A policy's `wake_at` ended it, and not a person."""


@dataclass(slots=True)
class Record:
    """A VM's closed spells, oldest first. Its open ones follow from its evidence."""

    vm: Evidence
    inactive: Sequence[Spell]
    silent: Sequence[Spell]
    """With no keep-awake either."""


@dataclass(slots=True)
class Fate:
    saved: timedelta = timedelta()
    sleeps: int = 0
    wakes: int = 0
    recycled: int = 0
    wanted: int = 0
    """Those of its recycles after which it was used."""


def replay(record: Record, policy: Policy, since: datetime) -> Fate:
    real = record.vm
    end = real.state_since if real.state in GONE else real.now
    last = Spell(max(real.awake_until, real.active_until or real.awake_until), end)
    silent = deque(_unscheduled([*record.silent, *([] if real.live_tasks else [last])]))
    vm, fate = _as_it_began(real, policy, max(since, real.registered_at)), Fate()

    for idle in [*record.inactive, Spell(min(real.active_until or real.created_at, end), end)]:
        vm.active_until = real.active_until and idle.began_at
        vm, gone_at = _through_use(vm, idle.began_at, fate)
        if gone_at and gone_at > idle.ended_at:
            gone_at = None
        while silent and silent[0].ended_at <= idle.ended_at:
            began_at, ended_at, _ = silent.popleft()
            for sleep in _sleeps(vm, began_at, min(ended_at, gone_at or ended_at)):
                fate.sleeps += 1
                fate.saved += sleep.ended_at - sleep.began_at
                fate.wakes += not sleep.scheduled and sleep.ended_at not in (gone_at, end)
        if gone_at:
            fate.recycled += 1
            fate.wanted += idle.ended_at != end
            fate.saved += idle.ended_at - gone_at
            vm = _replacement(vm, idle.ended_at)
    return fate


def _as_it_began(vm: Evidence, policy: Policy, start: datetime) -> Evidence:
    return vm.but(
        now=start,
        policy=policy,
        state="running",
        desired="running",
        mode="enforce",
        sleep_brake=None,
        delete_brake=None,
        missing_since=None,
        live_tasks=0,
        sleeps_undone=0,
        agent_status=None,
        agent_due_at=None,
        hold_reason=vm.hold_reason if vm.held else None,
        hold_until=None,
        up_until=None,
        away_until=None,
        sleep_began_at=None,
        lead_from=None,
        warned_at=None,
        stated_at=None,
        measurement=None,
    )


def _replacement(vm: Evidence, at: datetime) -> Evidence:
    new = vm.but(now=at, origin="registered", expires_at=None)
    new.created_at = new.registered_at = new.watched_since = at
    return new


def _through_use(vm: Evidence, until: datetime, fate: Fate) -> tuple[Evidence, datetime | None]:
    """The VM that is there when a stretch of use ends, and when that one is recycled.

    Lifetimes may have ended during the use, and each such VM was wanted at once.
    """
    due = _recycled_at(vm)
    if not due or due >= until:
        return vm, due
    vm, lives = _replacement(vm, due), 0
    if (next_due := _recycled_at(vm)) and next_due < until:
        life = next_due - due
        lives = (until - due - timedelta.resolution) // life
        vm = _replacement(vm, due + lives * life)
    fate.recycled += 1 + lives
    fate.wanted += 1 + lives
    return vm, _recycled_at(vm)


def _recycled_at(vm: Evidence) -> datetime | None:
    due = recycle_time(vm)
    return due and max(due, vm.now)


def _unscheduled(spells: Sequence[Spell]) -> list[Spell]:
    """As they would have been with no `wake_at`: joined wherever only a boot lies between two."""
    joined: list[Spell] = []
    for spell in spells:
        if joined and joined[-1].scheduled and spell.began_at - joined[-1].ended_at < 2 * BOOT:
            joined[-1] = spell._replace(began_at=joined[-1].began_at)
        else:
            joined.append(spell)
    return joined


def _sleeps(vm: Evidence, began_at: datetime, ended_at: datetime) -> Iterator[Spell]:
    """Those in one silent spell."""
    if not (vm.policy and vm.policy.sleep_after) or began_at + vm.policy.sleep_after >= ended_at:
        return
    active_until = vm.active_until and min(vm.active_until, began_at)
    awake = vm.but(now=max(began_at, vm.now), awake_until=began_at, active_until=active_until)
    while (due := sleep_time(awake, vm.policy)) and max(due, awake.now) < ended_at:
        wake_at = _scheduled_wake(awake, slept_at := max(due, awake.now))
        if not (wake_at and wake_at <= ended_at):
            yield Spell(slept_at, ended_at)
            break
        yield Spell(slept_at, wake_at, scheduled=True)
        awake.now = awake.awake_until = wake_at


def _scheduled_wake(vm: Evidence, slept_at: datetime) -> datetime | None:
    if not (vm.policy and vm.policy.wake_at):
        return None
    asleep = vm.but(now=slept_at, state="sleeping", desired="sleeping", state_since=slept_at)
    return plan(asleep).times.get(Deadline.WAKE)
