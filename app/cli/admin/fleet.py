"""The installation as a whole: what needs attention, and the brake that an operator pulls."""

from typing import Annotated, Any

import typer

from app.cli import client, events
from app.cli.admin import insight, report
from app.cli.exits import Exit
from app.cli.options import Json, Provider
from app.cli.output import coloured, count, paint, say, show_facts, show_json, wrapped

commands = typer.Typer()


@commands.command()
def status(
    check: Annotated[bool, typer.Option("--check", help="Exit with 6 on a problem.")] = False,
    json: Json = False,
) -> None:
    """Show what needs attention, which brakes are on, and how to lift them."""
    found = client.get("status")
    if json:
        show_json(found)
    else:
        levels = [alert["level"] for alert in found["alerts"]]
        say(_headline(levels.count("problem"), levels.count("brake")), bold=True)
        for alert in found["alerts"]:
            typer.echo(f"\n{coloured(alert['level'].ljust(7))}  {wrapped(alert['message'], 9)}")
            typer.echo(f"{'':7}  {paint(wrapped(alert['fix'], 9), dim=True)}")
            if alert["examples"]:
                typer.echo(f"{'':7}  {wrapped(_named(alert), 9)}")
        say()
        vms = _tally(found["vms"] | {"leaked": found["leaked"]})
        tasks = _tally(found["tasks"])
        held_back = ", ".join(f"{count(n, 'VM')} by {by}" for by, n in found["braked"].items())
        show_facts({"VMs": vms or "none", "Tasks": tasks or "none open", "Held back": held_back})
    if check and not found["ok"]:
        raise typer.Exit(Exit.BAD_NEWS)


@commands.command()
def pause(provider: Provider = None) -> None:
    """Stop automatic sleeps and deletes. Wakes and tasks go on."""
    client.post("pause", {"provider": provider})
    where, flag = (f" at {provider}", f" --provider {provider}") if provider else ("", "")
    say(f"Paused automatic sleeps and deletes{where}. `ebbtide resume{flag}` undoes this.")


@commands.command()
def resume(provider: Provider = None) -> None:
    """Undo a pause, or lift the brake on a silent provider."""
    client.post("resume", {"provider": provider})
    where = f" {provider}" if provider else ""
    say(f"Resumed{where}. VMs that are due get a full warning time first.")
    for alert in client.get("status")["alerts"]:
        if alert["kind"] == "paused":
            say(f"Still in force: {alert['message']} {alert['fix']}", "yellow")


commands.command()(insight.health)
commands.command()(insight.due)
commands.command()(insight.find)
commands.command()(events.events)
commands.command()(report.report)


def _named(alert: dict[str, Any]) -> str:
    names = ", ".join(alert["names"].get(id, id) for id in alert["examples"])
    more = alert["vms"] - len(alert["examples"])
    if more <= 0:
        return names
    return f"{names} and {more:,} more: `{insight.list_command('vms', alert['filter'])}`"


def _headline(problems: int, brakes: int) -> str:
    braking = f"{count(brakes, 'brake')} {'is' if brakes == 1 else 'are'} on."
    if problems:
        needing = f"{count(problems, 'problem')} need{'s' * (problems == 1)} attention."
        return f"{needing} {braking}" if brakes else needing
    return f"Nothing is failing, but {braking}" if brakes else "All is well."


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{n:,} {state}" for state, n in counts.items() if n)
