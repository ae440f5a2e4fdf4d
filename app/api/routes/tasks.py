"""Submitting tasks, finding them, and what callers do to them."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

import orjson
from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from app.access import recycle_hooks
from app.access.tokens import Caller, Scope
from app.api.auth import READERS, Admin, Submitter, TheHub, allow
from app.api.intake import json_router
from app.core.answers import Answer
from app.core.errors import Invalid
from app.core.fields import NO_WAIT, Line, Model, TaskId, Wait
from app.core.large_json import SplitList
from app.core.text import parse_json
from app.tasks import operations, submit, views
from app.tasks.transitions import TerminalState
from app.tasks.views import TaskFilter, TaskPage, TaskState, TaskView

router = json_router("tasks")
_MAX_BATCH = 1000
FOLLOWER = allow(Scope.READ, Scope.SUBMIT, own=True)


class NewTask(Model):
    """Only describes the body. The rules are in `ebbtide.submit_tasks`, which SQL callers share."""

    prompt: str
    """Up to 1 MiB of UTF-8."""
    target: str | None = None
    vm: str | None = None
    """With no target, the task goes to this VM's own executor."""
    agent: str | None = None
    model_params: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    idempotency_key: str | None = None
    ttl: str = "24h"
    """How long delivery is tried."""
    timeout: str = "24h"
    """How long it may take once accepted."""
    recycle_vm_on: list[TerminalState | Literal["deleted"]] = []
    """Needs the scope `manage` as well."""
    order_key: str | None = None
    """Tasks with one key run one at a time, in order. A VM's own tasks have the VM's id."""
    tenant: str | None = None
    """Tenants take turns at a target. It is the VM's owner, or else the caller."""
    priority: int = Field(0, ge=-1000, le=1000)
    """Among its tenant's tasks, higher goes first."""
    not_before: str | None = None
    """A time with its zone, or a delay such as `10m`."""
    secrets: dict[str, str] | None = None
    """Variables for the run. They are stored encrypted, never shown, and erased when it ends."""


@dataclass(slots=True)
class Accepted:
    id: str
    state: TaskState


class TaskAnswer(Answer):
    id: str
    state: TaskState


class AcceptedBatch(BaseModel):
    tasks: list[Accepted]


class Retry(Model):
    secrets: dict[str, str] | None = None
    """All that the task had: they were erased when it ended."""


class Cancellation(Model):
    reason: Line | None = None


def _takes(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


_TASK = NewTask.model_json_schema()
_TASKS = {"type": "array", "items": _TASK, "maxItems": _MAX_BATCH}
_BATCH = {"type": "object", "required": ["tasks"], "properties": {"tasks": _TASKS}}


@router.post(
    "/tasks",
    status_code=201,
    openapi_extra=_takes(_TASK),
    responses={200: {"model": Accepted, "description": "The task of this idempotency key"}},
)
async def submit_task(
    hub: TheHub, caller: Submitter, request: Request, response: Response
) -> Accepted:
    recycle_hooks.check_submit(caller, [given := parse_json(body := await request.body())])
    task = await submit.one(hub, given, body, caller.actor)
    response.status_code = 201 if task.created else 200
    return Accepted(task.id, cast(TaskState, task.state))


@router.post(
    "/tasks/batch", status_code=201, openapi_extra=_takes(_BATCH), response_model=AcceptedBatch
)
async def submit_tasks(hub: TheHub, caller: Submitter, request: Request) -> Response:
    """All of them are accepted, or none."""
    if SplitList.is_small(body := await request.body()):
        _tasks_of(parse_json(body))
        written = body[body.index(b"[") : body.rindex(b"]") + 1]
        recycle_hooks.check_submit(caller, given := parse_json(written))
        accepted = await submit.batch(hub, given, written[1:-1], caller.actor)
    else:
        batch = await asyncio.to_thread(_split, caller, body)  # Signals share this event loop.
        accepted = await submit.in_pieces(hub, batch.pieces(), caller.actor)
    tasks = [{"id": id, "state": state} for id, state, _new in accepted]
    return Response(orjson.dumps({"tasks": tasks}), 201, media_type="application/json")


def _tasks_of(batch: object) -> object:
    if not isinstance(batch, dict) or batch.keys() != {"tasks"}:
        raise Invalid('a batch is {"tasks": [...]}, with no other field')
    if not isinstance(batch["tasks"], list):
        raise Invalid(f"tasks: must be a list of up to {_MAX_BATCH:,} tasks")
    return batch["tasks"]


def _split(caller: Caller, body: bytes) -> SplitList:
    batch = SplitList(body, "tasks", _MAX_BATCH)
    if _tasks_of(batch.rest) != []:
        raise Invalid(f"tasks: must be one list of up to {_MAX_BATCH:,} tasks")
    for _, piece in batch.pieces():
        recycle_hooks.check_submit(caller, parse_json(piece))
    return batch


@router.get("/tasks", dependencies=READERS)
async def list_tasks(hub: TheHub, wanted: Annotated[TaskFilter, Query()]) -> TaskPage:
    return await views.list_tasks(hub.db, wanted)


@router.get("/tasks/{task}", dependencies=[FOLLOWER])
async def get_task(hub: TheHub, task: TaskId, wait: Wait = NO_WAIT) -> TaskView:
    """With `wait`, it answers when the task ends or that time is up."""
    if wait:
        await views.wait_for_end(hub, task, wait.total_seconds())
    return await views.get_task(hub.db, task)


@router.post("/tasks/{task}/cancel")
async def cancel(
    hub: TheHub,
    caller: Annotated[Caller, allow(Scope.SUBMIT, own=True)],
    task: TaskId,
    body: Cancellation | None = None,
) -> TaskAnswer:
    await recycle_hooks.check_cancel(hub.db, caller, task)
    answer = await operations.cancel(hub, task, body.reason if body else None, caller.actor)
    return TaskAnswer(id=task, state="cancelled", **dict(answer))


@router.post(
    "/tasks/{task}/retry",
    status_code=201,
    responses={200: {"model": TaskAnswer, "description": "The retry that it already has"}},
)
async def retry(
    hub: TheHub, caller: Submitter, task: TaskId, response: Response, body: Retry | None = None
) -> TaskAnswer:
    """Makes a new task, with `retry_of` set to this one. A task has at most one retry."""
    await recycle_hooks.check_retry(hub.db, caller, task)
    answer = await operations.retry(hub, task, caller.actor, body.secrets if body else None)
    response.status_code = 201 if answer.outcome == "done" else 200
    return TaskAnswer(**dict(answer))


@router.delete("/tasks/{task}", status_code=204)
async def delete_task(hub: TheHub, caller: Admin, task: TaskId) -> None:
    await operations.delete(hub, task, caller.actor)
