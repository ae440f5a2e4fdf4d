"""Accepts tasks. The rules are in db/functions/submit.sql.

A task goes to PostgreSQL as its caller wrote it, so that numbers keep every digit. Only its secrets
are taken out first, and travel encrypted beside it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from app.core.errors import Invalid, Refusal
from app.core.pass_kinds import Pass
from app.core.text import parse_json
from app.db.database import Queries, as_json
from app.db.together import Blocked, Together
from app.hub import Hub
from app.tasks import secrets

_SUBMIT = """
SELECT json_agg(json_build_array(id, state, created))
FROM ebbtide.submit_tasks(CAST(:tasks AS jsonb), CAST(:extras AS jsonb), :wait)
"""


class Submitted(NamedTuple):
    id: str
    state: str
    created: bool


@dataclass(slots=True)
class Submission:
    tasks: bytes
    """The contents of a JSON list."""
    extras: list[dict[str, Any]]
    """For each, who submits it, and its encrypted secrets."""


async def one(hub: Hub, task: Any, written: bytes, actor: str) -> Submitted:
    return await _each(hub, _submission(hub, [task], written, actor), size=len(written))


async def batch(hub: Hub, tasks: Sequence[Any], written: bytes, actor: str) -> list[Submitted]:
    """All of them, or none."""
    with _numbered_from(0):
        accepted = await store(hub.db, [_submission(hub, tasks, written, actor)])
    hub.wakeups.wake(Pass.DELIVER)
    return accepted


async def in_pieces(hub: Hub, pieces: Iterable[tuple[int, bytes]], actor: str) -> list[Submitted]:
    """All or none, of a batch that would take PostgreSQL a gigabyte to parse at once."""
    accepted: list[Submitted] = []
    async with hub.db.transaction() as tx:
        for first, piece in pieces:
            with _numbered_from(first):
                some = _submission(hub, parse_json(piece), piece[1:-1], actor)
                accepted += await store(tx, [some])
        tx.wake(Pass.DELIVER)
    return accepted


async def store(db: Queries, given: Sequence[Submission], *, wait: bool = True) -> list[Submitted]:
    """A refusal says which task is at fault, in `item`.

    Unless it may `wait`, it refuses tasks whose VM is locked, and says which in `blocked`.
    """
    accepted = await db.value(
        _SUBMIT,
        tasks=f"[{b','.join(each.tasks for each in given).decode()}]",
        extras=as_json([extra for each in given for extra in each.extras]),
        wait=wait,
    )
    return [Submitted(*task) for task in accepted or ()]


def _submission(hub: Hub, tasks: Sequence[Any], written: bytes, actor: str) -> Submission:
    """`written` is `tasks` as the caller wrote them, between the brackets of a list."""
    if b"\\u0000" in written and b"\\u0000" in written.replace(b"\\\\", b""):
        raise Invalid("a task cannot hold a NUL character (\\u0000); remove it or use base64")
    if not any(map(_has_secrets, tasks)):
        return Submission(written, [{"by": actor}] * len(tasks))
    exact = json.loads(b"[%b]" % written, parse_float=orjson.Fragment, parse_int=orjson.Fragment)
    extras = []
    for n, task in enumerate(exact):
        try:
            sealed = secrets.seal(hub.cipher, task.pop("secrets") if _has_secrets(task) else None)
        except Invalid as error:
            raise Invalid(str(error), item=n) from None
        extras.append({"by": actor} | sealed)
    return Submission(orjson.dumps(exact)[1:-1], extras)


@Together
async def _each(hub: Hub, given: Sequence[Submission]) -> list[Submitted | Exception]:
    """A task that is refused is taken out, and the rest go again."""
    outcomes: dict[int, Submitted | Exception] = {}
    while left := [n for n in range(len(given)) if n not in outcomes]:
        db = hub.db if len(left) == 1 else hub.db.impatient
        try:
            stored = await store(db, [given[n] for n in left], wait=False)
            outcomes |= zip(left, stored, strict=True)
            hub.wakeups.wake(Pass.DELIVER)
        except Refusal as refusal:
            outcomes |= {left[n]: error for n, error in _blamed(refusal).items()}
    return [outcomes[n] for n in range(len(given))]


def _blamed(refusal: Refusal) -> Mapping[int, Exception]:
    if isinstance(blocked := refusal.facts.get("blocked"), list):
        return {n: Blocked(str(refusal)) for n in blocked}
    if isinstance(item := refusal.facts.get("item"), int):
        return {item: type(refusal)(str(refusal), **refusal.facts | {"item": 0})}
    raise refusal


@contextmanager
def _numbered_from(first: int) -> Iterator[None]:
    """Makes a refusal name its task's place in the whole batch."""
    try:
        yield
    except Refusal as refusal:
        if not isinstance(item := refusal.facts.get("item"), int):
            raise
        facts = refusal.facts | {"item": first + item}
        raise type(refusal)(f"tasks.{first + item}.{refusal}", **facts) from None


def _has_secrets(task: object) -> bool:
    return isinstance(task, dict) and "secrets" in task
