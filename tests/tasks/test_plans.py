"""What a statement reads must not grow with the table, whatever its statistics say."""

import pytest

from app.tasks import transitions
from app.tasks.transitions import Ending, SignOfLife

ADD = """
INSERT INTO ebbtide.tasks (prompt, target, state, check_at)
SELECT 'x', 'pool', :state, ebbtide.now() + '1 h' FROM generate_series(1, :n) RETURNING id
"""
ROWS_READ = """
SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'tasks'
"""


@pytest.mark.parametrize("history", [100, 20_000])
async def test_a_callback_reads_one_task_in_a_burst_that_follows_a_quiet_spell(hub, history):
    await hub.db.run(ADD, state="succeeded", n=history)
    await hub.db.run("ANALYZE ebbtide.tasks")
    task, *_ = await hub.db.column(ADD, state="running", n=2000)

    async with hub.db.transaction() as tx:
        before = await tx.value(ROWS_READ)
        assert await transitions.hear(tx, [SignOfLife(task)])
        assert await transitions.end(tx, [Ending(task, "succeeded")])

        assert await tx.value(ROWS_READ) - before == 2
