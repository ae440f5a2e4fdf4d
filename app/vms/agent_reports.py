"""What a VM's agent reports. From its first on, it must keep reporting for the VM to be idle."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Literal

from pydantic import Field

from app.core.errors import Unavailable
from app.core.fields import Duration, Line, Model
from app.core.pass_kinds import Pass
from app.db.database import Row
from app.db.together import Blocked, Together
from app.hub import Hub
from app.vms import signals, state
from app.vms.debounce import Signal
from app.vms.state import AgentStatus

_MISSED_REPORTS = 3
_SIGNS_OF_WORK = ("terminal ", "process:", "file touched:")

_BOOTING = "SELECT id FROM ebbtide.vms WHERE id = ANY(:ids) AND boot_until > ebbtide.now()"


class AgentReport(Model):
    status: Literal["active", "awake", "idle"]
    """`awake` is an open session with no work in it."""
    evidence: list[Line] = Field([], max_length=16)
    interval: Duration = timedelta(seconds=30)
    """When to expect the next report."""


async def record(hub: Hub, id: str, report: AgentReport) -> None:
    """Raises if the VM is unknown or gone."""
    status = "awake" if await _shows_only_a_boot(hub, id, report) else report.status
    # The signal comes first, so that a crash in between cannot leave a busy VM looking idle.
    if status != "idle":
        signal = Signal.ACTIVITY if status == "active" else Signal.KEEP_AWAKE
        await signals.record_one(hub, signal, id, ", ".join(report.evidence)[:200] or "its agent")
    await _note(hub, AgentStatus(id, status, report.interval * _MISSED_REPORTS), key=id)


async def _shows_only_a_boot(hub: Hub, id: str, report: AgentReport) -> bool:
    """Were that activity, a VM that is started every morning would never be recycled."""
    if report.status != "active" or any(s.startswith(_SIGNS_OF_WORK) for s in report.evidence):
        return False
    with suppress(Unavailable):  # Then it is activity, which is kept for the sweep.
        return await _is_booting(hub, id)
    return False


@Together
async def _is_booting(hub: Hub, ids: Sequence[str]) -> list[bool]:
    booting = {*await hub.db.column(_BOOTING, ids=[*ids])}
    return [id in booting for id in ids]


@Together
async def _note(hub: Hub, reports: Sequence[AgentStatus]) -> list[Exception | None]:
    vms = {vm.id: vm for vm in await state.note_agent_reports(hub.db, reports)}
    if any(vm.review for vm in vms.values()):
        hub.wakeups.wake(Pass.SWEEP)
    if providers := {vm.provider for vm in vms.values() if vm.provider}:
        await signals.heard_from(hub, providers)
    return [_refusal(report.vm, vms.get(report.vm)) for report in reports]


def _refusal(id: str, vm: Row | None) -> Exception | None:
    if vm is None:
        return state.unknown_vm(id)
    if vm.blocked:
        return Blocked(f"VM {id!r} is locked by another transaction; try again")
    return None if vm.provider else state.gone_vm(id)
