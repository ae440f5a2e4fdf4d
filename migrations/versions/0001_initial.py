"""The first schema."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

revision = "0001"
down_revision = None

KEY = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)
NOW = sa.text("ebbtide.now()")

TABLES = [
    "tokens",
    "strays",
    "recycles",
    "notifications",
    "vms",
    "tasks",
    "targets",
    "samples",
    "quiet_spells",
    "providers",
    "policies",
    "outbox",
    "hooks",
    "events",
    "control",
    "channels",
    "breakers",
    "api_stamp",
    "agents",
]
FUNCTIONS = [
    "submit_task",
    "fingerprint",
    "without_nulls",
    "submit_tasks",
    "weight",
    "lane",
    "check_task",
    "task_fault",
    "task_fields",
    "duration_fault",
    "name_fault",
    "object_fault",
    "signal",
    "refuse",
    "duration",
    "new_id",
    "micros",
    "id_at",
    "now",
]


def upgrade() -> None:
    run_script("basics")
    op.execute("CREATE SEQUENCE ebbtide.fences")
    create_tables()
    run_script("signals")
    run_script("submit")
    run_script("seed")


def downgrade() -> None:
    for table in TABLES:
        op.drop_table(table, schema="ebbtide")
    op.execute("DROP SEQUENCE ebbtide.fences")
    for function in FUNCTIONS:
        op.execute(f"DROP FUNCTION ebbtide.{function}")


def run_script(name: str) -> None:
    script = (Path(__file__).parents[1] / "sql" / f"0001_{name}.sql").read_text("utf-8")
    op.get_bind().exec_driver_sql(script, execution_options={"no_parameters": True})


def create_tables() -> None:
    op.create_table(
        "agents",
        sa.Column("name", KEY, nullable=False),
        sa.Column("spec", JSONB, nullable=False),
        sa.Column("updated_at", TIME, server_default=NOW, nullable=False),
        sa.Column("bytes", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("name"),
        schema="ebbtide",
    )
    op.create_table(
        "api_stamp",
        sa.Column("only_row", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("seen_at", TIME),
        sa.Column("outage_ended_at", TIME),
        sa.CheckConstraint("only_row", name="api_stamp_one"),
        sa.PrimaryKeyConstraint("only_row"),
        schema="ebbtide",
    )
    op.create_table(
        "breakers",
        sa.Column("lane", KEY, nullable=False),
        sa.Column("failed", ARRAY(sa.Text), nullable=False),
        sa.Column("failing_since", TIME, server_default=NOW, nullable=False),
        sa.Column("last_error", sa.Text(), nullable=False),
        sa.Column("probe_at", TIME),
        sa.PrimaryKeyConstraint("lane"),
        schema="ebbtide",
    )
    op.create_table(
        "channels",
        sa.Column("name", KEY, nullable=False),
        sa.Column("spec", JSONB, nullable=False),
        sa.Column("updated_at", TIME, server_default=NOW, nullable=False),
        sa.Column("types", ARRAY(sa.Text), nullable=False),
        sa.PrimaryKeyConstraint("name"),
        schema="ebbtide",
    )
    op.create_table(
        "control",
        sa.Column("only_row", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("secret", sa.Text(), nullable=False),
        sa.Column("paused_at", TIME),
        sa.Column("lead_from", TIME),
        sa.Column("channels_changed_at", TIME),
        sa.Column("rescan_after", KEY),
        sa.CheckConstraint("only_row", name="control_one"),
        sa.PrimaryKeyConstraint("only_row"),
        schema="ebbtide",
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("at", TIME, server_default=NOW, nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("vm", KEY),
        sa.Column("task", sa.Uuid()),
        sa.Column("actor", sa.Text()),
        sa.Column("data", JSONB, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        schema="ebbtide",
    )
    op.create_index(
        "events_task",
        "events",
        ["task"],
        schema="ebbtide",
        postgresql_where=sa.text("task IS NOT NULL"),
    )
    op.create_index("events_type", "events", ["type", "at"], schema="ebbtide")
    op.create_index(
        "events_vm",
        "events",
        ["vm", "id"],
        schema="ebbtide",
        postgresql_where=sa.text("vm IS NOT NULL"),
    )
    op.create_table(
        "hooks",
        sa.Column("task", sa.Uuid(), nullable=False),
        sa.Column("vm", KEY, nullable=False),
        sa.Column("trigger", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("task"),
        schema="ebbtide",
    )
    op.create_index("hooks_vm", "hooks", ["vm"], schema="ebbtide")
    op.create_table(
        "outbox",
        sa.Column("task", sa.Uuid(), nullable=False),
        sa.Column("lane", KEY, nullable=False),
        sa.Column("due_at", TIME),
        sa.Column("fence", sa.BigInteger()),
        sa.Column("weight", sa.Integer(), server_default=sa.text("1"), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "may_have_arrived", sa.Boolean(), server_default=sa.text("false"), nullable=False
        ),
        sa.Column("orphan", sa.Text()),
        sa.Column("waiting_on", sa.Text()),
        sa.Column("last_error", sa.Text()),
        sa.PrimaryKeyConstraint("task"),
        schema="ebbtide",
    )
    op.create_index(
        "outbox_due",
        "outbox",
        ["lane", "due_at"],
        schema="ebbtide",
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index(
        "outbox_leased",
        "outbox",
        ["lane"],
        schema="ebbtide",
        postgresql_where=sa.text("fence IS NOT NULL"),
    )
    op.create_table(
        "policies",
        sa.Column("name", KEY, nullable=False),
        sa.Column("spec", JSONB, nullable=False),
        sa.Column("updated_at", TIME, server_default=NOW, nullable=False),
        sa.Column("debounce", sa.Interval(), nullable=False),
        sa.Column("lead_from", TIME),
        sa.PrimaryKeyConstraint("name"),
        schema="ebbtide",
    )
    op.create_table(
        "providers",
        sa.Column("name", KEY, nullable=False),
        sa.Column("spec", JSONB, nullable=False),
        sa.Column("updated_at", TIME, server_default=NOW, nullable=False),
        sa.Column("paused_at", TIME),
        sa.Column("lead_from", TIME),
        sa.Column("listed_at", TIME),
        sa.Column("has_uids", sa.Boolean(), nullable=False),
        sa.Column("heard_at", TIME, server_default=NOW, nullable=False),
        sa.Column("silent_recycles", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("health_error", sa.Text()),
        sa.Column("listing_error", sa.Text()),
        sa.Column("lane", KEY, sa.Computed("name", persisted=True), nullable=False),
        sa.Column("due_at", TIME),
        sa.Column("fence", sa.BigInteger()),
        sa.PrimaryKeyConstraint("name"),
        schema="ebbtide",
    )
    op.create_index(
        "providers_due",
        "providers",
        ["lane", "due_at"],
        schema="ebbtide",
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_table(
        "quiet_spells",
        sa.Column("vm", KEY, nullable=False),
        sa.Column("signal", sa.Text(), nullable=False),
        sa.Column("began_at", TIME, nullable=False),
        sa.Column("ended_at", TIME, nullable=False),
        schema="ebbtide",
    )
    op.create_index("quiet_spells_ended", "quiet_spells", ["ended_at"], schema="ebbtide")
    op.create_index("quiet_spells_vm", "quiet_spells", ["vm", "ended_at"], schema="ebbtide")
    op.create_table(
        "samples",
        sa.Column("at", TIME, nullable=False),
        sa.Column("span", sa.Interval(), nullable=False),
        sa.Column("figures", JSONB, nullable=False),
        sa.PrimaryKeyConstraint("at"),
        schema="ebbtide",
    )
    op.create_table(
        "targets",
        sa.Column("name", KEY, nullable=False),
        sa.Column("spec", JSONB, nullable=False),
        sa.Column("updated_at", TIME, server_default=NOW, nullable=False),
        sa.PrimaryKeyConstraint("name"),
        schema="ebbtide",
    )
    op.create_table(
        "tasks",
        sa.Column("id", sa.Uuid(), server_default=sa.text("ebbtide.new_id()"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'queued'"), nullable=False),
        sa.Column("target", KEY),
        sa.Column("vm", KEY),
        sa.Column("agent", KEY),
        sa.Column("idempotency_key", KEY),
        sa.Column("prompt", sa.Text(), nullable=False),
        sa.Column("model_params", JSONB, server_default=sa.text("'{}'"), nullable=False),
        sa.Column("metadata", JSONB, server_default=sa.text("'{}'"), nullable=False),
        sa.Column("ttl", sa.Interval(), server_default=sa.text("'24:00:00'"), nullable=False),
        sa.Column("timeout", sa.Interval(), server_default=sa.text("'24:00:00'"), nullable=False),
        sa.Column("recycle_vm_on", ARRAY(sa.Text), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary()),
        sa.Column("retry_of", sa.Uuid()),
        sa.Column("created_at", TIME, server_default=NOW, nullable=False),
        sa.Column("check_at", TIME, server_default=NOW, nullable=False),
        sa.Column("accepted_at", TIME),
        sa.Column("started_at", TIME),
        sa.Column("heard_at", TIME),
        sa.Column("rescued_at", TIME),
        sa.Column("ended_at", TIME),
        sa.Column("last_active_at", TIME),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("rescues", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("detail", sa.Text()),
        sa.Column("progress", JSONB),
        sa.Column("result", JSONB),
        sa.CheckConstraint(
            "state IN ('queued', 'dispatched', 'running') OR state IN ('succeeded', 'failed', 'cancelled', 'expired')",
            name="tasks_state",
        ),
        sa.CheckConstraint(
            "ttl BETWEEN '1 ms' AND '30 days' AND timeout BETWEEN '1 ms' AND '30 days' AND created_at BETWEEN '1970-01-01Z' AND '3000-01-01Z'",
            name="tasks_times_are_sane",
        ),
        sa.CheckConstraint(
            "target IS NOT NULL OR vm IS NOT NULL", name="tasks_need_a_target_or_vm"
        ),
        sa.PrimaryKeyConstraint("id"),
        schema="ebbtide",
    )
    op.create_index(
        "tasks_agent",
        "tasks",
        ["agent", "id"],
        schema="ebbtide",
        postgresql_where=sa.text("agent IS NOT NULL"),
    )
    op.create_index(
        "tasks_check",
        "tasks",
        ["check_at"],
        schema="ebbtide",
        postgresql_where=sa.text(
            "state IN ('queued', 'dispatched', 'running') AND isfinite(check_at)"
        ),
    )
    op.create_index(
        "tasks_ended",
        "tasks",
        ["ended_at"],
        schema="ebbtide",
        postgresql_where=sa.text("ended_at IS NOT NULL"),
    )
    op.create_index(
        "tasks_in_flight",
        "tasks",
        ["target"],
        schema="ebbtide",
        postgresql_where=sa.text("state IN ('dispatched', 'running')"),
    )
    op.create_index(
        "tasks_key",
        "tasks",
        ["idempotency_key"],
        unique=True,
        schema="ebbtide",
        postgresql_where=sa.text("idempotency_key IS NOT NULL"),
    )
    op.create_index(
        "tasks_metadata",
        "tasks",
        ["metadata"],
        schema="ebbtide",
        postgresql_where=sa.text("metadata <> '{}'"),
        postgresql_using="gin",
    )
    op.create_index(
        "tasks_target",
        "tasks",
        ["target", "id"],
        schema="ebbtide",
        postgresql_where=sa.text("target IS NOT NULL"),
    )
    op.create_index(
        "tasks_unsuccessful",
        "tasks",
        ["state", "id"],
        schema="ebbtide",
        postgresql_where=sa.text("state IN ('failed', 'cancelled', 'expired')"),
    )
    op.create_index(
        "tasks_vm", "tasks", ["vm"], schema="ebbtide", postgresql_where=sa.text("vm IS NOT NULL")
    )
    op.create_table(
        "vms",
        sa.Column("id", KEY, nullable=False),
        sa.Column("provider", KEY, nullable=False),
        sa.Column("ref", KEY, nullable=False),
        sa.Column("policy", KEY, server_default=sa.text("'default'"), nullable=False),
        sa.Column("uid", sa.Text()),
        sa.Column("owner", sa.Text()),
        sa.Column("labels", JSONB, server_default=sa.text("'{}'"), nullable=False),
        sa.Column("executor", JSONB),
        sa.Column("hourly_cost", sa.Float()),
        sa.Column("origin", sa.Text(), server_default=sa.text("'registered'"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'running'"), nullable=False),
        sa.Column("created_at", TIME, server_default=NOW, nullable=False),
        sa.Column("registered_at", TIME, server_default=NOW, nullable=False),
        sa.Column("state_since", TIME, server_default=NOW, nullable=False),
        sa.Column("expires_at", TIME),
        sa.Column("seen_at", TIME),
        sa.Column("lead_from", TIME),
        sa.Column("is_recycled", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("leaked", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("last_active_at", TIME),
        sa.Column("active_until", TIME),
        sa.Column("agent_due_at", TIME),
        sa.Column("awake_until", TIME, server_default=NOW, nullable=False),
        sa.Column("last_signal", sa.Text()),
        sa.Column("agent_status", sa.Text()),
        sa.Column("hold_reason", sa.Text()),
        sa.Column("hold_by", sa.Text()),
        sa.Column("hold_until", TIME),
        sa.Column("warned_due", TIME),
        sa.Column("warned_at", TIME),
        sa.Column("stated_at", TIME),
        sa.Column("warning_taken_at", TIME),
        sa.Column("warned_lead", sa.Interval()),
        sa.Column("warning_channel", sa.Text()),
        sa.Column("decision", sa.Text(), server_default=sa.text("'not_due'"), nullable=False),
        sa.Column("withheld", sa.Text()),
        sa.Column("brake", sa.Text()),
        sa.Column("review_at", TIME, server_default=NOW),
        sa.Column("desired", sa.Text(), server_default=sa.text("'running'"), nullable=False),
        sa.Column("power_calls", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("power_actor", sa.Text()),
        sa.Column("power_error", sa.Text()),
        sa.Column("lane", KEY, sa.Computed("'power:' || provider", persisted=True), nullable=False),
        sa.Column("due_at", TIME),
        sa.Column("fence", sa.BigInteger()),
        sa.CheckConstraint(
            "state IN ('running', 'sleeping', 'waking') OR state IN ('recycling', 'recycled')",
            name="vms_state",
        ),
        sa.PrimaryKeyConstraint("id"),
        schema="ebbtide",
    )
    op.create_index(
        "vms_braked",
        "vms",
        ["brake", "provider"],
        schema="ebbtide",
        postgresql_where=sa.text("brake IS NOT NULL"),
    )
    op.create_index(
        "vms_due",
        "vms",
        ["lane", "due_at"],
        schema="ebbtide",
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index(
        "vms_leaked", "vms", ["id"], schema="ebbtide", postgresql_where=sa.text("leaked")
    )
    op.create_index(
        "vms_owner",
        "vms",
        ["owner"],
        schema="ebbtide",
        postgresql_where=sa.text("owner IS NOT NULL"),
    )
    op.create_index(
        "vms_recycled_ref",
        "vms",
        ["provider", "ref"],
        schema="ebbtide",
        postgresql_where=sa.text("is_recycled"),
    )
    op.create_index(
        "vms_ref",
        "vms",
        ["provider", "ref"],
        unique=True,
        schema="ebbtide",
        postgresql_where=sa.text("NOT is_recycled"),
    )
    op.create_index(
        "vms_review",
        "vms",
        ["review_at"],
        schema="ebbtide",
        postgresql_where=sa.text("review_at IS NOT NULL"),
    )
    op.create_index(
        "vms_uid",
        "vms",
        ["provider", "uid"],
        schema="ebbtide",
        postgresql_where=sa.text("uid IS NOT NULL"),
    )
    op.create_index(
        "vms_unavailable",
        "vms",
        ["id"],
        schema="ebbtide",
        postgresql_where=sa.text("decision = 'unavailable'"),
    )
    op.create_table(
        "notifications",
        sa.Column("id", sa.Uuid(), server_default=sa.text("ebbtide.new_id()"), nullable=False),
        sa.Column("event", sa.BigInteger(), nullable=False),
        sa.Column("channel", KEY, nullable=False),
        sa.Column(
            "lane", KEY, sa.Computed("'channel:' || channel", persisted=True), nullable=False
        ),
        sa.Column("due_at", TIME),
        sa.Column("fence", sa.BigInteger()),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.ForeignKeyConstraint(["channel"], ["ebbtide.channels.name"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["event"], ["ebbtide.events.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        schema="ebbtide",
    )
    op.create_index(
        "notifications_due",
        "notifications",
        ["lane", "due_at"],
        schema="ebbtide",
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index("notifications_event", "notifications", ["event"], schema="ebbtide")
    op.create_table(
        "recycles",
        sa.Column("vm", KEY, nullable=False),
        sa.Column("provider", KEY, nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("automatic", sa.Boolean(), nullable=False),
        sa.Column("grounds", JSONB, nullable=False),
        sa.Column("claimed_at", TIME, server_default=NOW, nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "recycle_delete_exhausted",
            sa.Boolean(),
            server_default=sa.text("false"),
            nullable=False,
        ),
        sa.Column("remote_deleted", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("errors", ARRAY(sa.Text), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("snapshot", sa.Text()),
        sa.Column("cleanup_by", sa.Text()),
        sa.Column("watch_until", TIME),
        sa.Column("settled_at", TIME),
        sa.Column("cleanup_at", TIME),
        sa.Column(
            "lane",
            KEY,
            sa.Computed(
                "CASE stage WHEN 'delete' THEN 'provider:' ELSE 'after:' END || provider",
                persisted=True,
            ),
            nullable=False,
        ),
        sa.Column("due_at", TIME),
        sa.Column("fence", sa.BigInteger()),
        sa.CheckConstraint("attempts <= 5", name="recycles_attempts"),
        sa.ForeignKeyConstraint(
            ["vm"],
            ["ebbtide.vms.id"],
        ),
        sa.PrimaryKeyConstraint("vm"),
        schema="ebbtide",
    )
    op.create_index("recycles_claimed", "recycles", ["claimed_at"], schema="ebbtide")
    op.create_index(
        "recycles_due",
        "recycles",
        ["lane", "due_at"],
        schema="ebbtide",
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_table(
        "strays",
        sa.Column("provider", KEY, nullable=False),
        sa.Column("ref", KEY, nullable=False),
        sa.Column("uid", sa.Text()),
        sa.Column("power", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["provider"], ["ebbtide.providers.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("provider", "ref"),
        schema="ebbtide",
    )
    op.create_table(
        "tokens",
        sa.Column("name", KEY, nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("scopes", ARRAY(sa.Text), nullable=False),
        sa.Column("vm", KEY),
        sa.Column("created_at", TIME, server_default=NOW, nullable=False),
        sa.Column("expires_at", TIME),
        sa.ForeignKeyConstraint(["vm"], ["ebbtide.vms.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("name"),
        sa.UniqueConstraint("digest"),
        schema="ebbtide",
    )
    op.create_index(
        "tokens_vm", "tokens", ["vm"], schema="ebbtide", postgresql_where=sa.text("vm IS NOT NULL")
    )
