"""Absence is not deletion, and another backend's answers are nobody's."""

from datetime import timedelta

import pytest

from tests.support.lifecycle import add_vms, after, alerts, logged, state


async def vanish(fleet, *refs):
    hidden = {ref: fleet.provider.machines.pop(ref) for ref in refs}
    await fleet.reconcile()
    await fleet.reconcile()  # One of the many listings that come during the grace.
    return hidden


async def states(fleet, vms):
    return {await state(fleet, vm) for vm in vms}


@pytest.fixture
async def pinned(fleet, provider):
    """A VM with a unique id, seen at a backend with an identity, whose denials are final."""
    await fleet.change_provider(denials_are_final=True)
    provider.identity = "account 1"
    await fleet.reconcile()
    vm = await fleet.add_vm()
    provider.machines[vm].uid = "first"
    await fleet.reconcile()
    return vm


async def test_a_brief_absence_costs_nothing(fleet, api, provider, executor):
    vm = await fleet.add_vm()
    await fleet.post(f"vms/{vm}/hold", reason="mine")
    task = await fleet.submit(vm=vm, target="pool")

    hidden = await vanish(fleet, vm)
    assert [vm["id"] for vm in (await api.get("/v1/vms?state=missing")).ok()["vms"]] == [vm]
    await fleet.post(f"vms/{vm}/activity")
    provider.machines |= hidden
    await after(fleet, "3s")

    view = await fleet.get(vm)
    assert (view.state, view.hold.reason) == ("running", "mine")
    assert (await fleet.task(task)).state == "dispatched"
    assert len(await logged(fleet, "vm.missing")) == len(await logged(fleet, "vm.found")) == 1


async def test_a_lasting_absence_ends_the_vm_after_the_grace_with_no_delete(fleet, provider):
    vm = await fleet.add_vm()
    await vanish(fleet, vm)

    await after(fleet, "14m50s")
    assert await state(fleet, vm) == "missing"
    await after(fleet, "11s")

    view = await fleet.get(vm)
    assert (view.state, view.recycle.method, view.leaked) == ("recycled", "external", False)
    assert provider.count("delete") == 0


async def test_a_machine_may_be_made_well_after_its_registration(fleet, provider):
    await fleet.put("vms/late", provider="cloud")
    await fleet.reconcile()

    await after(fleet, "6m")
    provider.add("late")
    await fleet.reconcile()

    view = await fleet.get("late")
    assert (view.state, view.power_error) == ("running", None)
    assert view.sleep_at - view.created_at > timedelta(minutes=21)


async def test_a_vm_whose_agent_still_reports_is_not_written_off(fleet):
    vm = await fleet.add_vm()
    await vanish(fleet, vm)

    for _ in range(4):
        await fleet.post(f"vms/{vm}/report", status="idle", interval="10m")
        await after(fleet, "10m")

    assert await state(fleet, vm) == "missing"


@pytest.mark.parametrize(("size", "gone", "waits"), [(5, 5, False), (12, 6, False), (11, 6, True)])
async def test_over_five_and_over_half_wait_for_an_operator(fleet, api, size, gone, waits):
    vms = (await add_vms(fleet, size))[:gone]
    await vanish(fleet, *vms)
    assert "write-off" not in (await alerts(fleet))["missing"]["fix"]
    assert (await api.post("/v1/providers/cloud/write-off")).status == 409

    await after(fleet, "1d")

    if waits:
        assert await states(fleet, vms) == {"missing"}
        assert "provider write-off cloud" in (await alerts(fleet))["missing_together"]["fix"]
        assert await fleet.post("providers/cloud/write-off") == {"vms": gone}
        await fleet.settle()
    assert await states(fleet, vms) == {"recycled"}


async def test_none_is_written_off_until_a_listing_shows_how_many_are_missing(fleet, provider):
    first, *_ = vms = await add_vms(fleet, 8)
    await fleet.reconcile()
    await fleet.clock.advance("1s")
    provider.machines.clear()
    provider.script("list", 429)
    await fleet.post(f"vms/{first}/sleep")
    await fleet.reconcile()

    for _ in range(2):
        await fleet.post("signals", activity=vms[1:])  # So nothing calls for a look at those.
        await after(fleet, "8m")
    assert await state(fleet, first) == "missing"

    provider.heal()
    await fleet.reconcile()
    await after(fleet, "16m")
    assert await states(fleet, vms) == {"missing"}


async def test_a_provider_that_comes_back_in_parts_loses_no_vm(fleet, provider):
    vms = await add_vms(fleet, 8)
    hidden = await vanish(fleet, *vms)
    await after(fleet, "1h")

    for part in (vms[:6], vms[6:]):
        provider.machines |= {vm: hidden[vm] for vm in part}
        await fleet.reconcile()
        await after(fleet, "6m")

    assert await states(fleet, vms) <= {"running", "sleeping"}


async def test_a_vm_that_was_written_off_is_no_leak_and_can_be_registered_again(
    fleet, api, provider
):
    vm = await fleet.add_vm()
    await fleet.post(f"vms/{vm}/hold", reason="mine")
    hidden = await vanish(fleet, vm)
    await after(fleet, "16m")

    provider.machines |= hidden
    await fleet.reconcile()
    assert (await api.post(f"/v1/vms/{vm}/connect")).status == 410
    await fleet.post(f"vms/{vm}/cleanup")
    await fleet.post(f"vms/{vm}/recycle")
    await fleet.settle()
    assert not (await fleet.get(vm)).leaked and provider.count("delete") == 0

    assert (await api.put(f"/v1/vms/{vm}", {"provider": "cloud"})).status == 201
    view = await fleet.get(vm)
    assert (view.state, view.hold.reason, view.recycle) == ("running", "mine", None)


async def test_a_vm_imported_under_the_wrong_provider_can_be_imported_again(fleet, provider):
    await fleet.put("providers/other", kind="http", url=provider.url, mode="observe")
    await fleet.post("import", vms=[{"id": "far", "provider": "cloud"}])
    await vanish(fleet)
    await after(fleet, "16m")

    imported = await fleet.post("import", vms=[{"id": "far", "provider": "other"}])

    assert (imported["created"], (await fleet.get("far")).provider) == (1, "other")


async def test_an_adopted_machine_that_comes_back_takes_its_id_again(fleet, provider):
    await fleet.change_provider(adopt={"labels": {"team": "a"}})
    provider.add("box", labels={"team": "a"})
    await fleet.reconcile()
    await fleet.change_policy("long", recycle_after="30d")
    await fleet.api.patch("/v1/vms/box", {"policy": "long", "owner": "ana"})
    hidden = await vanish(fleet, "box")
    await after(fleet, "16m")

    provider.machines |= hidden
    await fleet.reconcile()

    view = await fleet.get("box")
    assert (view.state, view.policy, view.owner) == ("running", "long", "ana")


async def test_a_unique_id_that_its_pinned_backend_denies_is_proof(fleet, pinned):
    await vanish(fleet, pinned)

    assert (await fleet.get(pinned)).recycle.method == "external"


async def test_another_backend_stops_everything_until_the_first_is_back(
    fleet, api, provider, pinned
):
    provider.identity = "account 2"
    hidden = await vanish(fleet, pinned)

    await after(fleet, "4d")
    assert "account 2" in (await alerts(fleet))["identity_changed"]["message"]
    assert (await api.post(f"/v1/vms/{pinned}/recycle")).status == 409
    view = await fleet.get(pinned)
    assert (view.state, view.brake) == ("running", "identity_changed")

    provider.identity, provider.machines = "account 1", hidden
    await fleet.reconcile()
    assert (await fleet.get(pinned)).recycle.method == "idle"


async def test_a_change_of_backend_between_listings_proves_nothing(fleet, provider, pinned):
    provider.identity, provider.machines = "account 2", {}

    await after(fleet, "4d")

    assert await state(fleet, pinned) == "running" and "identity_changed" in await alerts(fleet)


async def test_a_namesake_at_another_backend_is_not_touched(fleet, provider):
    provider.identity = "account 1"
    await fleet.add_vm()
    await fleet.reconcile()

    provider.identity = "account 2"
    await after(fleet, "4d")

    assert provider.count("sleep") == provider.count("delete") == 0


async def test_what_an_accepted_backend_lacks_is_only_missing(fleet, api, provider, pinned):
    assert (await api.post("/v1/providers/cloud/accept-identity")).status == 409
    provider.identity = "account 2"
    await vanish(fleet, pinned)

    assert await fleet.post("providers/cloud/accept-identity") == {"identity": "account 2"}
    await fleet.reconcile()

    assert await state(fleet, pinned) == "missing"


async def test_registering_again_binds_to_the_machine_that_replaced_it(fleet, provider, pinned):
    await after(fleet, "2d")
    provider.add(pinned, uid="second")

    await fleet.put(f"vms/{pinned}", provider="cloud")
    task = await fleet.submit(vm=pinned, target="pool")
    await fleet.reconcile()

    view = await fleet.get(pinned)
    assert (view.state, view.uid) == ("running", "second")
    assert (await fleet.task(task)).state == "dispatched"


async def test_a_namesake_that_comes_after_a_registration_is_not_bound(fleet, provider, pinned):
    await fleet.put(f"vms/{pinned}", provider="cloud")
    await fleet.settle()

    provider.add(pinned, uid="a stranger's")
    await fleet.reconcile()

    assert (await fleet.get(pinned)).recycle.method == "external"


async def test_a_vm_whose_task_still_reports_is_not_written_off(fleet):
    vm = await fleet.add_vm()
    task = await fleet.submit(vm=vm, target="pool")
    await vanish(fleet, vm)

    await fleet.clock.advance("16m")
    await fleet.post(f"tasks/{task}/heartbeat", progress=1)
    await fleet.settle()

    assert await state(fleet, vm) == "missing"


async def test_an_http_backend_proves_an_end_only_by_saying_so(fleet, provider):
    provider.identity = "lab"
    await fleet.reconcile()
    vms = await fleet.add_vm(), await fleet.add_vm()
    for vm in vms:
        provider.machines[vm].uid = vm
    await fleet.reconcile()

    provider.machines[vms[1]].state = "deleted"
    await vanish(fleet, vms[0])

    assert [await state(fleet, vm) for vm in vms] == ["missing", "recycled"]


async def test_a_clone_of_the_backend_is_not_touched(fleet, provider, pinned):
    provider.identity = "a copy of account 1"

    await after(fleet, "4d")

    assert provider.count("sleep") == provider.count("delete") == 0


async def test_a_missing_vm_cannot_be_put_to_sleep(fleet, api):
    await vanish(fleet, vm := await fleet.add_vm())

    refusal = await api.post(f"/v1/vms/{vm}/sleep")

    assert refusal.status == 409 and "is missing" in refusal.text
    assert (await fleet.get(vm)).desired == "running"
