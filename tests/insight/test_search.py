async def test_all_that_a_page_shows_as_a_name_is_found_by_kind(fleet, api):
    vm = await fleet.add_vm(
        "box-1", name="Ana's Box", ref="i-0abc", owner="Ana@x.org", labels={"repo": "shop"}
    )
    other = await fleet.add_vm("box-2", owner="ana@x.org")
    keys = {"idempotency_key": "dGFzay00Mg==", "order_key": "pr=7", "tenant": "cloud"}
    task = await fleet.submit(metadata={"repo": "shop", "tiny": 1e-05}, **keys)
    deleted = await fleet.submit()
    await fleet.post(f"tasks/{deleted}/cancel")
    (await api.delete(f"/v1/tasks/{deleted}")).ok()

    for text, expected in {
        "BOX-": [("vms", "id or name", [vm, other])],
        "ana's": [("vms", "id or name", [vm])],
        "i-0abc": [("vms", "id or name", [vm])],
        "ANA@x.org": [("vms", "owner", [vm, other])],
        "repo=shop": [("vms", "label", [vm]), ("tasks", "metadata", [task])],
        "tiny=1e-05": [("tasks", "metadata", [task])],
        "dGFzay00Mg==": [("tasks", "idempotency key", [task])],
        "pr=7": [("tasks", "order key", [task])],
        "cloud": [("tasks", "tenant", [task]), ("providers", "name", ["cloud"])],
        f"…{task[-8:]}": [("tasks", "id", [task])],
        task.upper(): [("tasks", "id", [task])],
        deleted: [("tasks", "id in the log", [deleted])],
        "tiny=1e999": [],
        "%": [],
    }.items():
        groups = (await api.get("/v1/search", params={"q": text})).ok()["groups"]
        found = [(g["kind"], g["by"], [match["id"] for match in g["matches"]]) for g in groups]
        assert found == expected, text
        for group, (kind, _, ids) in zip(groups, found, strict=True):
            if group["filter"]:
                listed = (await api.get(f"/v1/{kind}", params=group["filter"])).ok()[kind]
                assert [row["id"] for row in listed] == ids
