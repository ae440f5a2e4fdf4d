async def order(api, path, action, *ids, token=None, **fields):
    form = [("action", action), *(("id", id) for id in ids), *fields.items()]
    return await api.post(path, data=form, **({"token": token} if token else {}))


async def token_with(fleet, *scopes):
    return (await fleet.post("tokens", name="-".join(scopes), scopes=scopes))["token"]


async def test_a_recycle_asks_first_and_is_audited_under_its_caller(fleet, api, provider):
    vms, token = [await fleet.add_vm() for _ in range(2)], await token_with(fleet, "admin")

    assert "Recycle 2 VMs?" in (await order(api, "/vms", "recycle", *vms)).text
    assert provider.count("delete") == 0

    done = await order(api, "/vms", "recycle", *vms, token=token, confirmed="true", back="/vms")
    assert (done.status, done.headers["location"]) == (303, "/vms")
    assert [(await fleet.get(vm)).recycle.actor for vm in vms] == ["token:admin"] * 2


async def test_a_hold_needs_a_reason_and_can_be_released(fleet, api):
    vm = await fleet.add_vm()
    assert "needs a reason" in (await order(api, "/vms", "hold", vm, confirmed="true")).text
    await order(api, "/vms", "hold", vm, confirmed="true", reason="audit", duration="1d")
    hold = (await fleet.get(vm)).hold
    assert (hold.reason, hold.by, bool(hold.until)) == ("audit", "admin", True)
    await order(api, "/vms", "release", vm, confirmed="true")
    assert (await fleet.get(vm)).hold is None


async def test_sleep_and_wake_reach_the_vm(fleet, api):
    vm = await fleet.add_vm()
    for action, state in (("sleep", "sleeping"), ("wake", "running")):
        await order(api, "/vms", action, vm, confirmed="true")
        await fleet.settle()
        assert (await fleet.get(vm)).state == state


async def test_a_leaked_vm_can_be_deleted_again(fleet, api, provider):
    vm = await fleet.add_vm()
    provider.script("delete", 500)
    await fleet.post(f"vms/{vm}/recycle", force=True)
    assert "Delete leaked…" in (await api.get(f"/vms/{vm}")).text
    provider.heal()
    await order(api, "/vms", "cleanup", vm, confirmed="true")
    assert not (await fleet.get(vm)).leaked


async def test_one_refusal_stops_no_other_and_is_shown(fleet, api):
    ended, live = await fleet.submit(), await fleet.submit()
    await fleet.post(f"tasks/{ended}/complete")
    assert "Cancel 2 tasks?" in (await order(api, "/tasks", "cancel", ended, live)).text
    reply = await order(api, "/tasks", "cancel", ended, live, confirmed="true")
    assert "Cancelled 1 task" in reply.text
    assert "has already ended: succeeded" in reply.text
    assert (await fleet.task(live)).reason == "cancelled by admin"


async def test_a_retry_from_a_tasks_page_leads_to_the_one_new_task(fleet, api):
    task = await fleet.submit()
    await fleet.post(f"tasks/{task}/cancel")
    reply = await order(api, "/tasks", "retry", task, task, back=f"/tasks/{task}")
    new, _ = (await api.get("/v1/tasks")).ok()["tasks"]
    assert (reply.headers["location"], new["retry_of"]) == (f"/tasks/{new['id']}", task)


async def test_each_action_needs_the_scope_of_its_api_call(fleet, api):
    vm, task = await fleet.add_vm(), await fleet.submit()
    orders = [("/vms", a, vm) for a in ("wake", "sleep", "hold", "release", "recycle", "cleanup")]
    orders += [("/tasks", a, task) for a in ("cancel", "retry")]
    for more, allowed in (([], []), (["signal"], ["wake"]), (["submit"], ["cancel", "retry"])):
        token = await token_with(fleet, "read", *more)
        replies = {o[1]: await order(api, *o, token=token, confirmed="true") for o in orders}
        assert [action for action, reply in replies.items() if reply.status != 403] == allowed
        assert "Recycle…" not in (await api.get("/vms", token=token)).text


async def test_a_bad_order_is_refused_on_a_page(fleet, api):
    for reply in (
        await order(api, "/vms", "wake"),
        await order(api, "/vms", "explode", "vm-1"),
        await order(api, "/tasks", "retry", "vm-1"),
        await order(api, "/vms", "wake", *map(str, range(101))),
    ):
        assert (reply.status, reply.headers["content-type"][:9]) == (422, "text/html")
