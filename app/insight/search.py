"""Everything that a line of text names, by kind. Each kind is one of the lists' own filters."""

import re
from collections.abc import AsyncIterator, Iterator
from uuid import UUID

from pydantic import BaseModel

from app.core.errors import Invalid
from app.core.fields import Line, Model
from app.hub import Hub
from app.insight.fleet.views import VmFilter, list_vms
from app.tasks.views import ID_END, TaskFilter, list_tasks

SHOWN = 5

_NAMED = " UNION ALL ".join(
    f"(SELECT '{kind}' AS kind, name FROM ebbtide.{kind} WHERE lower(name) = lower(:text) LIMIT 5)"
    for kind in ("providers", "targets", "agents", "policies", "channels")
)
_ONLY_LOGGED = """
SELECT 1 FROM ebbtide.events
WHERE {noun} = :id AND NOT EXISTS (SELECT FROM ebbtide.{noun}s WHERE id = :id) LIMIT 1
"""


class Query(Model):
    q: Line


class Match(BaseModel):
    id: str
    state: str | None = None
    about: str | None = None
    """A VM's name, or the start of a task's prompt."""


class Group(BaseModel):
    kind: str
    """`vms`, `tasks`, or a kind of resource."""
    by: str
    """What of theirs matched."""
    matches: list[Match]
    more: bool = False
    filter: dict[str, str] | None = None
    """Lists them all, on `GET /v1/{kind}`."""


class Found(BaseModel):
    groups: list[Group]


def searched_for(typed: str) -> str:
    """Checks what was typed into a search box."""
    try:
        return Query.parse({"q": typed}).q
    except Invalid as error:
        raise Invalid(f"the search{str(error).removeprefix('q:')}") from None


async def search(hub: Hub, text: str) -> Found:
    return Found(groups=[group async for group in _groups(hub, text.strip() or text)])


def vm_readings(text: str) -> Iterator[tuple[str, str]]:
    """The filters of VMs that this text could be meant for, the likeliest first."""
    if "=" in text:
        yield "label", text
    yield from ((name, text) for name in ("search", "owner"))


def task_readings(text: str) -> Iterator[tuple[str, str]]:
    if re.fullmatch(ID_END, end := text.lstrip("….")):
        yield "id", end
    if "=" in text:
        yield "metadata", text
    yield from ((name, text) for name in ("idempotency_key", "order_key", "tenant"))


async def _groups(hub: Hub, text: str) -> AsyncIterator[Group]:
    for name, value in vm_readings(text):
        wanted = {name: [value] if name == "label" else value, "limit": SHOWN}
        vms = await list_vms(hub, VmFilter.parse(wanted))
        if found := [Match(id=vm.id, state=vm.state, about=vm.name) for vm in vms.vms]:
            by = "id or name" if name == "search" else name
            yield Group(kind="vms", by=by, matches=found, more=bool(vms.next), filter={name: value})
    for name, value in task_readings(text):
        wanted = {name: [value] if name == "metadata" else value, "limit": SHOWN}
        page = await list_tasks(hub.db, TaskFilter.parse(wanted))
        if found := [Match(id=t.id, state=t.state, about=t.prompt_start) for t in page.tasks]:
            by, more = name.replace("_", " "), bool(page.next)
            yield Group(kind="tasks", by=by, matches=found, more=more, filter={name: value})
    for noun, id, state in (("vm", text, "forgotten"), ("task", _as_uuid(text), "deleted")):
        if id and await hub.db.value(_ONLY_LOGGED.format(noun=noun), id=id):
            yield Group(kind=f"{noun}s", by="id in the log", matches=[Match(id=id, state=state)])
    for kind, name in await hub.db.all(_NAMED, text=text):
        yield Group(kind=kind, by="name", matches=[Match(id=name)])


def _as_uuid(text: str) -> str | None:
    try:
        return str(UUID(text))
    except ValueError:
        return None
