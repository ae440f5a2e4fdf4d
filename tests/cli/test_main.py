import socket
import sys
from importlib.metadata import version
from typing import get_args

import pytest
import typer

from app.api import bodies
from app.cli import client, main
from app.cli.resources import apply
from app.cli.tasks import commands as tasks
from app.cli.vms import views
from app.cli.vms.importing import columns, inventory
from app.config.saved import saved_settings_path
from app.core import fields
from app.lifecycle.decide import analyzer
from app.lifecycle.inventory import importing
from app.tasks.views import TaskState
from app.vms.state import State
from tests.support.api import ADMIN_TOKEN
from tests.support.cli import DOCS, ebbtide, shell


def save(url):
    saved_settings_path().parent.mkdir(parents=True)
    saved_settings_path().write_text(f'public_url = "{url}"\nadmin_token = "{ADMIN_TOKEN}"\n')


async def test_it_uses_what_up_saved(api):
    save(api.url)
    assert (await ebbtide("policy list --json")).json[0]["name"] == "default"


async def test_the_saved_token_never_goes_to_another_url(executor, monkeypatch):
    save("http://127.0.0.1:8400")
    monkeypatch.setenv("EBBTIDE_URL", executor.url)
    assert "set EBBTIDE_TOKEN" in (await ebbtide("pause")).error(4)
    assert not executor.received


async def test_with_no_hub_it_says_how_to_get_one(monkeypatch):
    assert "ebbtide up" in (await ebbtide("status")).error(5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        save(f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "Connection refused" in (await ebbtide("status")).error(5)
    monkeypatch.setenv("EBBTIDE_URL", "hub:8400")
    assert "write it like" in (await ebbtide("status")).error(2)


async def test_another_server_is_not_mistaken_for_the_hub(executor, monkeypatch):
    monkeypatch.setenv("EBBTIDE_URL", executor.url)
    monkeypatch.setenv("EBBTIDE_TOKEN", "any")
    executor.answer = 404
    assert "not as Ebbtide does" in (await ebbtide("pause")).error(5)


async def test_a_token_has_its_scope_until_it_is_revoked(cli, monkeypatch):
    token = (await cli("token create ci --scope read --expires-in 2h")).ok().strip()
    listed = (await cli("token list")).ok()
    assert "in 2 h" in listed and token not in listed
    monkeypatch.setenv("EBBTIDE_TOKEN", token)
    (await cli("vm list")).ok()
    assert "scope admin" in (await cli("pause")).error(4)
    monkeypatch.setenv("EBBTIDE_TOKEN", ADMIN_TOKEN)
    (await cli("token revoke ci")).ok()
    monkeypatch.setenv("EBBTIDE_TOKEN", token)
    assert "revoked" in (await cli("vm list")).error(4)


async def test_a_mistyped_name_gets_a_suggestion(cli, fleet):
    await fleet.add_vm("build-17")
    assert "Did you mean 'status'" in (await cli("staus")).error(2)
    for command, code, meant in [
        ("vm show biuld-17", 3, "build-17"),
        ("vm recycle build17", 3, "build-17"),
        ("policy show defualt", 3, "default"),
        ("vm scan --provider Cloud", 3, "cloud"),
        ("vm list --provider clod", 3, "cloud"),
        ("task submit hi --target poll", 1, "pool"),
    ]:
        assert (await cli(command)).error(code).endswith(f"did you mean {meant!r}?")
    assert "`ebbtide agents list`" in (await cli("agents show x")).error(3)


async def test_status_names_each_brake_and_how_to_lift_it(cli):
    (await cli("pause --provider cloud")).ok()
    assert "`ebbtide resume --provider cloud`" in (await cli("status")).ok()
    assert "Still in force" in (await cli("resume")).ok()
    (await cli("resume --provider cloud")).ok()
    assert "paused" not in (await cli("status")).ok()
    assert (await cli("status --check")).code == 6  # No beat runs here.
    assert (await cli("events --json -n 1")).json[0]["type"].endswith("resumed")


@pytest.mark.parametrize(
    "command", ["vm list --state running --label a=b", "vm scan a --decision held"]
)
async def test_an_api_command_loads_none_of_the_hub(cli, command):
    loaded = (await shell(f"{sys.executable} -X importtime -m app {command}")).err
    assert "No VMs match" in loaded and "app.cli.client" in loaded
    for heavy in ("pydantic", "sqlalchemy", "fastapi", "celery", "rich.console", "dateutil"):
        assert heavy not in loaded


async def test_the_shell_completes_commands_and_names(cli, fleet):
    await fleet.add_vm("build-17")
    complete = "_EBBTIDE_COMPLETE=complete_bash COMP_WORDS='ebbtide {}' COMP_CWORD={} ebbtide\n"
    script = complete.format("vm rec", 2) + complete.format("vm show bu", 3) + "ebbtide --version"
    assert (await shell(script)).ok().split() == [
        *("recycle", "build-17", "ebbtide", version("ebbtide"))
    ]


async def test_a_narrow_locale_is_no_crash(cli, fleet):
    await fleet.add_vm(owner="你好")
    assert (
        "\\u4f60\\u597d" in (await shell("ebbtide vm list", PYTHONIOENCODING="latin-1:strict")).ok()
    )


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        elif command.callback.__module__ != "app.cli.admin.processes":
            yield (*path, name), command


def test_the_reference_has_every_command_and_option():
    page = (DOCS / "reference/cli.md").read_text()
    for path, command in commands(typer.main.get_command(main.cli)):
        assert f"`{' '.join(path)}" in page or f"`KIND {path[-1]}" in page, path
        for option in command.params:
            assert option.param_type_name == "argument" or any(o in page for o in option.opts)


@pytest.mark.parametrize(
    ("ours", "the_hubs"),
    [
        (client.MAX_BODY_BYTES, bodies.MAX_BODY_BYTES),
        (inventory.MAX_ROWS, importing.MAX_ROWS),
        (columns.FIELDS, (*importing.ImportedVm.model_fields,)),
        (apply.MASK, fields.MASK),
        ({*get_args(views.Verdict)}, {*analyzer.Verdict}),
        ({*get_args(views.State)}, {*State}),
        (tasks.State, TaskState),
    ],
)
def test_what_is_restated_to_start_fast_matches_the_hub(ours, the_hubs):
    assert ours == the_hubs
