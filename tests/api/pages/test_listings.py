import html
import re
import socket

from redis.asyncio import Redis

from app.core.pass_kinds import Pass

MARKUP = '<i id="mine">"{{ 7 * 7 }}`'


def ids_on(reply):
    assert reply.status == 200
    return re.findall(r'type="checkbox" name="id" value="([^"]+)"', reply.text)


async def test_vms_are_found_by_prefix_label_owner_and_state(fleet, api):
    await fleet.add_vm("web-1", owner="ada", labels={"team": "ml"})
    await fleet.add_vm("web-2")
    await fleet.add_vm("db-1", owner="ada")
    await fleet.post("vms/db-1/recycle")
    for query, found in {
        "q=web&owner=&policy=": ["web-1", "web-2"],
        "q=team%3Dml": ["web-1"],
        "label=team%3Dml": ["web-1"],
        "owner=ada": ["db-1", "web-1"],
        "owner=ada&state=recycled": ["db-1"],
        "q=%25": [],
    }.items():
        assert ids_on(await api.get(f"/vms?{query}")) == found, query


async def test_the_next_page_keeps_the_filter(fleet, api):
    tasks = [{"prompt": "x", "target": "pool", "metadata": {"odd": n % 2}} for n in range(120)]
    ids = [task["id"] for task in (await fleet.post("tasks/batch", tasks=tasks))["tasks"]]
    first = await api.get("/tasks?q=odd%3D1")
    second = await api.get(html.unescape(re.search(r'rel="next" href="([^"]+)"', first.text)[1]))
    assert ids_on(first) + ids_on(second) == sorted(ids[1::2], reverse=True)
    assert 'rel="next"' not in second.text


async def test_repeated_filters_survive_paging_tabs_and_the_form(fleet, api):
    tasks = [
        {
            "prompt": "x",
            "target": "pool",
            "tenant": "t",
            "priority": 0,
            "metadata": {"a": n % 2, "b": n % 7 > 0},
        }
        for n in range(140)
    ]
    ids = [task["id"] for task in (await fleet.post("tasks/batch", tasks=tasks))["tasks"]]
    first = await api.get("/tasks?metadata=a%3D1&metadata=b%3Dtrue&tenant=t&priority=0")
    second = await api.get(html.unescape(re.search(r'rel="next" href="([^"]+)"', first.text)[1]))
    wanted = [id for n, id in enumerate(ids) if n % 2 and n % 7]
    assert ids_on(first) + ids_on(second) == sorted(wanted, reverse=True)
    assert re.findall(r'name="metadata" value="([^"]+)"', second.text) == ["a=1", "b=true"]
    queued = re.search(r'href="([^"]+)">Queued', second.text)[1]
    assert ids_on(await api.get(html.unescape(queued))) == ids_on(first)


async def test_two_values_for_one_label_are_both_asked_for(fleet, api):
    await fleet.add_vm(labels={"team": "ml"})
    assert ids_on(await api.get("/vms?label=team%3Dweb&label=team%3Dml")) == []


async def test_the_search_box_goes_straight_to_what_is_of_one_kind(fleet, api):
    await fleet.add_vm("web-1", owner="ada", labels={"team": "ml"})
    await fleet.add_vm("web-2", owner="ada", labels={"team": "ml"})
    (await api.delete(f"/v1/vms/{await fleet.add_vm('forgotten')}")).ok()
    task = await fleet.submit(idempotency_key="order-7")
    for text, place in {
        " web-1 ": "/vms/web-1",
        "forgotten": "/vms/forgotten",
        task: f"/tasks/{task}",
        "ADA": "/vms?owner=ADA",
        "team=ml": "/vms?label=team%3Dml",
        "order-7": f"/tasks/{task}",
        "web": "/vms?search=web",
        "pool": "/health?name=pool",
        "default": "/policies?policy=default",
    }.items():
        assert (await api.get("/find", params={"q": text})).headers["location"] == place
        assert (await api.get(place)).status == 200
    assert "Nothing matches" in (await api.get("/find?q=run%3D42")).text


async def test_each_pair_on_a_task_links_to_that_task(fleet, api):
    metadata = {"tiny": 1e-05, "a&b": 2, "k=v": "x=", "none": None, "on": True, "s": " x "}
    task, _ = await fleet.submit(metadata=metadata, order_key="dGFzay00Mg=="), await fleet.submit()
    links = re.findall(
        r'href="(/tasks\?(?:metadata|order)[^"]+)"', (await api.get(f"/tasks/{task}")).text
    )
    assert len(links) == len(metadata) + 1
    for link in (*links, "/tasks?q=dGFzay00Mg%3D%3D", f"/tasks?q={task[-8:]}"):
        assert ids_on(await api.get(html.unescape(link))) == [task], link


async def test_bad_filters_are_explained_inside_the_frame(api):
    for path, said in (
        ("/tasks?vm=my+box", "is not a valid name"),
        ("/tasks?priority=high", "valid integer"),
        ("/vms?label=team", "write it as key=value"),
        (f"/vms?q={'x' * 1001}", "The search is too long; use at most 1000 characters."),
        (f"/find?q={'x' * 1001}", "The search is too long; use at most 1000 characters."),
        ("/due?within=soon", "is not a duration"),
        ("/health?name=my+box", "is not a valid name"),
    ):
        reply = await api.get(path)
        assert (reply.status, said in reply.text) == (422, True), path
        assert 'aria-label="Sections"' in reply.text
    assert 'name="vm" value="my box"' in (await api.get("/tasks?vm=my+box")).text


async def test_the_policies_come_a_page_at_a_time(fleet, api):
    await fleet.post("apply", policies={f"p{n:02}": {} for n in range(60)})
    first = (await api.get("/policies")).text
    second = (await api.get(re.search(r'rel="next" href="([^"]+)"', first)[1])).text
    assert [page.count('title="See its VMs"') for page in (first, second)] == [50, 11]
    assert "<option selected>p59" in (await api.get("/policies?policy=p59")).text


async def test_users_text_stays_text_and_secrets_stay_out(fleet, api, executor):
    vm = await fleet.add_vm(
        owner=MARKUP,
        labels={MARKUP: MARKUP},
        executor={"url": executor.url, "secret": executor.secret},
    )
    await fleet.post(f"vms/{vm}/hold", reason=MARKUP)
    task = await fleet.submit(MARKUP, vm=vm, metadata={MARKUP: [MARKUP], "self": None})
    await fleet.post(f"tasks/{task}/fail", reason=MARKUP)
    pages = [await api.get(p) for p in ("/vms", f"/vms/{vm}", "/tasks", f"/tasks/{task}")]
    pages += [await api.get("/vms", params={name: MARKUP}) for name in ("q", "prefix", "policy")]
    pages += [await api.get("/policies", params={"policy": "default", "sleep_after": MARKUP})]
    hold = {"action": "hold", "reason": "brief", "duration": "1h", "confirmed": "true"}
    for form in ({"action": "recycle"}, hold):  # A question, and a refusal that quotes the reason.
        pages += [
            await api.get((await api.post("/vms", data=form | {"id": vm})).headers["location"])
        ]
    for page in pages:
        assert "&lt;i id=" in page.text
        assert "<i id=" not in page.text
        assert executor.secret not in page.text
        assert page.headers["content-security-policy"].startswith("default-src 'none'")


async def test_an_empty_installation_says_what_to_do(api):
    assert "ebbtide vm register" in (await api.get("/vms")).text
    assert "ebbtide task submit" in (await api.get("/tasks")).text
    assert "No VM matches" in (await api.get("/vms?q=x")).text
    assert "Beat is not ticking" in (await api.get("/")).text


async def test_the_overview_puts_trouble_first_and_draws_the_samples(fleet, api, provider, clock):
    await fleet.add_vm("idle", hourly_cost=2)
    provider.script("delete", 500)
    await fleet.post(f"vms/{await fleet.add_vm()}/recycle", force=True)
    await fleet.post(f"tasks/{await fleet.submit()}/cancel")
    await fleet.run(Pass.UPKEEP)
    await clock.advance("20m")
    await fleet.settle()
    await clock.advance("2d10h")
    await fleet.run(Pass.UPKEEP)

    page = (await api.get("/?last=7d")).text
    marks = ("/vms?leaked=true", " <em>VM-hours", "worth 116.0", '<rect class="sleeping"')
    marks += ('<rect class="cancelled"', 'href="/vms/idle"')
    assert [page.index(mark) for mark in marks] == sorted(page.index(mark) for mark in marks)


async def test_the_pages_work_without_redis(fleet, hub, api, monkeypatch):
    vm, task = await fleet.add_vm(), await fleet.submit()
    with socket.socket() as deaf, monkeypatch.context() as patch:
        deaf.bind(("127.0.0.1", 0))
        patch.setattr(hub, "redis", Redis.from_url("redis://{}:{}".format(*deaf.getsockname())))
        for path in ("/", f"/tasks/{task}"):
            assert "Redis does not answer" in (await api.get(path)).text
        assert ids_on(await api.get("/vms")) == [vm]


async def test_the_what_if_is_on_the_policies_page(fleet, api, clock):
    await fleet.add_vm()
    await clock.advance("2h15m")
    page = await api.get("/policies?policy=default&sleep_after=75m&recycle_after=&since=1d")
    assert "would have saved 1.0 VM-hours (against 2.0)" in page.text


async def test_errors_are_pages_for_people_and_problems_for_programs(api):
    browser = {"accept": "text/html"}
    for path, status, said in (
        ("/vms/nobody", 404, "There is no VM"),
        ("/tasks/nonsense", 422, "is not a task id"),
        ("/vms?state=dozing", 422, "State: "),
        ("/vms?q=%00", 422, "NUL"),
        ("/find?q=%00", 422, "NUL"),
        ("/?last=1y", 422, "Last: "),
        ("/nowhere", 404, "There is no such page"),
    ):
        reply = await api.get(path, headers=browser)
        assert (reply.status, reply.headers["content-type"][:9]) == (status, "text/html"), path
        assert said in reply.text
    assert "/openapi.json" in (await api.get("/v1/nowhere", headers=browser)).detail
