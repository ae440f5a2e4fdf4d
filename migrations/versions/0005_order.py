"""Gives tasks an order, a tenant, a priority and a time to start."""

from alembic import op

revision = "0005"
down_revision = "0004"

_IN_FLIGHT = "WHERE state IN ('dispatched', 'running')"
_FUNCTIONS = "take_turns", "next_tasks", "tenant_after", "in_flight", "ready", "submit_tasks"
_HANDOVER = "claim_tasks", "accept_tasks", "destination", "lacks_address"
_HELPERS = "priority_fault", "start_time", "default_order_key", "default_tenant"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE ebbtide.tasks
            ADD order_key text COLLATE "C", ADD tenant text COLLATE "C",
            ADD priority integer NOT NULL DEFAULT 0, ADD not_before timestamptz;
        UPDATE ebbtide.tasks t
        SET tenant = coalesce((SELECT owner FROM ebbtide.vms WHERE id = t.vm), 'unknown')
        WHERE ended_at IS NULL;

        CREATE INDEX tasks_order_key ON ebbtide.tasks (order_key, id) WHERE order_key IS NOT NULL;
        CREATE INDEX tasks_tenant ON ebbtide.tasks (tenant, id) WHERE tenant IS NOT NULL;
        CREATE INDEX tasks_priority ON ebbtide.tasks (priority, id) WHERE priority <> 0;
        CREATE INDEX tasks_not_before ON ebbtide.tasks (not_before) WHERE not_before IS NOT NULL;
        DROP INDEX ebbtide.tasks_in_flight;

        ALTER TABLE ebbtide.outbox
            ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
            ADD priority integer NOT NULL DEFAULT 0,
            ADD queued_at timestamptz NOT NULL DEFAULT ebbtide.now();
        UPDATE ebbtide.outbox SET tenant = coalesce(t.tenant, ''), queued_at = t.created_at
        FROM ebbtide.tasks t WHERE t.id = task;
        DROP INDEX ebbtide.outbox_due;
        CREATE INDEX outbox_due ON ebbtide.outbox (lane, due_at, tenant, priority DESC, task)
            WHERE due_at IS NOT NULL;

        CREATE TABLE ebbtide.turns (
            task uuid PRIMARY KEY,
            order_key text COLLATE "C",
            place timestamptz NOT NULL,
            check_at timestamptz,
            patience interval
        );
        CREATE INDEX turns_line ON ebbtide.turns (order_key, place, task)
            WHERE order_key IS NOT NULL;
        CREATE INDEX turns_check ON ebbtide.turns (check_at) WHERE check_at IS NOT NULL;

        ALTER TABLE ebbtide.targets ADD last_tenant text COLLATE "C";
        DROP FUNCTION IF EXISTS ebbtide.submit_tasks(jsonb);
    """)
    op.execute(f"CREATE INDEX tasks_in_flight ON ebbtide.tasks (target, tenant) {_IN_FLIGHT}")


def downgrade() -> None:
    """Tasks that wait for their turn all go at once, though none before its time."""
    functions = ", ".join(f"ebbtide.{name}" for name in (*_FUNCTIONS, *_HANDOVER, *_HELPERS))
    op.execute(f"""
        DROP FUNCTION IF EXISTS ebbtide.join_line CASCADE;
        DROP FUNCTION IF EXISTS {functions};
        UPDATE ebbtide.control SET functions = NULL;
        DROP TABLE ebbtide.turns;
        ALTER TABLE ebbtide.targets DROP last_tenant;
        UPDATE ebbtide.targets SET spec = spec - 'max_per_tenant';

        UPDATE ebbtide.outbox SET due_at = greatest(t.created_at, t.not_before)
        FROM ebbtide.tasks t WHERE t.id = task AND coalesce(due_at <= '1970-01-01Z', true);
        ALTER TABLE ebbtide.outbox DROP tenant, DROP priority, DROP queued_at;
        CREATE INDEX outbox_due ON ebbtide.outbox (lane, due_at) WHERE due_at IS NOT NULL;

        ALTER TABLE ebbtide.tasks DROP order_key, DROP tenant, DROP priority, DROP not_before;
        CREATE INDEX tasks_in_flight ON ebbtide.tasks (target) {_IN_FLIGHT};
    """)
