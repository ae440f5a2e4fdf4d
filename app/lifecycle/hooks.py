"""Lifecycle hooks: a task's end may ask for its VM to be recycled.

A hook fires once. One that is skipped is logged, and leaves the VM to its policy.
"""

from collections.abc import Mapping, Sequence

from app.core.database import Transaction
from app.events.log import emit, vm_event
from app.lifecycle import recycles
from app.lifecycle.evidence import PAGE, Evidence
from app.lifecycle.timetable import standing_brake
from app.vms.deadlines import Deadline

_TAKE = """
DELETE FROM ebbtide.hooks
WHERE vm = ANY(:locked) OR NOT EXISTS (SELECT FROM ebbtide.vms WHERE id = vm)
RETURNING vm, 'task ' || task || ' ' || trigger AS hook
"""


async def waiting(tx: Transaction) -> list[str]:
    return await tx.column(f"SELECT vm FROM ebbtide.hooks ORDER BY vm LIMIT {PAGE}")


async def take(tx: Transaction, locked: list[str]) -> dict[str, str]:
    """Comes before the evidence is read, so the hook of a task that ends meanwhile is not lost."""
    return {row.vm: row.hook for row in await tx.all(_TAKE, locked=locked)}


async def run(tx: Transaction, vms: Sequence[Evidence], hooks: Mapping[str, str]) -> set[str]:
    """Returns the VMs that it claimed."""
    claims, skipped = [], []
    for vm in vms:
        if not (hook := hooks.get(vm.id)) or vm.state in ("recycling", "recycled"):
            continue
        if obstacle := _obstacle(vm):
            skipped.append(vm_event("vm.hook_skipped", vm, hook=hook, because=obstacle))
        else:
            claims.append(recycles.Claim(vm, "hook", f"{hook}, and asked for this"))
    await emit(tx, *skipped)
    await recycles.claim(tx, claims)
    return {claim.vm.id for claim in claims}


def _obstacle(vm: Evidence) -> str | None:
    if vm.live_tasks:
        return "live_tasks"
    return "held" if vm.held else standing_brake(vm, Deadline.RECYCLE)
