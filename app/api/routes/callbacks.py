"""What an executor reports of a task, with that task's token. 410 means: stop the run."""

import asyncio
from typing import Annotated, Any, Literal, Self, cast

from fastapi import Request
from pydantic import BaseModel, Field, model_validator

from app.access.tokens import is_callback_token
from app.api.auth import TheHub, allow
from app.api.intake import json_router
from app.api.routes.tasks import Accepted
from app.core.errors import Refusal, Unauthenticated
from app.core.fields import Line, Model, TaskId
from app.core.text import json_within
from app.hub import Hub
from app.tasks import callbacks
from app.tasks.callbacks import Report
from app.tasks.output import Chunk
from app.tasks.transitions import MAX_RESULT_BYTES, Ending
from app.tasks.views import TaskState

MAX_REPORTS = 1000

router = json_router("callbacks")
_EXECUTOR = [allow(own=True)]


class Heartbeat(Model):
    progress: Annotated[Any, json_within(16 * 1024)] = None
    """With progress, a heartbeat is activity on the VM. Without, it only keeps the VM awake."""


class Completion(Model):
    result: Annotated[Any, json_within(MAX_RESULT_BYTES)] = None
    result_truncated: bool = False
    """The result is only the end of what the run printed."""


class Failure(Model):
    reason: Line


class RunReport(Heartbeat, Completion):
    """A heartbeat, with whatever else there is to say of one task."""

    task: TaskId
    token: str
    output: list[Chunk] = Field([], max_length=2)
    state: Literal["running", "succeeded", "failed", "stopped"] = "running"
    reason: Line | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({chunk.stream for chunk in self.output}) < len(self.output):
            raise ValueError("output: give at most one chunk of each stream")
        if (self.state == "failed") != (self.reason is not None):
            raise ValueError("reason: is needed for the state `failed`, and only for that")
        return self

    def as_report(self) -> Report:
        report = Report(self.task, True, self.progress, self.output)
        if self.state == "succeeded":
            report.ending = _success(self.task, self)
        elif self.state == "failed":
            report.ending = _failure(self.task, self.reason)
        report.stopped = self.state == "stopped"
        return report


class Reports(Model):
    reports: list[Any] = Field(max_length=MAX_REPORTS)
    """Each has `task` and `token`, and any of `progress`, `output`, `state`, `result`,
    `result_truncated` and `reason`. One that is wrong is refused by itself."""


class Answers(BaseModel):
    results: list[dict[str, Any]]
    """In the same order. Each has the `status` that a call of its own would get."""


def _success(task: str, body: Completion) -> Ending:
    return Ending(task, "succeeded", None, None, body.result, body.result_truncated, stopped=True)


def _failure(task: str, reason: str | None) -> Ending:
    return Ending(task, "failed", reason, stopped=True)


async def _answer(hub: Hub, request: Request, report: Report) -> Accepted:
    state = await callbacks.report(hub, report, len(await request.body()))
    return Accepted(report.task, cast(TaskState, state))


@router.post("/tasks/{task}/heartbeat", dependencies=_EXECUTOR)
async def heartbeat(
    hub: TheHub, request: Request, task: TaskId, body: Heartbeat | None = None
) -> Accepted:
    return await _answer(hub, request, Report(task, True, body.progress if body else None))


@router.post("/tasks/{task}/complete", dependencies=_EXECUTOR)
async def complete(
    hub: TheHub, request: Request, task: TaskId, body: Completion | None = None
) -> Accepted:
    return await _answer(hub, request, Report(task, ending=_success(task, body or Completion())))


@router.post("/tasks/{task}/output", dependencies=_EXECUTOR)
async def add_output(hub: TheHub, request: Request, task: TaskId, body: Chunk) -> Accepted:
    """What is already stored is skipped. 409, with `next`, if there would be a gap."""
    return await _answer(hub, request, Report(task, output=[body]))


@router.post("/tasks/{task}/fail", dependencies=_EXECUTOR)
async def fail(hub: TheHub, request: Request, task: TaskId, body: Failure) -> Accepted:
    return await _answer(hub, request, Report(task, ending=_failure(task, body.reason)))


@router.post("/tasks/{task}/stopped", status_code=204, dependencies=_EXECUTOR)
async def stopped(hub: TheHub, task: TaskId) -> None:
    """After a 410: the run is over, so the next task with its `order_key` may start."""
    await callbacks.report(hub, Report(task, stopped=True), 0)


@router.post("/tasks/{task}/reports", dependencies=_EXECUTOR)
async def many_reports(hub: TheHub, request: Request, task: TaskId, body: Reports) -> Answers:
    """For many tasks at once, each with its own token. The path names any one of them."""
    signer, size = await hub.signer(), len(await request.body()) // max(len(body.reports), 1)

    async def take(given: object) -> dict[str, Any]:
        try:
            run = RunReport.parse(given)
            if not is_callback_token(signer, run.token, run.task):
                raise Unauthenticated("this token is not this task's")
            return {"status": 200, "state": await callbacks.report(hub, run.as_report(), size)}
        except Refusal as refusal:
            return {"status": refusal.status, "detail": str(refusal)} | refusal.facts

    return Answers(results=await asyncio.gather(*map(take, body.reports)))
