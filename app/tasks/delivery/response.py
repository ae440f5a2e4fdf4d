"""What an executor's answer means for a task."""

from dataclasses import dataclass, replace
from datetime import timedelta
from enum import StrEnum
from typing import Any

from pydantic_core import to_json

from app.core.outbound.http import BUSY, Answer
from app.core.text import storable, stored_size
from app.db.schema import LIVE_TASK_STATES
from app.tasks.transitions import MAX_RESULT_BYTES, Ending, SignOfLife

_CONFLICT = 409
_NOT_UNDERSTOOD = (400, 422)
# A proxy that has no route yet, wants a login, or lost patience or its connection; and a server
# that is not ready. None of these is about the task.
_PASSING = (404, 407, 408, 421, 423, 424, 425)
_CUT_OFF = (444, 460, 499)  # Those of nginx and of AWS's load balancer, perhaps after it arrived.
_UNQUOTED = "not taken at the address that the VM gave, whose answers are not shown"


class Result(StrEnum):
    DELIVERED = "delivered"
    BUSY = "busy"
    FAILING = "failing"
    REJECTED = "rejected"
    # For the rest, nothing was sent.
    LANE_BUSY = "lane_busy"
    VM_ASLEEP = "vm_asleep"
    UNDELIVERABLE = "undeliverable"
    UNNEEDED = "unneeded"


@dataclass(frozen=True, slots=True)
class Outcome:
    result: Result
    news: Ending | SignOfLife | None = None
    error: str | None = None
    retry_after: timedelta | None = None
    may_have_arrived: bool = False
    slows_lane: bool = False


ACCEPTED = Outcome(Result.DELIVERED)
_MALFORMED = Outcome(Result.FAILING, error="malformed results", may_have_arrived=True)


def read(answer: Answer, task: str, now: float) -> Outcome:
    if answer.ok:
        news = _news(task, answer.json()) if answer.body else None
        return Outcome(Result.DELIVERED, news) if news else ACCEPTED
    if answer.status in (*BUSY, _CONFLICT):
        slows = answer.status != _CONFLICT  # That one may be about this task alone.
        return Outcome(
            Result.BUSY, error=str(answer), retry_after=answer.wait(now), slows_lane=slows
        )
    if 400 <= answer.status < 500 and answer.status not in _PASSING + _CUT_OFF:
        return Outcome(Result.REJECTED, Ending(task, "failed", f"rejected: {answer}"))
    arrived = answer.status >= 500 or answer.status in _CUT_OFF
    return Outcome(Result.FAILING, error=str(answer), may_have_arrived=arrived)


def read_with_secrets(answer: Answer, task: str, now: float) -> Outcome:
    """An executor that does not say that it took them cannot have found the task either."""
    outcome, said = read(answer, task, now), answer.json()
    understood = isinstance(said, dict) and said.get("secrets") is True
    if outcome.result is Result.DELIVERED and understood:
        return outcome
    if outcome.result is Result.DELIVERED or answer.status in _NOT_UNDERSTOOD:
        detail = f"its executor does not support secrets (it answered HTTP {answer.status})"
        return Outcome(Result.REJECTED, Ending(task, "failed", "secrets_unsupported", detail))
    # An error page may quote the request.
    status = f"HTTP {answer.status}"
    news = outcome.news and Ending(task, "failed", f"rejected: {status}")
    return replace(outcome, news=news, error=outcome.error and status)


def read_batch(answer: Answer, tasks: list[str], now: float) -> list[Outcome]:
    """A 2xx accepts every task but those that `results` gives an answer of their own."""
    if not answer.ok:
        return [read(answer, task, now) for task in tasks]
    document = answer.json()
    results = document.get("results", {}) if isinstance(document, dict) else {}
    if not isinstance(results, dict) or (document is None and answer.body.startswith(b"{")):
        return [_MALFORMED] * len(tasks)
    return [
        _read_entry(results[task], task, now) if task in results else ACCEPTED for task in tasks
    ]


def unquoted(outcome: Outcome) -> Outcome:
    """Without a word of the answer, which the task's token could read. Results come by callback."""
    if outcome is ACCEPTED:
        return outcome
    news = outcome.news
    if isinstance(news, Ending):
        rejected = outcome.result is Result.REJECTED
        news = Ending(news.task, "failed", f"rejected: {_UNQUOTED}") if rejected else None
    return replace(outcome, news=news, error=outcome.error and _UNQUOTED)


def _read_entry(entry: Any, task: str, now: float) -> Outcome:
    status = entry.get("status", 200) if isinstance(entry, dict) else None
    if not isinstance(status, int):
        return _MALFORMED
    return read(Answer(status, to_json(entry), str(entry.get("retry_after"))), task, now)


def _news(task: str, answer: Any) -> Ending | SignOfLife | None:
    """The run's state, if the answer states one."""
    state = answer.get("state") if isinstance(answer, dict) else None
    if state in LIVE_TASK_STATES:
        return SignOfLife(task, running=state == "running")
    if state not in ("succeeded", "failed", "cancelled"):
        return None
    reason = answer.get("reason") or (None if state == "succeeded" else "no reason given")
    ending = Ending(task, state, reason and storable(str(reason), 1000), stopped=True)
    try:
        if stored_size(answer.get("result")) > MAX_RESULT_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        ending.result = answer.get("result")
        ending.result_truncated = answer.get("result_truncated") is True
    except ValueError as error:
        detail = f"the run {state}, but its result: {error}"
        return Ending(task, "failed", "result_refused", detail, stopped=True)
    return ending
