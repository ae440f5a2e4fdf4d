import asyncio
import threading
from datetime import timedelta

import pytest

from app.providers.base import ProviderError, ProviderSpec
from app.providers.blocking import THREADS, BlockingProvider


class Bare(BlockingProvider):
    """Its SDK is the list of the requests that were made."""

    def connect(self):
        return []

    def explain(self, error):
        return None

    blocking_health = blocking_look = blocking_sleep = blocking_wake = None
    blocking_delete = blocking_page = None


def bare(seconds):
    return Bare(ProviderSpec(kind="bare", mode="enforce"), None, timedelta(seconds=seconds))


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


async def test_a_hung_provider_starves_no_other(gate):
    hung, healthy = bare(60), bare(60)
    stuck = [asyncio.create_task(hung.run(gate.wait)) for _ in range(4 * THREADS)]
    await asyncio.sleep(0)

    assert await healthy.run(lambda: "answered") == "answered"
    assert not any(call.done() for call in stuck)
    gate.set()
    await asyncio.gather(*stuck)


async def test_a_call_that_timed_out_in_the_queue_never_starts(gate):
    provider, started = bare(0.2), []
    calls = [provider.run(gate.wait) for _ in range(THREADS)] + [provider.run(started.append, 1)]

    errors = await asyncio.gather(*calls, return_exceptions=True)
    gate.set()
    provider._calls.shutdown()

    assert {str(error) for error in errors} == {"timed out"}
    assert started == []


async def test_a_call_that_timed_out_makes_no_further_request(gate):
    provider, made = bare(0.2), []
    provider.connect = lambda: made

    def look_then_delete():
        gate.wait()
        provider.sdk.append("delete")

    with pytest.raises(ProviderError, match="timed out"):
        await provider.run(look_then_delete)
    gate.set()
    provider._calls.shutdown()

    assert made == []


async def test_a_slow_request_is_made_once_and_its_failure_is_told_once(gate):
    provider, made = bare(1), []

    def copy():
        made.append("copy")
        gate.wait()
        raise ProviderError("disk full")

    assert [await provider.run(provider.carry_on, "copy", copy) for _ in range(2)] == [False] * 2
    gate.set()
    provider.timeout = timedelta(minutes=1)

    with pytest.raises(ProviderError, match="disk full"):
        await provider.run(provider.carry_on, "copy", copy)
    assert made == ["copy"]
    assert await provider.run(provider.carry_on, "copy", lambda: None)


async def test_the_text_of_an_unknown_error_is_withheld():
    with pytest.raises(ProviderError, match="failed with ValueError") as raised:
        await bare(60).run(int, "Bearer hunter2")

    assert "hunter2" not in str(raised.value)
