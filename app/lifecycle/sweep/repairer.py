"""Puts back the deadlines that Redis has lost. It only adds, so it overwrites nothing newer."""

from collections import Counter
from datetime import datetime

from app.core.pass_kinds import Counts, Pass
from app.hub import Hub
from app.lifecycle.decide import evidence
from app.lifecycle.decide.evidence import Evidence
from app.lifecycle.decide.timetable import FLEET_LIMITS, plan
from app.vms import deadlines
from app.vms.deadlines import Deadline

_INTACT = "ebbtide:deadlines-checked"
_CHECK_EVERY_SECONDS = 3600


class DeadlineRepairer:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub

    async def repair(self, *, dry_run: bool = False) -> Counts:
        counts: Counts = Counter(checked=0, missing=0, repaired=0)
        async for vms in evidence.live_pages(self.hub.db):
            present = await deadlines.present(self.hub.redis, [vm.id for vm in vms])
            wanted = {vm.id: _wanted(vm) for vm in vms}
            missing = {
                id: {kind: at for kind, at in times.items() if id not in present[kind]}
                for id, times in wanted.items()
            }
            counts["checked"] += len(vms)
            counts["missing"] += sum(map(len, missing.values()))
            if not dry_run:
                counts["repaired"] += await deadlines.add_missing(self.hub.redis, missing)
        if counts["repaired"]:
            self.hub.wakeups.wake(Pass.SWEEP)
        return counts

    async def repair_if_due(self) -> Counts:
        """The marker expires by itself and is lost with Redis's data: either calls for a repair."""
        if not await self.hub.redis.set(_INTACT, 1, nx=True, ex=_CHECK_EVERY_SECONDS):
            return Counter()
        try:
            return await self.repair()
        except BaseException:
            await self.hub.redis.delete(_INTACT)
            raise


def _wanted(vm: Evidence) -> dict[Deadline, datetime]:
    """With what is already overdue, so that no VM stays stranded past a repair."""
    table = plan(vm)
    waiting = vm.brake in FLEET_LIMITS or vm.wants_last_look
    overdue = {} if waiting else {action: table.times[action] for action in table.ready}
    return table.deadlines(vm) | overdue
