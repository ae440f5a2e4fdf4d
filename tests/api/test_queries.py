import pytest

from tests.support.surface import stored


@pytest.mark.parametrize(
    ("call", "name", "body"),
    [
        ("GET /v1/vms", "colour", None),
        ("POST /v1/apply", "dryrun", {"agents": {"a": {}}}),
        ("POST /v1/vms/box/recycle", "dry_run", None),
        ("POST /v1/pause", "provider", None),
    ],
)
async def test_an_unknown_query_parameter_is_refused_not_ignored(fleet, api, hub, call, name, body):
    await fleet.add_vm("box")
    before = await stored(hub)

    reply = await api.request(*call.split(), body, params={name: "true"})

    assert reply.status == 422 and name in reply.detail
    assert await stored(hub) == before
