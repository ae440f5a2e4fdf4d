import csv
import io
from datetime import UTC, datetime

import pytest

from app.core.pass_kinds import Pass
from app.core.report_csv import as_csv


@pytest.fixture(autouse=True)
async def _in_march(clock):
    await clock.advance_to(datetime(2100, 3, 1, 8, tzinfo=UTC))


def about(amount):
    return pytest.approx(amount, abs=0.06)


async def totals(api, **query):
    return (await api.get("/v1/report", params=query)).ok()["total"]


async def test_only_a_sleep_that_a_policy_ordered_is_a_saving(fleet, api, provider, clock):
    for id in ("idle", "by-hand", "outside"):
        await fleet.add_vm(id, owner=id, hourly_cost=1)
    await fleet.post("vms/by-hand/sleep")
    await fleet.settle()
    await clock.advance("1h")
    await fleet.settle()
    await clock.advance("2h")
    for power in ("running", "sleeping"):
        provider.machines["outside"].state = power
        await fleet.reconcile()
    await clock.advance("10h")

    groups = (await api.get("/v1/report")).ok()["groups"]
    assert {group["key"]: (group["cost"], group["money_saved"]) for group in groups} == {
        "idle": (about(1), about(12)),
        "outside": (about(1), about(2)),
        "by-hand": (about(0), 0),
    }


async def test_the_overview_values_a_whole_day_exactly(fleet, api, clock):
    await fleet.add_vm(hourly_cost=5)
    await clock.advance("20m")
    await fleet.settle()
    await clock.advance("2d17m")

    assert "worth 120.00" in (await api.get("/")).text


async def test_observe_mode_shows_what_sleep_would_have_saved(fleet, api, clock):
    await fleet.change_provider(mode="observe")
    await fleet.change_policy("default", sleep_window="08:00-12:00 UTC", recycle_after="2h")
    vm = await fleet.add_vm(hourly_cost=2)
    # Neither a recycle that is held back too, nor the end of the window, would have woken it.
    for span in ("1h", "2h", "7h"):
        await clock.advance(span)
        await fleet.change_provider(mode="observe", trust_silence=span == "2h")
        await fleet.settle()
    await fleet.post(f"vms/{vm}/activity")
    await clock.advance("3h")
    await fleet.settle()

    total = await totals(api)
    assert (total["hours_running"], total["hours_saved"]) == (about(13), 0)
    assert (total["hours_could_save"], total["money_could_save"]) == (about(9), about(18))
    assert "Sleep would have saved" in (await api.get("/")).text
    assert "Could save" in (await api.get("/report")).text


async def test_a_scheduled_wake_would_have_ended_the_saving(fleet, api, clock):
    await fleet.change_provider(mode="observe")
    await fleet.change_policy("default", sleep_window="08:00-11:00 UTC", wake_at="12:00 UTC")
    await fleet.add_vm()
    for _ in range(6):
        await clock.advance("1h")
        await fleet.settle()

    assert (await totals(api))["hours_could_save"] == about(3)


async def test_an_hour_has_the_price_of_its_type_at_the_time(fleet, api, provider, clock):
    await fleet.change_policy("default", sleep_after="off")
    for id, type, own in [("a", "small", None), ("b", "small", 10), ("c", "rare", None)]:
        await fleet.add_vm(id, hourly_cost=own)
        provider.machines[id].machine_type = type
    await clock.advance("1h")  # The first price is also that of this hour.
    for price in (1, 2):
        await fleet.change_provider(prices={"small": price, "large": 5})
        await fleet.reconcile()
        await clock.advance("1h")
    provider.machines["a"].machine_type = "large"
    await fleet.reconcile()
    await clock.advance("1h")

    groups = (await api.get("/v1/report?by=type")).ok()["groups"]
    assert [(g["key"], g["vms"], g["vms_without_price"], g["cost"]) for g in groups] == [
        ("small", 2, 0, about(1 + 1 + 2 + 40)),
        ("large", 1, 0, about(5)),
        ("rare", 1, 1, None),
    ]


async def test_a_type_that_toml_split_at_its_dot_is_named(api, provider):
    spec = {"kind": "http", "url": provider.url, "mode": "observe", "prices": {"t3": {"large": 1}}}
    assert 'in quotes, as \\"t3.large' in (await api.put("/v1/providers/p", spec)).text


async def test_a_month_outlives_the_events_and_the_vms(fleet, api, hub, clock):
    vm = await fleet.add_vm(hourly_cost=0.5)
    await clock.advance("1h")
    await fleet.settle()
    await clock.advance("10h")
    (await api.delete(f"/v1/vms/{vm}")).ok()
    before = await totals(api)
    await clock.advance("500d")
    await fleet.run(Pass.UPKEEP)

    assert not await fleet.events(vm=vm) and not await hub.db.all("TABLE ebbtide.savings")
    assert await totals(api, month="2100-03") == before
    assert before["money_saved"] == about(5)


@pytest.mark.parametrize(
    ("query", "why"),
    [
        ("month=12/2026", "'12/2026' is not a month: write it like 2026-12"),
        ("month=2100-04", "2100-04 has not begun"),
        ("by=team", "use owner, policy, provider, type or label:KEY"),
        ("by=label:", "cannot group by 'label:'"),
    ],
)
async def test_a_bad_request_is_named(api, query, why):
    assert why in (await api.get(f"/v1/report?{query}")).text


async def test_the_page_and_its_download_keep_an_owner_as_text(fleet, api, clock):
    await fleet.add_vm(owner="=<b>Zoë")
    await clock.advance("2h")

    page = (await api.get("/report")).text
    assert "=&lt;b&gt;Zoë" in page and "leaves out 1 VM with no price" in page
    download = (await api.get("/report.csv?month=2100-03")).text
    assert download.splitlines()[1] == "2100-03,'=<b>Zoë,1,1,2.00,,0.00,,0.00,"
    assert (await api.get("/report?by=x")).status == 422


def test_no_key_becomes_a_formula_a_number_or_a_date():
    left = ["ann@example.com", "Zoë, Ltd", "潮", "t3.large", "marketing"]
    guarded = ["=1+1", "+49", "-x", "@ann", " =1", "007", "1E5", "3-4", "TRUE", "Mar-24"]
    cells = {key: key for key in left} | {key: f"'{key}" for key in guarded}
    cells |= {"a;=1": "a;'=1", "a\n=1": "a =1", None: "(none)"}
    figures = dict.fromkeys(as_csv({"by": "", "groups": []}).decode().strip().split(","), 0)
    groups = [figures | {"key": key} for key in cells]

    written = as_csv({"month": "2100-03", "by": "owner", "groups": groups}).decode("utf-8-sig")
    assert [row["owner"] for row in csv.DictReader(io.StringIO(written))] == [*cells.values()]


async def test_an_owner_is_the_same_in_any_case(fleet, api):
    vms = [await fleet.add_vm(owner=owner) for owner in ("Ana@x.org", "ana@x.org")]
    await fleet.add_vm(owner="Bo@x.org")

    groups = (await api.get("/v1/report")).ok()["groups"]
    listed = (await api.get("/v1/vms?owner=ANA@x.org")).ok()["vms"]

    assert {group["key"]: group["vms"] for group in groups} == {"ana@x.org": 2, "Bo@x.org": 1}
    assert [vm["id"] for vm in listed] == vms
