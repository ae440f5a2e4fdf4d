"""What happened: the audit log, and the story of one VM or task."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import typer

from app.cli import client
from app.cli.exits import Exit, Failure
from app.cli.inputs import given
from app.cli.options import Json, Limit, list_pages, naming
from app.cli.output import (
    Columns,
    local,
    paint,
    pairs,
    say,
    show_heading,
    show_json,
    show_prose,
    wrapped,
)

_COLUMNS: Columns = {
    "TIME": lambda event: local(event["at"]),
    "TYPE": "type",
    "ABOUT": lambda event: event["task"] or event["vm"] or event["data"].get("name"),
    "ACTOR": "actor",
    "DETAILS": lambda event: pairs(given(**event["data"] | dict.fromkeys(("vm", "task", "name")))),
}


def events(
    vm: Annotated[str | None, naming("vms", "Only about this VM.")] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Only about this task.")] = None,
    type: Annotated[str | None, typer.Option(help="Only this type, such as vm.recycled.")] = None,
    actor: Annotated[str | None, typer.Option(help="Only by this actor, as token:ci.")] = None,
    limit: Limit = None,
    json: Json = False,
) -> None:
    """Show the audit log, newest first."""
    wanted = {"vm": vm, "task": task, "type": type, "actor": actor}
    list_pages("events", _COLUMNS, limit, json, "No events match.", **wanted)


def show_story(path: str, show_details: Callable[[Any], None], as_json: bool) -> None:
    """One sentence, the facts, and a timeline. The log still tells of what has been removed."""
    details = client.find(path)
    try:
        story = client.get(f"{path}/why", tz=_local_zone())
    except Failure as failure:
        if failure.code is not Exit.DENIED or not details:
            raise
        story = {}  # This token may see the thing itself, but not the log.
    if as_json:
        return show_json((details or {}) | story)
    if story:
        show_prose(story["summary"], bold=True)
    if story and details:
        say()
    if details:
        show_details(details)
    if story.get("timeline"):
        show_heading("Timeline")
        for step in story["timeline"]:
            at = local(step["at"])
            typer.echo(f"  {paint(at, dim=True)}  {wrapped(step['text'], len(at) + 4)}")
    return None


def _local_zone() -> str:
    from tzlocal import get_localzone_name

    with suppress(LookupError, ValueError, OSError):  # TZ may be a rule, not a name.
        if name := get_localzone_name():
            return name
    return datetime.now().astimezone().isoformat()[-len("+00:00") :]
