import asyncio

import pytest

from app.core.lanes import Load
from app.core.passes import Pass
from app.core.seats import seated
from tests.support.fleet import eventually


def seat_for(hub, kind=Pass.SWEEP):
    return seated(hub, kind, lambda: False)


async def messages(hub):
    await hub.wakeups.flush()
    return await hub.redis.llen("ebbtide")


async def test_a_seat_is_one_passs_until_it_leaves(hub):
    async with seat_for(hub) as first, seat_for(hub) as second, seat_for(hub, Pass.POWER) as other:
        assert (bool(first), second, bool(other)) == (True, None, True)
    async with seat_for(hub) as third:
        assert third


async def test_wakeups_with_nobody_seated_make_one_message(hub):
    for _ in range(50):
        hub.wakeups.wake(Pass.SWEEP)

    assert await messages(hub) == 1


async def test_a_seated_pass_is_stirred_without_a_message(hub):
    async with seat_for(hub) as seat:
        hub.wakeups.wake(Pass.SWEEP)
        await eventually(seat.stirred.is_set)
        seat.stirred.clear()

    assert await messages(hub) == 0


async def test_a_wakeup_that_comes_as_a_pass_leaves_brings_another(hub):
    async with seat_for(hub):
        hub.wakeups.wake(Pass.SWEEP)
        assert await messages(hub) == 0

    assert await messages(hub) == 1


async def test_a_failing_pass_waits_for_the_next_tick(hub):
    with pytest.raises(ZeroDivisionError):
        async with seat_for(hub) as seat:
            seat.stirred.set()
            raise ZeroDivisionError

    assert await messages(hub) == 0


def test_hung_lanes_always_leave_room_for_an_idle_one():
    load = Load(width=64, lane_width=32)
    for _ in range(20):
        for lane, size in load.share(f"hung-{n}" for n in range(10)).items():
            load.add(lane, size)

    assert load.share(["hung-0", "idle"]).get("idle", 0) >= 1


async def test_a_pass_can_leave_while_its_seat_is_being_renewed(hub):
    async with asyncio.timeout(30):
        for turns_of_the_loop in range(12):
            async with seat_for(hub) as seat:
                assert seat
                await asyncio.sleep(0.02)  # When the first renewal is sent.
                for _ in range(turns_of_the_loop):
                    await asyncio.sleep(0)
