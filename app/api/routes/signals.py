"""How platforms and agents say that a VM is in use. 404 is an unknown VM, 410 one that is gone."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import BaseModel, Field

from app.access.tokens import Caller, Scope, identify
from app.api.auth import TheHub, allow, require
from app.api.intake import json_router
from app.core.fields import Line, Model, Moment, Name, Text, Url
from app.hub import Hub
from app.lifecycle.recycle import by_name
from app.vms import agent_reports, signals
from app.vms.agent_reports import AgentReport
from app.vms.debounce import Signal
from app.vms.signals import Refused

MAX_SIGNALS = 10_000

router = json_router("signals")
taskflow_router = json_router("signals", prefix="")

_Reporter = Annotated[Caller, allow(Scope.SIGNAL, own=True)]
_Ids = Annotated[list[Text], Field(max_length=MAX_SIGNALS)]
_SOURCE = "reported by the platform"


class Activity(Model):
    source: Line = _SOURCE
    """What happened, such as `terminal input`. It is shown when someone asks why."""
    at: Moment | None = None
    """When, if not just now."""


class Connection(Model):
    executor_url: Url | None = None
    """The executor's new address. It needs the VM's own token, or `manage` as well."""


class Batch(Model):
    activity: _Ids = []
    keep_awake: _Ids = []


class TaskflowActivity(BaseModel):
    """Other fields are ignored: this sender is not ours, and refusing it would lose activity."""

    vm_id: Name
    last_active_at: float | None = None
    """In epoch seconds. Anything but a positive number is now."""


@router.post("/vms/{vm}/activity", status_code=204)
async def activity(hub: TheHub, _: _Reporter, vm: Name, body: Activity | None = None) -> None:
    """Postpones sleep, warning and recycle."""
    body = body or Activity()
    await signals.record_one(hub, Signal.ACTIVITY, vm, body.source, body.at)


@router.post("/vms/{vm}/keep-awake", status_code=204)
async def keep_awake(hub: TheHub, _: _Reporter, vm: Name) -> None:
    """Postpones sleep, and nothing else."""
    await signals.record_one(hub, Signal.KEEP_AWAKE, vm, "keep-awake")


@router.post("/vms/{vm}/connect", status_code=204)
async def connect(hub: TheHub, caller: _Reporter, vm: Name, body: Connection | None = None) -> None:
    """A keep-awake from a VM that has come up. If it was recycled, it is deleted again."""
    url = body.executor_url if body else None
    if url and caller.vm != vm:
        require(caller, Scope.MANAGE)
    await by_name.connect(hub, vm, url, caller.actor, vouched_for=caller.may(Scope.MANAGE))


@router.post("/vms/{vm}/report", status_code=204)
async def agent_report(hub: TheHub, _: _Reporter, vm: Name, report: AgentReport) -> None:
    """After its first report, a running VM that misses three is `unavailable` and left alone."""
    await agent_reports.record(hub, vm, report)


@router.post("/signals", dependencies=[allow(Scope.SIGNAL)])
async def many_signals(hub: TheHub, batch: Batch) -> Refused:
    try:
        active = await signals.record(hub, Signal.ACTIVITY, batch.activity, _SOURCE)
    finally:
        awake = await signals.record(hub, Signal.KEEP_AWAKE, batch.keep_awake, "keep-awake")
    return Refused(
        gone=sorted({*active.gone, *awake.gone}), unknown=sorted({*active.unknown, *awake.unknown})
    )


@taskflow_router.post("/internal/vm/activity", dependencies=[allow(Scope.SIGNAL)])
async def taskflow_activity(hub: TheHub, report: TaskflowActivity) -> dict[str, int | str]:
    return await _record_taskflow(hub, report)


@taskflow_router.post("/{token}/internal/vm/activity")
async def taskflow_activity_by_path(
    hub: TheHub, token: Text, report: TaskflowActivity
) -> dict[str, int | str]:
    """For a sender that can only be given a base URL."""
    require(await identify(hub, token), Scope.SIGNAL)
    return await _record_taskflow(hub, report)


async def _record_taskflow(hub: Hub, report: TaskflowActivity) -> dict[str, int | str]:
    far_future = 2**34  # Counts as now, as any future time does.
    seconds = min(report.last_active_at or 0, far_future)
    at = datetime.fromtimestamp(seconds, UTC) if seconds > 0 else None
    await signals.record_one(hub, Signal.ACTIVITY, report.vm_id, "taskflow", at)
    return {"code": 0, "message": "success"}
