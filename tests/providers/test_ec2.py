from datetime import timedelta

import pytest

from app.providers.base import Deletion, Handle, Power, ProviderError, Unsupported
from tests.providers.sites.site import unique

pytestmark = pytest.mark.services


@pytest.fixture
def site(ec2_site):
    return ec2_site


async def test_an_unknown_instance_is_gone_only_once_it_cannot_be_new(remote):
    new = Handle("x", "i-0123456789abcdef0", age=timedelta(seconds=30))
    old = Handle("x", "i-0123456789abcdef0", age=timedelta(minutes=6))

    for call in (remote.look, remote.delete):
        with pytest.raises(ProviderError, match="or not yet"):
            await call(new)
    assert (await remote.look(old), await remote.delete(old)) == (None, Deletion.ALREADY_GONE)


async def test_termination_protection_is_reported_and_left_on(site, remote, launch):
    vm = await launch()
    site.client.modify_instance_attribute(InstanceId=vm.ref, DisableApiTermination={"Value": True})

    for _ in range(2):
        with pytest.raises(Unsupported, match="disableApiTermination"):
            await remote.delete(vm)
    assert (await remote.look(vm)).power is Power.RUNNING


async def test_local_disks_are_not_erased_unless_allowed(connect, remote, launch, settles):
    vm = await launch(InstanceType="m5d.large")

    with pytest.raises(Unsupported, match="erase its instance store"):
        await remote.sleep(vm)
    assert (await remote.look(vm)).power is Power.RUNNING
    await connect(discard_instance_store=True).sleep(vm)
    await settles(vm, Power.SLEEPING)


async def test_a_member_of_an_auto_scaling_group_is_not_stopped(remote, launch):
    vm = await launch(labels={"aws:autoscaling:groupName": "web"})

    with pytest.raises(Unsupported, match="Auto Scaling"):
        await remote.sleep(vm)


@pytest.mark.parametrize(("how", "flag"), [("stop", "false"), ("hibernate", "true")])
async def test_hibernation_is_asked_for_by_setting(connect, launch, how, flag):
    vm, provider, sent = await launch(), connect(sleep=how), []
    events = await provider.run(lambda: provider.sdk.meta.events)
    events.register("before-send.ec2.StopInstances", lambda request, **_: sent.append(request.body))

    await provider.sleep(vm)

    assert f"Hibernate={flag}" in sent[0]


async def test_every_page_is_listed(site, remote, monkeypatch):
    refs = {site.create(unique()) for _ in range(12)}
    monkeypatch.setattr("app.providers.ec2.PAGE", 5)

    assert refs <= {machine.ref for machine in await remote.list_machines()}


async def test_a_snapshot_is_made_once(site, remote, launch):
    vm = await launch("dev:ada@example.com")

    assert await remote.snapshot(vm) is None
    image = await remote.snapshot(vm)

    assert await remote.snapshot(vm) == image
    own = site.client.describe_images(Owners=["self"])["Images"]
    assert [(i["ImageId"], i["Name"]) for i in own if vm.ref in i["Name"]] == [
        (image, f"ebbtide-dev-ada-example.com-{vm.ref}")
    ]
