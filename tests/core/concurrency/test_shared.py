import asyncio

import pytest

from app.core.concurrency.shared import Shared


@pytest.mark.parametrize(("if_took", "answers"), [(0.01, [1, 1]), (3600, [1, 2])])
async def test_only_a_result_that_was_slow_to_get_is_kept(if_took, answers):
    runs = []

    async def count():
        runs.append(await asyncio.sleep(0.02))
        return len(runs)

    shared = Shared(count, keep=60, if_took=if_took)

    assert [await shared(), await shared()] == answers
