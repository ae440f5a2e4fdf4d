import asyncio

import pytest

from app.core.pass_kinds import Pass
from app.passes.queues import Load
from app.passes.slots import take_slot
from tests.support.fleet import eventually


def slot_for(hub, kind=Pass.SWEEP):
    return take_slot(hub, kind, lambda: False)


async def messages(hub):
    await hub.wakeups.flush()
    return await hub.redis.llen("ebbtide")


async def test_a_slot_is_one_passs_until_it_leaves(hub):
    async with slot_for(hub) as first, slot_for(hub) as second, slot_for(hub, Pass.POWER) as other:
        assert (bool(first), second, bool(other)) == (True, None, True)
    async with slot_for(hub) as third:
        assert third


async def test_a_second_delivery_pass_comes_when_asked_for_and_not_with_a_tick(hub):
    async with slot_for(hub, Pass.DELIVER) as first:
        async with take_slot(hub, Pass.DELIVER, lambda: False, alone=True) as ticked:
            assert ticked is None
        for _ in range(3):
            first.ask_for_another_pass()
            assert await messages(hub) == 1
        async with slot_for(hub, Pass.DELIVER) as second:
            assert second


async def test_wakeups_with_nobody_seated_make_one_message(hub):
    for _ in range(50):
        hub.wakeups.wake(Pass.SWEEP)

    assert await messages(hub) == 1


async def test_a_seated_pass_is_stirred_without_a_message(hub):
    async with slot_for(hub) as slot:
        hub.wakeups.wake(Pass.SWEEP)
        await eventually(slot.woken.is_set)
        slot.woken.clear()

    assert await messages(hub) == 0


async def test_a_wakeup_that_comes_as_a_pass_leaves_brings_another(hub):
    async with slot_for(hub):
        hub.wakeups.wake(Pass.SWEEP)
        assert await messages(hub) == 0

    assert await messages(hub) == 1


async def test_a_failing_pass_waits_for_the_next_tick(hub):
    with pytest.raises(ZeroDivisionError):
        async with slot_for(hub) as slot:
            slot.woken.set()
            raise ZeroDivisionError

    assert await messages(hub) == 0


def test_hung_lanes_always_leave_room_for_an_idle_one():
    load = Load(width=64, lane_width=32)
    for _ in range(20):
        for lane, size in load.share(f"hung-{n}" for n in range(10)).items():
            load.add(lane, size)

    assert load.share(["hung-0", "idle"]).get("idle", 0) >= 1


async def test_a_pass_can_leave_while_its_slot_is_being_renewed(hub):
    async with asyncio.timeout(30):
        for turns_of_the_loop in range(12):
            async with slot_for(hub) as slot:
                assert slot
                await asyncio.sleep(0.02)  # When the first renewal is sent.
                for _ in range(turns_of_the_loop):
                    await asyncio.sleep(0)
