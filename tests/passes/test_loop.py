import asyncio
import math

from app.passes.calls import Calls
from app.passes.queues import Load
from tests.support.fleet import eventually


class Item(int):
    lane = "lane"


def started(call, n, lease_ends=math.inf):
    calls = Calls(call, Load(n, n), asyncio.Event())
    for item in range(n):
        calls.add(Item(item), 1, lease_ends)
    return calls


async def test_calls_that_hang_hold_up_no_other():
    async def call(item):
        if item < 999:
            await asyncio.Event().wait()

    calls = started(call, 1000)

    assert await eventually(lambda: calls.done) == [(999, None)]
    assert calls.unfinished == 999
    calls.cancel()
    await calls.finish()


async def test_a_call_that_raises_is_counted_and_its_caller_goes_on():
    async def call(item):
        return 1 / (item % 2)

    calls = started(call, 200)
    await calls.finish()

    assert (calls.errors, calls.unfinished) == (100, 0)
    assert [item for item, _ in calls.done] == [*range(1, 200, 2)]


async def test_an_item_whose_lease_ran_out_while_it_waited_is_not_called():
    calls = started(lambda item: asyncio.sleep(0), 3, lease_ends=0)
    await calls.finish()

    assert (calls.done, calls.unfinished) == ([], 0)
