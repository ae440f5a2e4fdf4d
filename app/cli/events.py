"""What happened: the audit log, and the story of one VM or task."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from app.cli import client
from app.cli.inputs import given
from app.cli.options import Json, Limit, list_pages, naming
from app.cli.output import Columns, local, paint, pairs, plain, say, show_heading, show_json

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
    story, details = client.get(f"{path}/why", tz=_local_zone()), client.find(path)
    if as_json:
        return show_json((details or {}) | story)
    say(story["summary"], bold=True)
    if details:
        say()
        show_details(details)
    if story["timeline"]:
        show_heading("Timeline")
    for step in story["timeline"]:
        typer.echo(f"  {paint(local(step['at']), dim=True)}  {plain(step['text'])}")
    return None


def _local_zone() -> str | None:
    from tzlocal import get_localzone_name

    try:
        return get_localzone_name()
    except (LookupError, ValueError, OSError):  # A TZ that is a rule, not a name.
        return None
