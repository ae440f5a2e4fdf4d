"""Each decision, as a scan shows it."""

from datetime import timedelta

from tests.support.lifecycle import add_vms, after, import_vm


async def scan(fleet, **wanted):
    return (await fleet.api.get("/v1/scan", params=wanted)).ok()


async def test_a_scan_gives_each_decision_its_reason_and_changes_nothing(fleet, hub, provider):
    long_ago = await fleet.clock.now() - timedelta(days=100)
    await fleet.change_policy("forever", recycle_after="off")
    await fleet.add_vm("disabled", policy="forever")
    for id in ("candidate", "already_recycled", "held", "unavailable"):
        await fleet.add_vm(id)
    await fleet.post("vms/already_recycled/recycle")
    await fleet.post("vms/held/hold", reason="an audit")
    await fleet.post("vms/unavailable/report", status="idle")
    await after(fleet, "2d")
    await import_vm(fleet, "orphan")
    await import_vm(fleet, "historical_uncertain", created_at=long_ago, last_active_at=long_ago)
    await fleet.post("vms/historical_uncertain/keep-awake")
    await import_vm(fleet, "unwatched", last_active_at=long_ago)
    await fleet.put("vms/missing", provider="cloud")
    await fleet.add_vm("not_due")
    await fleet.add_vm("deadline_missing")
    await after(fleet, "16m")
    await hub.redis.zrem("ebbtide:deadlines:recycle", "deadline_missing")
    await fleet.clock.advance("1d")
    reasons = {
        "not_found": "there is no such VM",
        "already_recycled": "it is recycled",
        "unavailable": "its agent has stopped reporting (3 d overdue)",
        "missing": "provider cloud has not shown it for 1 d",
        "unwatched": "no agent, task or signal has ever reported on it",
        "held": "held: an audit",
        "disabled": "policy forever does not recycle",
        "orphan": "imported with no task and no activity",
        "historical_uncertain": "due by its imported history, but watched for only 1 d",
        "candidate": "it has been idle for 3 d (policy default)",
        "deadline_missing": "Redis holds no deadline for it",
        "not_due": "not due for 2 d",
    }
    calls, events = len(provider.calls), await fleet.events()

    found = (await scan(fleet, id=[*reasons]))["vms"]

    assert [(vm["id"], vm["decision"], vm["reason"]) for vm in found] == [
        (decision, decision, reason) for decision, reason in reasons.items()
    ]
    for decision in reasons.keys() - {"not_found", "already_recycled"}:
        assert [vm["id"] for vm in (await scan(fleet, decision=decision))["vms"]] == [decision]
    assert (len(provider.calls), await fleet.events()) == (calls, events)


async def test_a_scan_for_candidates_finds_those_past_any_limit_of_any_policy(fleet):
    await fleet.change_policy("quick", recycle_after="2h")
    await fleet.change_policy("mortal", recycle_after="off", max_lifetime="2h")
    soon = await fleet.clock.now() + timedelta(hours=2)
    await fleet.add_vm("expired", expires_at=soon.isoformat())
    await fleet.add_vm("idle", policy="quick")
    await fleet.add_vm("old", policy="mortal")
    await fleet.add_vm("not-due")
    await fleet.clock.advance("3h")
    for vm in ("expired", "old"):
        await fleet.post(f"vms/{vm}/activity")

    found = (await scan(fleet, decision="candidate"))["vms"]

    assert [vm["id"] for vm in found] == ["expired", "idle", "old"]


async def test_a_policy_that_cannot_be_read_stops_its_own_vms_only(fleet, hub, provider):
    await fleet.put("policies/damaged")
    spared = await fleet.add_vm(policy="damaged")
    await fleet.idle_vm()
    await hub.db.run(
        """UPDATE ebbtide.policies SET spec = '{"recycle_after": "soon"}' WHERE name = 'damaged'"""
    )

    await fleet.settle()

    assert [*provider.machines] == [spared]
    assert (await fleet.get(spared)).decision == "unavailable"


async def test_a_scan_pages_through_every_vm_and_then_every_stray(fleet, provider):
    vms = await add_vms(fleet, 500)
    strays = [f"zone/stray-{n:03}" for n in range(501)]
    for ref in strays:
        provider.add(ref)
    await fleet.reconcile()

    found, page = [], {"next": ""}
    while page["next"] is not None:
        page = await scan(fleet, cursor=page["next"])
        found += page["vms"]

    assert [vm["id"] for vm in found] == vms + strays
    assert {vm["decision"] for vm in found[500:]} == {"orphan"}
