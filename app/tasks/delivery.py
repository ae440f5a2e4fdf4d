"""One attempt to hand a task to its executor: built from the database the same way every time."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any, NamedTuple

import orjson

from app.core.fields import check_json, storable
from app.core.http import Answer, HttpError
from app.core.hub import Hub, Signer
from app.guest.protocol import sign
from app.tasks.targets import targets
from app.tasks.transitions import MAX_RESULT_BYTES, Ending, SignOfLife, expiry

_BUSY = (409, 429, 503)
_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 3600


class Delivery(NamedTuple):
    """A claimed outbox row, with all of its task's context."""

    task: str
    lane: str
    fence: int
    weight: int
    attempts: int
    orphan: str | None
    may_have_arrived: bool
    last_error: str | None
    probe: bool
    state: str
    rescues: int
    age: float
    expired: bool
    now: float
    prompt: str
    model_params: str
    metadata: str
    target: str | None
    destination: str | None
    agent: str | None
    agent_context: str | None
    vm: str | None
    vm_state: str | None


class Result(StrEnum):
    DELIVERED = "delivered"
    BUSY = "busy"
    FAILING = "failing"
    REJECTED = "rejected"
    # For the rest, nothing was sent.
    VM_ASLEEP = "vm_asleep"
    UNDELIVERABLE = "undeliverable"
    UNNEEDED = "unneeded"


@dataclass(slots=True)
class Outcome:
    result: Result
    news: Ending | SignOfLife | None = None
    error: str | None = None
    retry_after: timedelta | None = None
    may_have_arrived: bool = False


def callback_token(signer: Signer, task: str) -> str:
    return "ebt_task_" + signer.sign(b"task", task)


async def attempt(hub: Hub, signer: Signer, item: Delivery) -> Outcome:
    if item.state != "queued" and not item.rescues:
        return Outcome(Result.UNNEEDED)  # The executor has been heard from since.
    if ending := _obstacle(item):
        return Outcome(Result.UNDELIVERABLE, ending)
    if item.vm and item.vm_state != "running":
        return Outcome(Result.VM_ASLEEP)

    target = targets.read(item.destination)
    body = orjson.dumps(
        {
            "hub_task_id": item.task,
            "prompt": item.prompt,
            "model_params": orjson.Fragment(item.model_params),
            "metadata": orjson.Fragment(item.metadata),
            "agent": item.agent_context and orjson.Fragment(item.agent_context),
            "target_type": target.type,
            "vm": item.vm,
            "previously_accepted": item.state != "queued",
            "callback": {
                "url": f"{hub.settings.public_url}/v1/tasks/{item.task}",
                "token": callback_token(signer, item.task),
            },
        }
    )
    headers = sign(target.secret, item.task, int(item.now), body)
    try:
        answer = await hub.http.request("POST", target.url, headers=headers, body=body)
    except HttpError as error:
        return Outcome(Result.FAILING, error=str(error), may_have_arrived=error.may_have_arrived)

    if answer.ok:
        return Outcome(Result.DELIVERED, _news(item.task, answer.json()))
    if answer.status in _BUSY:
        return Outcome(Result.BUSY, error=str(answer), retry_after=_retry_after(answer, item.now))
    if 400 <= answer.status < 500:
        return Outcome(Result.REJECTED, Ending(item.task, "failed", f"rejected: {answer}"))
    return Outcome(Result.FAILING, error=str(answer), may_have_arrived=answer.status >= 500)


def _obstacle(item: Delivery) -> Ending | None:
    """A task is never sent with part of its context."""

    def failed(reason: str, detail: str) -> Ending:
        return Ending(item.task, "failed", reason, detail)

    if item.expired:
        return expiry(item.task, item.may_have_arrived, item.last_error)
    if item.vm_state in ("recycling", "recycled"):
        return Ending(item.task, "cancelled", "vm_recycled")
    if item.vm is not None and item.vm_state is None:
        return failed("vm_not_found", f"there is no VM {item.vm!r}")
    if item.agent is not None and item.agent_context is None:
        return failed("agent_not_found", f"there is no agent {item.agent!r}")
    if item.destination is None and item.target is not None:
        return failed("target_not_found", f"there is no target {item.target!r}")
    if item.destination is None:
        return failed("executor_not_found", f"VM {item.vm!r} has no executor")
    return None


def _news(task: str, answer: Any) -> Ending | SignOfLife | None:
    """The run's state, if the answer states one."""
    state = answer.get("state") if isinstance(answer, dict) else None
    if state in ("queued", "dispatched", "running"):
        return SignOfLife(task, running=state == "running")
    if state not in ("succeeded", "failed", "cancelled"):
        return None
    reason = answer.get("reason") or (None if state == "succeeded" else "no reason given")
    ending = Ending(task, state, reason and storable(str(reason), 1000))
    try:
        if len(orjson.dumps(check_json(answer.get("result")))) > MAX_RESULT_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        ending.result = answer.get("result")
    except ValueError as error:
        return Ending(task, "failed", "result_refused", f"the run {state}, but its result: {error}")
    return ending


def _retry_after(answer: Answer, now: float) -> timedelta | None:
    header = (answer.retry_after or "").strip()
    try:
        if header.replace(".", "", 1).isdecimal():
            seconds = float(header)
        else:
            moment: datetime = parsedate_to_datetime(header)
            seconds = moment.timestamp() - now
    except (ValueError, OverflowError):
        return None
    return timedelta(seconds=min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT))
