"""`snapshot_before_recycle`, on the `http` provider given the calls that it lacks."""

from datetime import datetime, timedelta

import pytest

from app.core.pass_kinds import Pass
from app.providers.base import ProviderError
from app.providers.http import HttpProvider
from tests.support.lifecycle import after, alerts, logged, set_mode


@pytest.fixture
def answers(monkeypatch):
    """What each request for a snapshot gets. The last is repeated."""
    answers = []

    async def snapshot(self, vm):
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(HttpProvider, "snapshot", snapshot)
    return answers


@pytest.fixture
async def vm(fleet):
    await fleet.change_policy("default", snapshot_before_recycle=True)
    return await fleet.idle_vm()


async def test_the_delete_waits_for_the_copy_and_the_record_names_it(fleet, provider, vm, answers):
    answers += [None, "snap-1"]

    await fleet.settle()
    assert provider.count("delete") == 0
    await after(fleet, "31s")

    record = (await fleet.get(vm)).recycle
    assert (record.snapshot, record.remote_deleted, record.attempts) == ("snap-1", True, 1)


async def test_a_failed_snapshot_blocks_the_delete_even_by_force(fleet, api, provider, vm, answers):
    answers.append(ProviderError("quota exceeded"))

    for _ in range(6):
        await after(fleet, "61s")
    forced = await api.post(f"/v1/vms/{vm}/recycle", {"force": True})

    assert forced.status == 502 and "quota exceeded" in forced.detail
    assert provider.count("delete") == (await fleet.get(vm)).recycle.attempts == 0
    assert "delete_failing" in await alerts(fleet)


async def test_a_provider_without_snapshots_keeps_the_vm_until_the_policy_changes(fleet, api, vm):
    await fleet.settle()
    view = await fleet.get(vm)
    assert (view.state, view.brake) == ("sleeping", "protected")
    assert "cannot take" in view.obstacle
    assert "cannot take" in (await api.post(f"/v1/vms/{vm}/recycle")).detail

    await fleet.change_policy("default", snapshot_before_recycle=False)
    await after(fleet, "61s")

    assert (await fleet.get(vm)).is_recycled


@pytest.fixture
def deleted(monkeypatch):
    """The snapshots whose deletes were sent. An error that is put first is raised, once."""
    deleted = []

    async def snapshot(self, vm):
        return f"copy-of-{vm.id}"

    async def delete_snapshot(self, name):
        if deleted and isinstance(deleted[0], Exception):
            raise deleted.pop(0)
        deleted.append(name)

    monkeypatch.setattr(HttpProvider, "snapshot", snapshot)
    monkeypatch.setattr(HttpProvider, "delete_snapshot", delete_snapshot)
    return deleted


async def recycled(fleet, retention="30d", **spec):
    await fleet.change_policy("default", snapshot_before_recycle=True, snapshot_retention=retention)
    await fleet.post(f"vms/{await fleet.add_vm(**spec)}/recycle")
    return (await listed(fleet))[0]


async def listed(fleet, **wanted):
    return (await fleet.api.get("/v1/snapshots", params=wanted)).ok()["snapshots"]


async def upkeep_after(fleet, span):
    await fleet.clock.advance(span)
    await fleet.run(Pass.UPKEEP)


async def test_a_snapshot_is_listed_and_by_default_kept_for_good(fleet, deleted):
    copy = await recycled(fleet, "off", owner="dev", name="build", labels={"team": "ml"})
    await upkeep_after(fleet, "3650d")

    assert (copy["name"], copy["vm_name"], copy["owner"]) == ("copy-of-vm-1", "build", "dev")
    assert (copy["labels"], copy["expires_at"]) == ({"team": "ml"}, None)
    assert await listed(fleet, owner="Dev") == [copy]
    assert await listed(fleet, owner="another") == deleted == []


async def test_snapshots_are_paged_newest_first(fleet, api, deleted):
    older, newer = await recycled(fleet), await recycled(fleet)

    page = (await api.get("/v1/snapshots?limit=1")).ok()

    assert page["snapshots"] == [newer]
    assert await listed(fleet, cursor=page["next"]) == [older]


async def test_it_is_deleted_once_at_the_time_that_its_owner_was_told(fleet, deleted):
    copy = await recycled(fleet)
    (told,) = await logged(fleet, "vm.recycled")
    assert datetime.fromisoformat(told["snapshot_expires_at"]) == datetime.fromisoformat(
        copy["expires_at"]
    )

    await upkeep_after(fleet, "29d23h")
    assert deleted == []
    await upkeep_after(fleet, "1h")
    await upkeep_after(fleet, "1h")

    assert deleted == [copy["name"]]
    assert await listed(fleet) == [] and len(await listed(fleet, deleted="true")) == 1
    assert len(await logged(fleet, "snapshot.deleted")) == 1


@pytest.mark.parametrize("brake", ["pause", "observe", "sleep"])
async def test_a_pause_or_a_mode_stops_that_delete_too(fleet, deleted, brake):
    await recycled(fleet)
    await (fleet.post("pause") if brake == "pause" else set_mode(fleet, brake))

    await upkeep_after(fleet, "31d")
    assert deleted == []

    await (fleet.post("resume") if brake == "pause" else set_mode(fleet, "enforce"))
    await fleet.run(Pass.UPKEEP)
    assert len(deleted) == 1


async def test_the_retention_does_not_run_while_the_delete_still_rests_on_the_copy(
    fleet, api, provider, deleted
):
    await fleet.change_policy("default", snapshot_before_recycle=True, snapshot_retention="1h")
    provider.script("delete", 500)
    await api.post(f"/v1/vms/{await fleet.add_vm()}/recycle")
    (copy,) = await listed(fleet)

    refused = await api.post(f"/v1/snapshots/{copy['id']}/retain", {"retention": "1s"})
    await upkeep_after(fleet, "2h")

    assert (refused.status, copy["expires_at"], deleted) == (409, None, [])


@pytest.mark.parametrize(("new", "days"), [("1d", 30), ("90d", 90), ("off", None)])
async def test_only_a_longer_retention_reaches_snapshots_that_exist(fleet, deleted, new, days):
    await recycled(fleet)

    await fleet.change_policy("default", snapshot_retention=new)

    (copy,) = await listed(fleet)
    if days:
        left = datetime.fromisoformat(copy["expires_at"]) - await fleet.clock.now()
        assert round(left / timedelta(days=1)) == days
    await upkeep_after(fleet, "31d")
    assert bool(deleted) == (days == 30)


async def test_it_is_never_deleted_at_another_backend(fleet, provider, deleted):
    provider.identity = "first"
    await fleet.reconcile()
    await recycled(fleet)
    provider.identity = "second"

    await upkeep_after(fleet, "31d")
    await fleet.post("providers/cloud/accept-identity")
    await upkeep_after(fleet, "1h")

    assert deleted == []
    assert "taken in first" in (await alerts(fleet))["snapshot_failing"]["message"]


async def test_a_delete_that_fails_shows_and_is_tried_again(fleet, deleted):
    copy = await recycled(fleet)
    deleted.append(ProviderError("it is in use"))

    await upkeep_after(fleet, "31d")
    assert "it is in use" in (await alerts(fleet))["snapshot_failing"]["message"]
    await upkeep_after(fleet, "16m")

    assert deleted == [copy["name"]] and "snapshot_failing" not in await alerts(fleet)


async def test_a_snapshot_from_a_recycle_that_was_called_off_is_not_used_again(
    fleet, api, vm, monkeypatch
):
    asked = []

    async def still_copying(self, handle):
        asked.append(handle.snapshot_name("uid"))

    monkeypatch.setattr(HttpProvider, "snapshot", still_copying)
    await fleet.settle()
    (await api.delete(f"/v1/vms/{vm}")).ok()
    await fleet.idle_vm(id=vm)
    await fleet.settle()
    await after(fleet, "31s")

    first, second, third = asked
    assert first == f"{vm}-uid" != second == third
