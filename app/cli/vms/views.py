"""`ebbtide vm list`, `show` and `scan`. None of them changes anything."""

from collections import Counter
from typing import Annotated, Any, Literal

import typer

from app.cli import client, events
from app.cli.client import at
from app.cli.inputs import given
from app.cli.options import Json, Limit, Provider, SomeVms, Vm, list_pages, naming
from app.cli.output import Columns, count, pairs, relative, remark, show_facts, show_list, when

State = Literal["running", "sleeping", "waking", "missing", "recycling", "recycled"]
Verdict = Literal[
    "candidate",
    "historical_uncertain",
    "orphan",
    "unwatched",
    "missing",
    "unavailable",
    "held",
    "disabled",
    "deadline_missing",
    "not_due",
    "already_recycled",
    "not_found",
]
_Decision = Annotated[
    Verdict | None, typer.Option(metavar="NAME", help="Only with this decision, such as orphan.")
]
_IDS_PER_CALL = 100


def _state(vm: Any) -> Any:
    return "leaked" if vm.get("leaked") else vm["state"]


def _next(vm: Any, action: str) -> str | None:
    """A time that has passed is one that a brake holds back, not one at which it happened."""
    text = relative(vm[f"{action}_at"])
    return "due" if text and text.endswith("ago") else text


_COLUMNS: Columns = {
    "ID": "id",
    "STATE": _state,
    "PROVIDER": "provider",
    "POLICY": "policy",
    "ACTIVE": lambda vm: relative(vm["last_active_at"]),
    "RECYCLE": lambda vm: _next(vm, "recycle") or vm["decision"].replace("already_recycled", ""),
    "BRAKE": "brake",
    "NAME": "name",
    "OWNER": "owner",
}
_FINDINGS: Columns = {
    "ID": "id",
    "PROVIDER": "provider",
    "STATE": "state",
    "DECISION": "decision",
    "RECYCLE": lambda vm: _next(vm, "recycle"),
    "NAME": "name",
    "REASON": "reason",
}


def list_vms(
    state: Annotated[State | None, typer.Option(help="Only in this state.")] = None,
    provider: Provider = None,
    policy: Annotated[str | None, naming("policies", "Only under this policy.")] = None,
    name: Annotated[str | None, typer.Option(help="Only with this name.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner's.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only with this. Repeatable.")
    ] = None,
    decision: _Decision = None,
    brake: Annotated[str | None, typer.Option(help="Only those that it holds back.")] = None,
    condition: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only in this, such as power_failing.")
    ] = None,
    search: Annotated[str | None, typer.Option(help="Only with this in the id or name.")] = None,
    leaked: Annotated[bool, typer.Option("--leaked", help="Only leaked VMs.")] = False,
    prefix: Annotated[str | None, typer.Option(help="Only ids that start so.")] = None,
    limit: Limit = None,
    json: Json = False,
) -> None:
    """List VMs, by id."""
    _must_exist(providers=provider, policies=policy)
    wanted: dict[str, Any] = {"state": state, "provider": provider, "policy": policy}
    wanted |= {"owner": owner, "label": label, "decision": decision, "brake": brake}
    wanted |= {"leaked": leaked or None, "prefix": prefix, "name": name}
    wanted |= {"condition": condition, "search": search}
    none_yet = "No VMs yet: `ebbtide vm register` or `ebbtide vm import`."
    empty = "No VMs match." if any(wanted.values()) else none_yet
    list_pages("vms", _COLUMNS, limit, json, empty, **wanted)


def show(id: Vm, json: Json = False) -> None:
    """Say what keeps a VM up, or why it ended, and what comes next."""
    events.show_story(at("vms", id), _show_details, json)


def _show_details(vm: dict[str, Any]) -> None:
    active = when(vm["last_active_at"])
    facts = {
        "VM": vm["id"],
        "Name": vm["name"],
        "State": f"{_state(vm)} since {when(vm['missing_since'] or vm['state_since'])}",
        "Decision": f"{vm['decision']}: {vm['reason'].removeprefix('held: ')}",
        "Brake": vm["brake"],
        "Obstacle": vm["obstacle"],
        "Hold": vm["hold"] and _describe_hold(vm["hold"]),
        "Provider": f"{vm['provider']} (mode {vm['mode']})",
        "Ref": vm["ref"] if vm["ref"] != vm["id"] else None,
        "Provider's error": vm["power_error"] or vm["sleep_refusal"],
        "Policy": vm["policy"],
        "Owner": vm["owner"],
        "Labels": pairs(vm["labels"]),
        "Executor": vm["executor"] and vm["executor"]["url"],
        "Agent": vm["agent_status"],
        "Measured": vm.get("measured") and _describe_figures(vm["measured"]),
        "Readings cover": vm.get("measured") and _describe_coverage(vm["measured"]),
        "Open tasks": vm["live_tasks"] or None,
        "Hourly cost": vm["hourly_cost"],
        "Created": f"{when(vm['created_at'])}, {vm['origin']}",
        "Last active": f"{active}, {vm['last_signal'] or 'a task'}" if active else "never",
        "Sleep": when(vm["sleep_at"]),
        "Wake": when(vm["wake_at"]),
        "Warning": when(vm["warn_at"]),
        "Recycle": when(vm["recycle_at"]),
        "Expires": when(vm["expires_at"]),
    }
    if record := vm["recycle"]:
        facts |= {
            "Method": f"{record['method']}, by {record['actor']}",
            "Delete attempts": record["attempts"],
            "Last error": record["errors"][-1] if record["errors"] else None,
            "Next attempt": when(record["next_attempt_at"]),
            "Snapshot": record["snapshot"],
        }
    show_facts(facts)


def _describe_figures(measured: dict[str, Any]) -> str:
    figures = [
        f"{name} {measured[key]:,.1f}{unit}" + (f" (active above {limit:g})" if limit else "")
        for key, name, unit in (("cpu", "CPU", "% of a core"), ("network", "network", " KiB/s"))
        for limit in [measured["thresholds"][key]]
        if measured[key] is not None
    ]
    return f"{', '.join(figures)}, {relative(measured['read_at'])}" if figures else "no figures yet"


def _describe_coverage(measured: dict[str, Any]) -> str | None:
    start, end = when(measured["covered_from"]), when(measured["covered_until"])
    return start and f"{start} to {end}"


def _describe_hold(hold: dict[str, Any]) -> str:
    return f"{hold['reason']} (by {hold['by']}, until {when(hold['until']) or 'released'})"


def scan(
    ids: SomeVms = None, provider: Provider = None, decision: _Decision = None, json: Json = False
) -> None:
    """Show each VM's decision and its reason, orphans included."""
    _must_exist(providers=provider)
    wanted = {"provider": provider, "decision": decision}
    found = findings(ids, **wanted) if ids else [*client.every("scan", "vms", **wanted)]
    show_list(found, _FINDINGS, json, "No VMs match.")
    if found and not json:
        tally = Counter(vm["decision"] for vm in found).most_common()
        remark(f"{count(len(found), 'VM')}: {', '.join(f'{n:,} {name}' for name, n in tally)}.")


def _must_exist(**names: str | None) -> None:
    """A mistyped filter must not read as an empty fleet."""
    for plural, name in given(**names).items():
        client.get(at(plural, name))


def findings(ids: list[str], **wanted: str | None) -> list[dict[str, Any]]:
    pages = (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))
    return [vm for page in pages for vm in client.get("scan", id=page, **wanted)["vms"]]
