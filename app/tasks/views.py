"""Tasks as callers see them. A waiting task says what it waits on."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel, Field

from app.core.fields import Duration, Line, Model, Moment, Name, TaskId, pair_readings
from app.db import schema
from app.db.database import Queries, as_array, as_json
from app.db.pages import fitting
from app.db.schema import ALL_LIVE_TASKS, LIVE_TASK_STATES
from app.db.together import Blocked, Together
from app.hub import Hub
from app.tasks.targets import NO_ADDRESS
from app.tasks.transitions import unknown_task

TaskState = Literal[
    "queued", "dispatched", "running", "succeeded", "failed", "cancelled", "expired"
]
WaitingOn = Literal[
    "not_before",
    "order",
    "orphan_sweep",
    "delivery",
    "vm",
    "target_failing",
    "target_full",
    "tenant_full",
    "target_busy",
    "retry",
    "worker",
]

_RECENT = 5000
ID_END = "[0-9A-Fa-f-]{8,36}"
_TESTS = {
    "cursor": "true",
    "limit": "true",
    "not_before": "not_before >= :not_before",
    "ended_after": "ended_at > :ended_after",
}
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


def _is_at(limit: str, tenant: str) -> str:
    return f"""(SELECT ebbtide.in_flight(name, {tenant}) >= CAST(spec->>'{limit}' AS int)
        FROM ebbtide.targets WHERE name = t.target AND spec->>'{limit}' IS NOT NULL)"""


_STORED = """
    t.id, t.state, t.reason, t.detail, t.target, t.vm, t.agent, t.metadata, t.retry_of, t.rescues,
    t.retried_as, t.order_key, t.tenant, t.priority, t.not_before, t.created_at, t.accepted_at,
    t.started_at, t.heard_at, t.ended_at, left(t.prompt, 120) AS prompt_start
"""
_SUMMARY = f"""
    {_STORED}, ahead.task AS behind, t.attempts + coalesce(o.attempts, 0) AS attempts,
    CASE WHEN t.state <> 'queued' THEN NULL
         WHEN t.not_before > ebbtide.now() THEN 'not_before'
         WHEN ahead.task IS NOT NULL THEN 'order'
         WHEN o.task IS NULL THEN 'orphan_sweep'
         WHEN (SELECT (state, desired) <> ('running', 'running') OR {NO_ADDRESS}
               FROM ebbtide.vms v WHERE id = t.vm) THEN 'vm'
         WHEN o.fence IS NOT NULL AND o.due_at > ebbtide.now() THEN 'delivery'
         WHEN b.probe_at IS NOT NULL THEN 'target_failing'
         WHEN {_is_at("max_in_flight", "NULL")} THEN 'target_full'
         WHEN t.tenant IS NOT NULL AND {_is_at("max_per_tenant", "t.tenant")} THEN 'tenant_full'
         WHEN o.due_at > ebbtide.now() AND o.waiting_on <> 'vm' THEN o.waiting_on
         WHEN paced.lane IS NOT NULL THEN 'target_busy'
         ELSE 'worker' END AS waiting_on,
    coalesce(o.last_error, b.last_error, paced.last_error) AS last_error, b.failing_since,
    CASE WHEN t.state = 'queued' AND t.not_before > ebbtide.now() THEN t.not_before
         WHEN o.due_at IS NOT NULL THEN greatest(o.due_at, o.queued_at, b.probe_at, paced.next_at)
    END AS next_attempt_at
"""
_DETAIL = """t.prompt, t.model_params, t.idempotency_key, t.ttl, t.timeout, t.recycle_vm_on,
    t.last_active_at, t.progress, t.result, t.result_truncated,
    coalesce(t.secret_names, '{}') AS secret_names"""
_JOINS = """
LEFT JOIN ebbtide.outbox o ON o.task = t.id LEFT JOIN ebbtide.breakers b USING (lane)
LEFT JOIN ebbtide.throttles paced
    ON paced.lane = o.lane AND paced.next_at > ebbtide.now() - interval '1 s'
LEFT JOIN LATERAL (
    SELECT other.task FROM ebbtide.turns own, LATERAL (
        SELECT task FROM ebbtide.turns
        WHERE order_key = own.order_key AND (place, task) < (own.place, own.task)
        ORDER BY place DESC, task DESC LIMIT 1
    ) other WHERE t.state = 'queued' AND own.task = t.id AND own.place <= ebbtide.now()
) ahead ON true
"""
_ANY = f"SELECT {_SUMMARY}, {_DETAIL} FROM ebbtide.tasks t {_JOINS} WHERE t.id = ANY(:ids)"
# An ended task waits on nothing, and planning those joins takes longer than all the rest.
_ENDED = f"""
SELECT {_STORED}, {_DETAIL}, t.attempts, NULL AS behind, NULL AS waiting_on, NULL AS last_error,
    NULL AS failing_since, NULL AS next_attempt_at
FROM ebbtide.tasks t WHERE t.id = ANY(:ids) AND t.state NOT IN {LIVE_TASK_STATES}
"""


class TaskSummary(BaseModel):
    id: str
    state: TaskState
    reason: str | None
    detail: str | None
    target: str | None
    vm: str | None
    agent: str | None
    order_key: str | None
    tenant: str | None
    priority: int
    not_before: datetime | None
    behind: str | None
    """The task just ahead of it on its `order_key`."""
    prompt_start: str
    metadata: dict[str, Any]
    retry_of: str | None
    retried_as: str | None
    """Its one retry."""
    attempts: int
    rescues: int
    waiting_on: WaitingOn | None
    last_error: str | None
    failing_since: datetime | None
    next_attempt_at: datetime | None
    created_at: datetime
    accepted_at: datetime | None
    started_at: datetime | None
    heard_at: datetime | None
    ended_at: datetime | None


class TaskView(TaskSummary):
    prompt: str
    model_params: dict[str, Any]
    idempotency_key: str | None
    ttl: Duration
    timeout: Duration
    recycle_vm_on: list[str]
    last_active_at: datetime | None
    progress: Any
    result: Any
    result_truncated: bool
    """The result is only the end of what the run printed."""
    secret_names: list[str]


class TaskPage(BaseModel):
    tasks: list[TaskSummary]
    next: str | None


class TaskFilter(Model):
    id: str | None = Field(None, pattern=f"^{ID_END}$")
    """A whole id, or at least its last 8 characters."""
    state: TaskState | None = None
    target: Name | None = None
    vm: Name | None = None
    agent: Name | None = None
    idempotency_key: Line | None = None
    order_key: Line | None = None
    tenant: Line | None = None
    priority: int | None = Field(None, ge=-1000, le=1000)
    not_before: Moment | None = None
    """Tasks that are to start at this time or later."""
    ended_after: Moment | None = None
    metadata: list[Line] = Field([], max_length=8)
    """Each is `key=value`."""
    cursor: TaskId | None = None
    limit: int = Field(100, ge=1, le=1000)


async def get_task(db: Queries, id: str) -> TaskView:
    return await _views(db, id)


async def wait_for_end(hub: Hub, id: str, seconds: float) -> None:
    with hub.news.watch(id, seconds) as watch:
        while await _is_live(hub.db, id) and await watch.changed():
            pass


@Together
async def _is_live(db: Queries, ids: Sequence[str]) -> list[bool]:
    query = "SELECT id, ended_at IS NULL FROM ebbtide.tasks WHERE id = ANY(CAST(:ids AS uuid[]))"
    live: dict[str, bool] = dict(await db.all(query, ids=as_array(ids)))
    return [live.get(id, False) for id in ids]


@Together
async def _views(db: Queries, ids: Sequence[str]) -> list[TaskView | Exception]:
    """Those that do not fit in this batch's share of memory go in a later one."""
    large = [schema.tasks.c[name] for name in ("prompt", "result", "metadata", "model_params")]
    fit = await fitting(db, [*{*ids}], *large, most=8 * 2**20)
    found: dict[str, TaskView] = {}
    for query in (_ENDED, _ANY):
        if rest := [id for id in fit if id not in found]:
            found |= {row.id: TaskView(**row._asdict()) for row in await db.all(query, ids=rest)}
    later = dict.fromkeys(
        {*ids} - {*fit}, Blocked("too many large tasks are being read; try again")
    )
    return [found.get(id) or later.get(id) or unknown_task(id) for id in ids]


async def list_tasks(db: Queries, wanted: TaskFilter) -> TaskPage:
    """Newest first."""
    params = wanted.model_dump(exclude={"metadata"}, exclude_none=True)
    tests = _TESTS | {"id": _id_test(wanted.id or "")}
    where = [tests.get(name, f"{name} = :{name}") for name in params]
    if wanted.state in LIVE_TASK_STATES:
        where.append(ALL_LIVE_TASKS)
    for n, pair in enumerate(wanted.metadata):
        where.append(f"metadata <> '{{}}' AND metadata @> ANY(CAST(:metadata_{n} AS jsonb[]))")
        params[f"metadata_{n}"] = _readings(pair)
    older = "FROM ebbtide.tasks WHERE " + ("id < :cursor" if wanted.cursor else "true")
    matching = " AND ".join(where) or "true"

    searches = [f"SELECT id {older} AND {matching}"]
    if wanted.metadata or wanted.id:
        # The planner cannot tell a common value, best found by reading back from the newest task,
        # from one that is rare or old, best found by its index. So try them in turn.
        recent = f"SELECT * {older} ORDER BY id DESC LIMIT {_RECENT}"
        searches = [f"SELECT id FROM ({recent}) recent WHERE {matching}", f"{searches[0]} OFFSET 0"]
    for search in searches:
        ids = await db.column(
            f"SELECT id FROM ({search}) t ORDER BY id DESC LIMIT :limit + 1", **params
        )
        if len(ids) > wanted.limit:
            break

    columns = schema.tasks.c
    page = await fitting(db, ids[: wanted.limit], columns.metadata, columns.reason, columns.detail)
    query = (
        f"SELECT {_SUMMARY} FROM ebbtide.tasks t {_JOINS} WHERE t.id = ANY(:ids) ORDER BY t.id DESC"
    )
    tasks = [TaskSummary(**row._asdict()) for row in await db.all(query, ids=page)]
    return TaskPage(tasks=tasks, next=page[-1] if page != ids else None)


async def count_ended(db: Queries, state: str, after: datetime, most: int) -> int:
    """How many `list_tasks` has for this `state` and `ended_after`, counted only up to `most`."""
    ended = (
        f"SELECT FROM ebbtide.tasks WHERE state = :state AND {_TESTS['ended_after']} LIMIT :most"
    )
    query = f"SELECT count(*) FROM ({ended}) ended"
    return int(await db.value(query, state=state, ended_after=after, most=most))


def _id_test(end: str) -> str:
    with suppress(ValueError):
        return f"id = '{UUID(end)}'"
    return "right(CAST(id AS text), length(:id)) = lower(:id)"


def _readings(pair: str) -> list[str]:
    """`run=42` finds both the text "42" and the number 42."""
    readings = []
    for key, value in pair_readings(pair):
        readings.append(as_json({key: value}))
        if _LITERAL.fullmatch(value):
            readings.append(f"{{{as_json(key)}: {value}}}")
    return readings
