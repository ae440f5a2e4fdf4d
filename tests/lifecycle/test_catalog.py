"""Putting, applying and deleting resources, and what status says of the processes."""

from app.core.passes import Pass
from app.core.wakeups import BEAT, LAST_SEEN
from tests.support.lifecycle import alerts


async def test_apply_shows_the_difference_and_a_dry_run_stores_nothing(fleet, api, clock):
    await fleet.add_vm()
    await clock.advance("2d")
    document = {"policies": {"default": {"recycle_after": "1d"}, "extra": {}}}

    shown = await fleet.post("apply?dry_run=true", **document)

    assert [change["action"] for change in shown["changes"]] == ["updated", "created"]
    assert (shown["changes"][0]["changed"], shown["made_due"]) == (["recycle_after"], 1)
    assert (await api.get("/v1/policies/extra")).status == 404


async def test_apply_stores_all_or_nothing(fleet, api, provider):
    adopt = {"labels": {"team": "a"}, "policy": "missing"}
    bad = {"kind": "http", "url": provider.url, "mode": "sleep", "adopt": adopt}

    refused = await api.post("/v1/apply", {"policies": {"extra": {}}, "providers": {"bad": bad}})

    assert refused.status == 422
    assert (await api.get("/v1/policies/extra")).status == 404


async def test_what_vms_depend_on_cannot_be_deleted(fleet, api):
    await fleet.put("policies/used")
    vm = await fleet.add_vm(policy="used")
    paths = ("/v1/policies/used", "/v1/providers/cloud", "/v1/policies/default")
    assert [(await api.delete(path)).status for path in paths] == [409, 409, 409]

    await fleet.post(f"vms/{vm}/recycle")

    assert [(await api.delete(path)).status for path in paths] == [204, 204, 409]


async def test_status_names_the_process_that_is_missing(fleet, hub):
    now, _ = await hub.redis.time()
    assert "celery -A app beat" in (await alerts(fleet))["beat_dead"]["fix"]

    await hub.redis.hset(LAST_SEEN, BEAT, now)
    assert "celery -A app worker" in (await alerts(fleet))["worker_dead"]["fix"]

    await hub.redis.hset(LAST_SEEN, mapping={kind.value: now for kind in Pass})
    assert not await alerts(fleet)
