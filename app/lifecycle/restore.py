"""Makes a restored database safe to start on: it gives up whatever an old copy cannot know."""

from app.core.hub import Hub
from app.core.schema import LIVE_VM
from app.events.log import Event, emit
from app.lifecycle import brakes, evidence
from app.vms import registry

# Any VM may have been in use until now. An imported one that nobody has claimed stays unclaimed.
_ASSUME_ACTIVE = f"""
UPDATE ebbtide.vms SET last_signal = 'a restore',
    active_until = greatest(active_until, ebbtide.now()),
    awake_until = greatest(awake_until, ebbtide.now())
WHERE id = ANY(:ids) AND {LIVE_VM} AND (origin <> 'imported' OR active_until IS NOT NULL)
"""

# These may have had all their deletes, and their refs may now name other machines.
_STOP_DELETING = """
UPDATE ebbtide.recycles SET stage = CASE WHEN is_recycled THEN 'done' ELSE 'finalize' END,
    due_at = CASE WHEN NOT is_recycled THEN ebbtide.now() END, fence = NULL,
    errors = errors || CAST('restored from a backup' AS text)
FROM ebbtide.vms WHERE id = vm AND stage NOT IN ('finalize', 'done')
"""


async def after_restore(hub: Hub, actor: str) -> None:
    """Safe to repeat. It pauses first, so that stopping part-way deletes nothing."""
    await brakes.pause(hub, None, actor)
    async with hub.db.transaction() as tx:
        await tx.run(_STOP_DELETING)
        await emit(tx, Event("fleet.restored", actor=actor))
    after = ""
    while ids := await evidence.live_page(hub.db, after):
        async with hub.db.transaction() as tx:
            await registry.lock(tx, ids)
            await tx.run(_ASSUME_ACTIVE, ids=ids)
        after = ids[-1]
