"""Keeps the output of tasks, and their secrets while they live."""

from alembic import op

revision = "0006"
down_revision = "0005"

_FUNCTIONS = (
    *("take_reports", "without_tasks", "append_output", "output_end", "any_limited", "end_tasks"),
    *("hear", "task_event", "may_print", "patience", "emit"),
)


def upgrade() -> None:
    op.execute("""
        ALTER TABLE ebbtide.tasks
            ADD result_truncated boolean NOT NULL DEFAULT false,
            ADD unstopped boolean NOT NULL DEFAULT false,
            ADD secrets text, ADD secret_names text[];
        CREATE TABLE ebbtide.output (
            task uuid REFERENCES ebbtide.tasks ON DELETE CASCADE,
            stream text COLLATE "C",
            ends bigint,
            bytes bigint NOT NULL,
            text text NOT NULL,
            PRIMARY KEY (task, stream, ends)
        );
    """)


def downgrade() -> None:
    """A task must never run without its secrets, so those that have some are cancelled."""
    op.execute(f"""
        DROP FUNCTION IF EXISTS {", ".join(f"ebbtide.{name}" for name in _FUNCTIONS)};
        UPDATE ebbtide.control SET functions = NULL;
        UPDATE ebbtide.channels SET types = array_remove(types, 'task.started');
        UPDATE ebbtide.tasks SET state = 'cancelled', ended_at = ebbtide.now(),
            reason = 'its secrets were lost in a downgrade' WHERE secrets IS NOT NULL;
        DROP TABLE ebbtide.output;
        ALTER TABLE ebbtide.tasks
            DROP result_truncated, DROP unstopped, DROP secrets, DROP secret_names;
    """)
