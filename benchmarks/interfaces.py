"""The calls that `width` times, and a check that they leave out no route, page or command.

A word in braces is one of `Subjects`. A route's third word names its body.
"""

import re

import typer
from fastapi.routing import iter_route_contexts

from app.api.server import create_api
from app.cli.main import cli


def _listed(table):
    return [entry.strip() for line in table.splitlines() for entry in line.split("|") if line]


_ROUTES = """
GET /healthz | GET /readyz | GET /openapi.json | GET /guest.pyz | GET /metrics | GET /v1/status
POST /v1/tasks task | POST /v1/tasks/batch tasks | GET /v1/tasks/{task} | GET /v1/tasks/{task}/why
POST /v1/tasks/{task}/heartbeat | POST /v1/tasks/{task}/complete | POST /v1/tasks/{task}/fail reason
POST /v1/tasks/{task}/output chunk | POST /v1/tasks/{task}/reports reports
POST /v1/tasks/{ended}/stopped | GET /v1/tasks/{printed}/output | GET /v1/tasks/{last_in_line}/why
POST /v1/tasks/{task}/cancel | POST /v1/tasks/{ended}/retry | DELETE /v1/tasks/{ended}
GET /v1/tasks | GET /v1/tasks?state=expired | GET /v1/tasks?state=running | GET /v1/tasks?vm={vm}
GET /v1/tasks?state=queued | GET /v1/tasks?target=rare | GET /v1/tasks?agent=rare
GET /v1/tasks?metadata=run=7 | GET /v1/tasks?metadata=repo=web | GET /v1/tasks?id=0123abcd
GET /v1/tasks?order_key=chat-7 | GET /v1/tasks?order_key=long | GET /v1/tasks?idempotency_key=key-7
GET /v1/tasks?tenant=acme | GET /v1/tasks?tenant=tenant-7&state=failed | GET /v1/tasks?priority=10
GET /v1/tasks?not_before=2100-01-01T00:00:00Z | GET /v1/tasks?ended_after=2100-01-01T00:00:00Z
GET /v1/tasks?tenant=acme&state=expired | GET /v1/tasks?limit=1000
PUT /v1/vms/new-{n} vm | PATCH /v1/vms/{vm} owner | GET /v1/vms/{vm} | GET /v1/vms/vm-0000020/why
GET /v1/vms | GET /v1/vms?owner=user7@example.com | GET /v1/vms?owner=ci@example.com
GET /v1/vms?label=slot=77 | GET /v1/vms?label=team=ml | GET /v1/vms?name=box-0 | GET /v1/scan
GET /v1/vms?leaked=true | GET /v1/vms?decision=held | GET /v1/vms?state=waking
GET /v1/vms?search=nothing | GET /v1/vms?prefix=vm-00001 | GET /v1/vms?provider=lab
GET /v1/vms?brake=rate_cap | GET /v1/vms?condition=power_failing | GET /v1/vms?limit=1000
POST /v1/vms/{vm}/activity | POST /v1/vms/{vm}/keep-awake | POST /v1/vms/{vm}/connect
POST /v1/vms/{vm}/report report | POST /v1/signals signals | GET /v1/vms/{vm}/gate
POST /internal/vm/activity taskflow | POST /{admin}/internal/vm/activity taskflow
POST /v1/vms/{vm}/sleep | POST /v1/vms/{vm}/wake | POST /v1/vms/{vm}/hold reason
POST /v1/vms/{vm}/release | DELETE /v1/vms/{vm}/agent | POST /v1/vms/{vm}/recycle
POST /v1/vms/{leaked}/cleanup | DELETE /v1/vms/{vm} | POST /v1/sandboxes sandbox
POST /v1/import import | POST /v1/repair-deadlines?dry_run=true
GET /v1/snapshots | GET /v1/snapshots?owner=user7@example.com | GET /v1/snapshots?vm=vm-0000011
POST /v1/snapshots/1/retain retention
GET /v1/events | GET /v1/events?vm={vm} | GET /v1/events?type=vm.recycled
GET /v1/events?type=vm.registered | GET /v1/events?actor=nobody | GET /v1/events?task={ended}
GET /v1/due | GET /v1/due?action=sleep | GET /v1/report | GET /v1/report?by=label:team
GET /v1/search?q=nothing | GET /v1/search?q=USER7@example.com | GET /v1/search?q=0123abcd
GET /v1/search?q=run=7 | GET /v1/search?q=acme | GET /v1/search?q=vm-0000020
GET /v1/health/providers | GET /v1/health/targets | GET /v1/health/channels
GET /v1/channels/hook/backlog | POST /v1/channels/hook/test
POST /v1/tokens token | GET /v1/tokens | DELETE /v1/tokens/{token}
GET /v1/policies | GET /v1/providers | GET /v1/targets | GET /v1/agents | GET /v1/channels
GET /v1/policies/dev | GET /v1/providers/lab | GET /v1/targets/pool | GET /v1/agents/coder
GET /v1/channels/hook | PUT /v1/agents/new-{n} agents | DELETE /v1/agents/{agents}
PUT /v1/targets/new-{n} targets | DELETE /v1/targets/{targets}
POST /v1/policies/default/simulate timers | POST /v1/apply?dry_run=true fleet
"""

_PAGES = """
GET / | GET /?last=30d | GET /due | GET /find?q=nothing | GET /static/base.css
GET /vms | GET /vms?state=running | GET /vms?q=nothing | GET /vms/vm-0000020
GET /tasks | GET /tasks?state=failed | GET /tasks?q=0123abcd | GET /tasks/{task}
GET /tasks/{task}/text/prompt | GET /tasks/{printed}/output
POST /vms wake_form | POST /tasks cancel_form | GET /confirm/{question} | GET /answers/{answers}
GET /policies | GET /policies?policy=dev&sleep_after=1h | GET /health | GET /health/channels/hook
GET /report | GET /report.csv | GET /login | POST /login login_form | GET /logout | POST /logout
GET /keep/{keep} | POST /keep/{keep} | GET /owner/{owner} | POST /owner/{owner} keep_form
"""

_COMMANDS = """
--help | status | health | due | find nothing | events | report | report --by label:team --csv
task submit hello --target sink | task list | task show {task} | task wait {printed}
task logs {printed} | task cancel {task} | task retry {ended} | task delete {ended} --yes
vm list | vm show {vm} | vm register cli-{n} --provider sink | vm sandbox cli-{n} --provider sink
vm import {inventory} --provider sink | vm activity {vm} | vm sleep {vm} | vm wake {vm}
vm hold {vm} --reason r | vm release {vm} | vm recycle {vm} --yes | vm forget {vm} --yes
vm forget-agent {vm} | vm scan | vm scan --json | vm scan --decision candidate
vm repair-deadlines --dry-run | snapshot list | snapshot retain snap-vm-0000011 --for 30d
provider list | provider show lab | policy list | policy show dev
policy simulate default --sleep-after 30m | target list | target show pool
target put cli-{n} --url {sink} --secret {secret} | target delete {targets} --yes
agents list | agents show coder | agents put cli-{n} | agents delete {agents} --yes
channel list | channel show hook | channel test hook | apply -f {fleet_file} --dry-run
token list | token create cli-{n} --scope read | token revoke {token} | secret
"""

# Each may start a review of the whole fleet, so they come last, and run beside it.
_CHANGES_OF_RULES = """
PUT /v1/policies/new-{n} policies | DELETE /v1/policies/{policies}
PUT /v1/channels/new-{n} channels | DELETE /v1/channels/{channels}
PUT /v1/providers/new-{n} providers | DELETE /v1/providers/{providers}
POST /v1/providers/{providers}/mode mode | POST /v1/providers/{moved}/accept-identity
POST /v1/providers/{deserted}/write-off | POST /v1/pause | POST /v1/resume
policy put cli-{n} --sleep-after 1h | policy delete {policies} --yes
channel put cli-{n} --kind webhook --url {sink} --secret {secret} | channel delete {channels} --yes
provider put cli-{n} --kind http --url {sink} --mode sleep | provider delete {providers} --yes
provider mode {providers} sleep | provider accept-identity {moved} | provider write-off {deserted}
pause | resume
"""

CALLS = _listed(_ROUTES + _PAGES + _COMMANDS + _CHANGES_OF_RULES)

_NOT_TIMED_HERE = {
    "The `idle` benchmark runs them": "up | api | worker | beat | flower",
    "The `edge` and `agent` benchmarks run them": "edge | agent | guest",
    "It is paced for a reader": "demo",
    "They are run once, with no API": "db upgrade | db downgrade | db forget-key | db restored",
}


def is_route(call):
    return call[0].isupper()


def left_out():
    """The routes and commands that are neither timed nor excused."""
    excused = [call for calls in _NOT_TIMED_HERE.values() for call in _listed(calls)]
    commands = [
        command
        for command in _commands(typer.main.get_command(cli))
        if not any(f"{call} ".startswith(f"{command} ") for call in CALLS + excused)
    ]
    routes = [
        (method, route)
        for route in iter_route_contexts(create_api(None).routes)
        for method in sorted(route.methods - {"HEAD"})
    ]
    reached = {_reached(call, routes) for call in filter(is_route, CALLS)}
    return sorted({f"{method} {route.path}" for method, route in routes} - reached) + commands


def _reached(call, routes):
    """The first route that matches, as in the API."""
    wanted, path, *_ = re.split(r"[ ?]", call)
    matches = (r for method, r in routes if method == wanted and r.path_regex.match(path))
    return f"{wanted} {next(matches).path}"


def _commands(group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from (f"{name} {inner}" for inner in _commands(command))
        else:
            yield name
