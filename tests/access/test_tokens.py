import pytest

from tests.support.surface import stored


async def test_a_token_is_shown_once_and_stored_only_as_a_digest(api, hub, mint):
    token = await mint("ci", scopes=["submit", "read", "read"])

    (listed,) = (await api.get("/v1/tokens")).ok()["tokens"]

    assert (listed["name"], listed["scopes"]) == ("ci", ["read", "submit"])
    assert "token" not in listed
    everything = "".join(await stored(hub))
    assert token not in everything and token.encode().hex() not in everything


async def test_a_token_works_until_it_expires(api, clock, mint):
    token = await mint("ci", scopes=["read"], expires_in="1h")

    await clock.advance("59m")
    assert (await api.get("/v1/status", token=token)).status == 200
    await clock.advance("1m")
    refused = await api.get("/v1/status", token=token)

    assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert "expired" in refused.detail


async def test_revoking_is_immediate_and_a_namesake_does_not_bring_it_back(api, mint):
    old = await mint("ci", scopes=["read"])
    assert (await api.get("/v1/status", token=old)).status == 200
    assert (await api.post("/v1/tokens", {"name": "ci", "scopes": ["admin"]})).status == 409

    (await api.delete("/v1/tokens/ci")).ok()
    new = await mint("ci", scopes=["read"])

    assert [(await api.get("/v1/status", token=t)).status for t in (old, new)] == [401, 200]


async def test_a_forgotten_vms_token_does_not_pass_to_the_next_vm_of_that_id(fleet, api, mint):
    token = await mint("agent", vm=await fleet.add_vm("box"))

    (await api.delete("/v1/vms/box")).ok()
    await fleet.add_vm("box")

    assert (await api.post("/v1/vms/box/activity", token=token)).status == 401


async def test_a_recycled_vms_token_still_learns_that_it_is_gone(fleet, api, mint):
    token = await mint("agent", vm=await fleet.add_vm("box"))

    await fleet.post("vms/box/recycle")

    assert (await api.post("/v1/vms/box/connect", token=token)).status == 410
    assert (await api.post("/v1/tokens", {"name": "late", "vm": "box"})).status == 410


async def test_a_token_cannot_pose_as_another_actor(fleet, api, mint):
    for name in ("ebbtide", "admin"):
        (await api.post("/v1/pause", token=await mint(name, scopes=["admin"]))).ok()

    actors = [event["actor"] for event in await fleet.events(type="fleet.paused")]
    assert actors == ["token:ebbtide", "token:admin"]


async def test_a_refusal_says_which_token_would_do(fleet, api, mint):
    reply = await api.post("/v1/vms/box/activity", token=await mint("ci", scopes=["read"]))

    assert reply.detail == "this needs a token with the scope signal or admin, or this VM's own"


@pytest.mark.parametrize("wanted", [{}, {"scopes": ["admin"], "vm": "box"}, {"scopes": ["root"]}])
async def test_a_token_has_known_scopes_or_one_vm(fleet, api, wanted):
    await fleet.add_vm("box")

    reply = await api.post("/v1/tokens", {"name": "ci"} | wanted)

    assert reply.status == 422 and "submit" in reply.detail
