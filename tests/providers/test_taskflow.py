from dataclasses import replace

import pytest

from app.providers.base import Deletion, Power, ProviderError, Unsupported


@pytest.fixture
def site(taskflow_site):
    return taskflow_site


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"code": 7, "message": "host is busy"}),
        (200, {"code": False}),
        (200, {"message": "ok"}),
        (500, {"code": 0}),
        (404, "environment not found: env-1"),
        (404, {"code": 404, "message": "no such route"}),
        204,
    ],
)
async def test_only_the_envelope_says_done_or_gone(site, remote, launch, answer):
    vm = await launch()
    site.fake.script("*", answer)

    for call in (remote.look, remote.sleep, remote.wake, remote.delete):
        with pytest.raises(ProviderError, match="taskflow failed"):
            await call(vm)


async def test_gone_is_believed_under_any_status(site, remote, launch):
    vm = await launch()
    site.fake.script("delete", (500, {"code": 2, "message": "rpc: environment not found: x"}))

    assert await remote.delete(vm) is Deletion.ALREADY_GONE


async def test_a_masked_failure_keeps_its_trace_id(site, remote, launch):
    vm = await launch()
    site.fake.script("delete", (500, {"code": 500, "message": "x" * 900, "trace_id": "4bf92f35"}))

    with pytest.raises(ProviderError, match="trace_id 4bf92f35"):
        await remote.delete(vm)


@pytest.mark.parametrize("status", ["offline", "pending", "unknown"])
async def test_an_unclear_status_is_neither_awake_nor_gone(site, remote, launch, status):
    vm = await launch()
    site.fake.machines[vm.ref].state = status

    assert (await remote.look(vm)).power is Power.CHANGING


async def test_a_vm_without_its_host_is_told_which_label_to_add(site, remote, launch):
    vm = replace(await launch(), labels={"user_id": "user-1"})

    with pytest.raises(Unsupported, match="needs the label host_id"):
        await remote.delete(vm)
    assert site.fake.count("delete") == 0


async def test_a_refusal_that_quotes_the_token_is_masked(site, connect, launch):
    vm = await launch()
    site.fake.script("look", (200, {"code": 401, "message": "bad token hunter2"}))

    with pytest.raises(ProviderError, match=r"bad token \*+"):
        await connect(token="hunter2").look(vm)
