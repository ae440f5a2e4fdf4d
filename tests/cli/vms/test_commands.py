import time

import pytest


async def test_registering_again_changes_only_what_is_given(cli, fleet, executor, monkeypatch):
    monkeypatch.setenv("SECRET", executor.secret)
    flags = f"--executor-url {executor.url} --executor-secret env:SECRET --label team=a --owner x"
    (await cli(f"vm register v --provider cloud --ref m --hourly-cost 0.5 {flags}")).ok()
    vm = (await cli("vm register v --owner y --unset hourly-cost --json")).json
    assert (vm["owner"], vm["labels"], vm["hourly_cost"]) == ("y", {"team": "a"}, None)

    task = await fleet.submit(vm="v")
    await fleet.settle()
    assert (await fleet.task(task)).state == "dispatched"  # So the secret was kept too.
    assert (await cli("vm register v --unset ref --json")).json["ref"] == "v"
    assert "give its --provider" in (await cli("vm register w")).error(2)


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()


async def test_times_are_local_and_say_how_far_off_they_are(cli, fleet, in_tokyo):
    await fleet.add_vm("v", expires_at="2099-01-01T00:00:00Z")
    held = (await cli("vm hold v --reason debugging --for 2h")).ok()
    assert "JST (in 2 h)" in held
    shown = (await cli("vm show v")).ok()
    assert "2099-01-01 09:00:00 JST" in shown and "debugging" in shown
    (await cli("vm release v")).ok()
    assert (await fleet.get("v")).hold is None


async def test_recycle_asks_on_a_terminal_and_shows_holds(cli, fleet, provider):
    await fleet.add_vm("v")
    await fleet.post("vms/v/hold", reason="legal case")
    declined = await cli("vm recycle v", stdin="n\n", terminal=True)
    assert declined.code == 1 and "HELD by admin: legal case" in declined.err
    assert "pass --yes" in (await cli("vm recycle v")).error()
    assert "v" in provider.machines

    assert "Recycled v." in (await cli("vm recycle v", stdin="y\n", terminal=True)).ok()
    assert "v" not in provider.machines
    assert "already recycled" in (await cli("vm recycle v --yes", terminal=True)).ok()


async def test_recycle_deletes_nothing_if_one_name_is_wrong(cli, fleet, provider):
    await fleet.add_vm("v")
    assert "no VM 'other'" in (await cli("vm recycle v other --yes")).error(3)
    assert "name the VMs" in (await cli("vm recycle --yes")).error(2)
    assert provider.count("delete") == 0


async def test_a_forced_recycle_that_leaks_says_so_and_can_be_tried_again(cli, fleet, provider):
    await fleet.add_vm("v")
    provider.script("delete", 500)
    assert "may still exist" in (await cli("vm recycle v --force")).ok()
    assert "leaked" in (await cli("vm list --leaked")).ok()
    provider.heal()
    (await cli("vm recycle --leaked")).ok()
    assert not (await fleet.get("v")).leaked and not provider.machines


async def test_scan_shows_orphans_which_can_be_recycled_by_name(cli, fleet, provider):
    await fleet.idle_vm()
    provider.add("stray")
    await fleet.post("pause")
    await fleet.reconcile()
    assert [vm["decision"] for vm in (await cli("vm scan --json")).json] == ["candidate", "orphan"]
    assert "vm-1" not in (await cli("vm scan --decision orphan")).ok()
    assert "not registered" in (await cli("vm recycle vm-1 stray")).error()
    assert provider.count("delete") == 0
    (await cli("vm recycle stray --yes")).ok()
    assert [*provider.machines] == ["vm-1"]


async def test_one_bad_id_does_not_stop_the_rest(cli, fleet):
    await fleet.add_vm("v")
    assert (await cli("vm sleep nothing v")).code == 3
    await fleet.settle()
    assert (await fleet.get("v")).state == "sleeping"
    (await cli("vm wake v")).ok()
    await fleet.settle()
    assert (await fleet.get("v")).state == "running"
    (await cli("vm activity v --source typing")).ok()
    assert (await fleet.get("v")).last_signal == "typing"


async def test_forgetting_an_agent_or_a_vm_leaves_the_machine(cli, fleet, api, clock, provider):
    await fleet.add_vm("v")
    await fleet.post("vms/v/report", status="idle")
    await clock.advance("1h")
    assert (await fleet.get("v")).decision == "unavailable"
    (await cli("vm forget-agent v")).ok()
    assert (await fleet.get("v")).decision != "unavailable"

    await fleet.post("vms/v/activity")
    (await cli("vm forget v")).ok()
    assert (await api.post("/v1/vms/v/activity")).status == 404
    assert "v" in provider.machines


async def test_repair_puts_back_lost_deadlines_unless_it_is_a_dry_run(cli, fleet, hub):
    await fleet.add_vm()
    await fleet.settle()
    await hub.redis.flushall()
    missing = (await cli("vm repair-deadlines --dry-run --json")).json["missing"]
    assert missing > 0
    assert (
        f"{missing} deadlines missing, {missing} repaired"
        in (await cli("vm repair-deadlines")).ok()
    )
    assert len(await fleet.events(type="fleet.deadlines_repaired")) == 1


async def test_a_vm_is_found_by_name_unless_that_is_ambiguous_or_an_id(cli, fleet, api, provider):
    for id, name in {"i-1": "Ana's box", "i-2": "ci", "i-3": "ci", "i-4": "i-1"}.items():
        await fleet.add_vm(id, name=name)

    assert (await cli("vm show --json", "Ana's box")).json["id"] == "i-1"
    assert (await cli("vm show --json i-1")).json["id"] == "i-1"
    assert (await cli("vm register --owner ana --json", "Ana's box")).json["id"] == "i-1"
    assert "i-2 (cloud), i-3 (cloud)" in (await cli("vm recycle i-4 ci --yes")).error(2)
    assert len(provider.machines) == 4
    (await cli("vm recycle i-2 --yes")).ok()
    assert (await cli("vm wake ci")).ok().startswith("i-3 was already running.")
    found = await api.get((await api.get("/find?q=ana's")).headers["location"])
    assert "/vms/i-1" in found.text and "/vms/i-3" not in found.text


async def test_a_sandboxs_environment_is_printed_as_an_env_file(cli, fleet, api):
    printed = await cli("vm sandbox box --provider cloud --label team=a")

    made = await fleet.post("sandboxes", id="box", provider="cloud")
    assert dict(line.split("=", 1) for line in printed.ok().splitlines()) == made["env"]
    assert (made["env"]["EBBTIDE_URL"], made["vm"]["labels"]) == (api.url, {"team": "a"})


async def test_a_scan_and_an_alert_call_a_vm_by_its_name(cli, fleet, api):
    await fleet.idle_vm(name="build-box")
    await fleet.post("pause")
    await fleet.settle()

    assert "build-box" in (await cli("vm scan")).ok()
    assert "build-box" in (await cli("status")).ok()
    assert "build-box</a>" in (await api.get("/")).text.partition('class="named"')[2][:100]
