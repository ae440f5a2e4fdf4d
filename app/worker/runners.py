"""What each kind of pass runs."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from app.core.pass_kinds import Counts, Pass
from app.db.database import is_outage
from app.hub import Hub
from app.insight.health.samples import take_sample
from app.lifecycle.inventory.reconcile import Reconciler
from app.lifecycle.measure.measurer import Measurer
from app.lifecycle.power.keeper import PowerKeeper
from app.lifecycle.recycle.recycler import Recycler
from app.lifecycle.recycle.snapshots import SnapshotReaper
from app.lifecycle.sweep.loop import sweep
from app.lifecycle.sweep.warnings import WarningNotifier
from app.maintenance.upkeep import upkeep
from app.passes import failures
from app.passes.loop import Work, drain
from app.passes.slots import Slot
from app.tasks.delivery.dispatcher import Dispatcher
from app.tasks.orphans import recover_orphans

Runner: TypeAlias = Callable[[Hub, Slot], Awaitable[Counts]]


def _draining(work: Callable[[Hub], Work[Any, Any]]) -> Runner:
    return lambda hub, slot: drain(work(hub), slot)


async def _upkeep(hub: Hub, slot: Slot) -> Counts:
    counts = await upkeep(hub, slot) + await take_sample(hub)
    return counts + await drain(SnapshotReaper(hub), slot)


_RUNNERS: dict[Pass, Runner] = {
    Pass.DELIVER: _draining(Dispatcher),
    Pass.ORPHANS: recover_orphans,
    Pass.SWEEP: sweep,
    Pass.DELETE: _draining(Recycler),
    Pass.POWER: _draining(PowerKeeper),
    Pass.NOTIFY: _draining(WarningNotifier),
    Pass.RECONCILE: _draining(Reconciler),
    Pass.MEASURE: _draining(Measurer),
    Pass.UPKEEP: _upkeep,
}


async def run(kind: Pass, hub: Hub, slot: Slot) -> Counts:
    """One pass, with its failures noted for `status`. An outage has alerts of its own."""
    try:
        counts = await _RUNNERS[kind](hub, slot)
    except Exception as error:
        if not is_outage(error):
            await failures.note(
                hub.redis, kind, f"{type(error).__name__}: {error}".partition("\n")[0]
            )
        raise
    if counts["errors"]:
        await failures.note(hub.redis, kind, f"it could not handle {counts['errors']} of its rows")
    return counts
