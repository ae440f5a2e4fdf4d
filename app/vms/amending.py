"""Changes some fields of a live VM and keeps the rest, the executor's secret among them."""

from collections.abc import Mapping, Sequence
from typing import Any

from app.core.database import Transaction
from app.core.errors import Invalid
from app.vms import registry
from app.vms.registry import Registration, VmSpec

_SPECS = f"SELECT id, state, {', '.join(VmSpec.model_fields)} FROM ebbtide.vms WHERE id = ANY(:ids)"


async def stored_specs(tx: Transaction, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Of the VMs that exist, locked so that no other change is lost. Each has its `state` too."""
    locked = [vm.id for vm in await registry.lock(tx, ids)]
    specs = [row._asdict() for row in await tx.all(_SPECS, ids=locked)] if locked else []
    return {spec.pop("id"): spec for spec in specs}


async def amend(tx: Transaction, id: str, changes: Mapping[str, Any], actor: str) -> None:
    """None puts a field back to its default."""
    for field in changes.keys() - VmSpec.model_fields.keys():
        raise Invalid(f"{field[:60]}: unknown field; a VM has {', '.join(VmSpec.model_fields)}")
    await registry.lock_one(tx, id)
    stored = (await stored_specs(tx, [id]))[id]
    spec = stored | {**changes, "state": None}
    if stored["executor"] and isinstance(spec["executor"], dict):
        spec["executor"] = stored["executor"] | spec["executor"]
    parsed = VmSpec.parse({field: value for field, value in spec.items() if value is not None})
    await registry.register(tx, [Registration(id, parsed)], actor)
