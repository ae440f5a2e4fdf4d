"""Every table, in the schema `ebbtide`. A test holds the migrations to this.

Queues share three columns. `lane` is whom the work is for, `due_at` is when to take it next, and
`fence` names the claim that may settle it. Claiming moves `due_at` to the end of a lease.

Locks are taken in this order, and within a table by id: control, vms, tasks, everything else.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Integer, Interval, Table, Text, Uuid
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from app.core.lanes import LaneKind

SCHEMA = "ebbtide"
metadata = sa.MetaData(schema=SCHEMA)

LIVE_TASK_STATES = ("queued", "dispatched", "running")
LIVE_TASK = f"state IN {LIVE_TASK_STATES}"
ALL_LIVE_TASKS = f"{LIVE_TASK} AND isfinite(check_at)"
"""The same tasks, for statements that want their index. After a quiet spell the planner thinks it
empty, so under the plain condition it would read a whole burst of tasks to find any one of them."""
LIVE_TASK_OF_VM = f"{LIVE_TASK} AND ended_at IS NULL"
"""The same again, so that the index of a VM's tasks skips its history."""
USES_ITS_VM = "coalesce(not_before <= coalesce(ended_at, ebbtide.now()), true)"
"""SQL for a task whose time has come."""
LIVE_VM = "state IN ('running', 'sleeping', 'waking')"
OWNED = "lower(owner) = lower(:owner)"
"""SQL for the `owner` filter of lists."""

_NOW = "ebbtide.now()"
_Time = sa.DateTime(timezone=True)
_Key = Text(collation="C")  # Pages and lanes sort the same in every locale, and faster.


def _required(name: str, kind: Any, default: str | None = None) -> Column[Any]:
    return Column(name, kind, nullable=False, server_default=sa.text(default) if default else None)


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _index(name: str, *columns: Any, where: str | None = None, **options: Any) -> sa.Index:
    return sa.Index(name, *columns, postgresql_where=sa.text(where) if where else None, **options)


def _queue(name: str, lane: str | None = None, then: tuple[Any, ...] = ()) -> list[Any]:
    computed = [sa.Computed(lane, persisted=True)] if lane else []
    return [
        Column("lane", _Key, *computed, nullable=False),
        Column("due_at", _Time),
        Column("fence", BigInteger),
        _index(f"{name}_due", "lane", "due_at", *then, where="due_at IS NOT NULL"),
    ]


def _resource(name: str, *columns: Any) -> Table:
    return Table(
        name,
        metadata,
        Column("name", _Key, primary_key=True),
        _required("spec", JSONB),
        _required("updated_at", _Time, _NOW),
        *columns,
    )


def _singleton(name: str, *columns: Any) -> Table:
    only = Column("only_row", Boolean, primary_key=True, server_default=sa.true())
    return Table(name, metadata, only, sa.CheckConstraint("only_row", f"{name}_one"), *columns)


fences = sa.Sequence("fences", metadata=metadata)

# `lead_from`, wherever it appears: nothing is recycled until a full warning lead after it.
control = _singleton(
    "control",
    _required("secret", Text),
    *_optional(_Time, "paused_at", "lead_from", "channels_changed_at"),
    Column("rescan_after", _Key),  # After a change of rules, how far the sweep has got.
    Column("fingerprint", Text),  # Of the database that this row was written in.
    Column("functions", Text),  # A digest of the SQL functions that are installed.
)

api_stamp = _singleton("api_stamp", *_optional(_Time, "seen_at", "outage_ended_at"))

providers = _resource(
    "providers",
    *_optional(_Time, "paused_at", "lead_from", "listed_at"),
    _required("has_uids", Boolean),
    _required("heard_at", _Time, _NOW),
    _required("silent_recycles", Integer, "0"),
    *_optional(Text, "health_error", "listing_error"),
    Column("lowered_to", Text),  # The mode that an operator last lowered it to.
    # Which backend answered first, and which answers in its place, if another does.
    *_optional(Text, "identity", "other_identity", "identity_error"),
    Column("pinned_at", _Time),
    _required("unlisted", Integer, "0"),  # How many VMs its last listing lacked.
    *_optional(_Time, "missing_together_at", "written_off_at"),
    *_queue("providers", "name"),
)
targets = _resource("targets", Column("last_tenant", _Key))  # Whose turn it was last.
agents = _resource("agents", _required("bytes", Integer, "0"))
policies = _resource("policies", _required("debounce", Interval), Column("lead_from", _Time))
channels = _resource("channels", _required("types", ARRAY(Text)))

vms = Table(
    "vms",
    metadata,
    Column("id", _Key, primary_key=True),
    *(_required(name, _Key) for name in ("provider", "ref")),
    _required("policy", _Key, "'default'"),
    *_optional(Text, "uid", "name", "owner"),
    _required("labels", JSONB, "'{}'"),
    Column("executor", JSONB),  # As it was registered.
    Column("executor_moved_to", Text),  # On the word of the VM's own token alone.
    *_optional(sa.Float, "hourly_cost", "type_price"),  # Its own, and its provider's for its type.
    Column("machine_type", Text),
    Column("would_sleep_at", _Time),  # When observe mode last held back its sleep.
    _required("origin", Text, "'registered'"),
    _required("state", Text, "'running'"),
    *(_required(name, _Time, _NOW) for name in ("created_at", "registered_at", "state_since")),
    *_optional(_Time, "expires_at", "seen_at", "missing_since", "lead_from"),
    _required("may_rebind", Boolean, "false"),  # Registered again, perhaps for a new machine.
    _required("is_recycled", Boolean, "false"),
    _required("leaked", Boolean, "false"),
    # Signals. None of these is indexed, so that writing them stays cheap.
    *_optional(_Time, "last_active_at", "active_until", "agent_due_at", "watched_since"),
    _required("awake_until", _Time, _NOW),
    *_optional(Text, "last_signal", "agent_status"),
    Column("boot_until", _Time),  # Until then its load is that of a boot, and is not activity.
    # The last thing other than activity that put off its sleep.
    Column("kept_awake_at", _Time),
    Column("kept_awake_by", Text),
    # What its owner has asked for, and why no channel can write to them.
    *_optional(_Time, "up_until", "away_until"),
    Column("owner_error", Text),
    # The hold.
    *_optional(Text, "hold_reason", "hold_by"),
    Column("hold_until", _Time),
    # The warning: it stands while `warned_due` is still the VM's due time.
    *_optional(_Time, "warned_due", "warned_at", "stated_at", "warning_taken_at"),
    Column("warned_lead", Interval),
    *_optional(Text, "warning_channel", "warning_error"),
    # What the sweep last found, and when it must look again.
    _required("decision", Text, "'not_due'"),
    *_optional(Text, "withheld", "brake"),
    Column("review_at", _Time, server_default=sa.text(_NOW)),
    # The last look before a claim, what it found in the way, and a hook that waits for it.
    _required("wants_last_look", Boolean, "false"),
    *_optional(_Time, "looked_at", "obstacle_since", "hooked_at"),
    *_optional(Text, "obstacle", "obstacle_brake", "hook"),
    # Sleep and wake.
    _required("desired", Text, "'running'"),
    _required("power_calls", Integer, "0"),
    *_optional(Text, "power_actor", "power_error", "undone_by"),
    *_optional(_Time, "sleep_began_at", "undone_at"),
    Column("sleep_refusal", Text),  # What its provider answered, until a sleep works.
    _required("sleeps_undone", Integer, "0"),  # In a row, each soon after it began.
    *_optional(_Time, "slept_at", "woke_at"),  # Its latest sleep, which needs no readings.
    _required("slept_idle", Boolean, "false"),
    *_queue("vms", LaneKind.POWER.sql("provider")),
    sa.CheckConstraint(f"{LIVE_VM} OR state IN ('recycling', 'recycled')", "vms_state"),
    _index("vms_ref", "provider", "ref", unique=True, where="NOT is_recycled"),
    _index("vms_recycled_ref", "provider", "ref", where="is_recycled"),
    _index("vms_uid", "provider", "uid", where="uid IS NOT NULL"),
    _index("vms_review", "review_at", where="review_at IS NOT NULL"),
    _index("vms_name", "name", where="name IS NOT NULL"),
    _index("vms_owner", "owner", where="owner IS NOT NULL"),
    _index("vms_owner_in_any_case", sa.text("lower(owner)"), where="owner IS NOT NULL"),
    _index("vms_hold_ends", "hold_until", where="hold_reason IS NOT NULL"),
    _index("vms_unreachable", "id", where="owner_error IS NOT NULL"),
    _index("vms_leaked", "id", where="leaked"),
    _index("vms_braked", "brake", "provider", where="brake IS NOT NULL"),
    _index("vms_unavailable", "id", where="decision = 'unavailable'"),
    _index("vms_missing", "provider", "missing_since", where="missing_since IS NOT NULL"),
)

# Signals for VMs whose rows were locked. One with no `activity` only asks for a review.
deferred_signals = Table(
    "deferred_signals",
    metadata,
    _required("vm", _Key),
    *_optional(Boolean, "activity", "reported"),
    Column("source", Text),
    Column("happened_at", _Time),
    _index("deferred_signals_vm", "vm"),
)

# What providers' own figures show of the VMs whose policies have `measure`.
measurements = Table(
    "measurements",
    metadata,
    Column("vm", _Key, sa.ForeignKey(vms.c.id, ondelete="CASCADE"), primary_key=True),
    _required("provider", _Key),
    Column("terms", JSONB),  # The machine and the thresholds that the rest is true of.
    *_optional(Interval, "period", "delay"),  # Its provider's cadence.
    *_optional(_Time, "asked_at", "covered_from", "covered_until", "gap_at"),
    *(Column("counters", JSONB), Column("counted_at", _Time)),
    *(*_optional(sa.Float, "cpu", "network"), Column("read_at", _Time)),  # The newest reading.
    *(Column("error", Text), Column("alert_at", _Time)),
    *_queue("measurements", LaneKind.MEASURE.sql("provider")),
)

# Machines in a provider's last listing that are nobody's VM.
unregistered = Table(
    "unregistered",
    metadata,
    Column("provider", _Key, sa.ForeignKey(providers.c.name, ondelete="CASCADE"), primary_key=True),
    Column("ref", _Key, primary_key=True),
    Column("uid", Text),
    _required("power", Text),
)

# Spells with no signal. A busy VM writes none, and they are all that a replay needs.
quiet_spells = Table(
    "quiet_spells",
    metadata,
    _required("vm", _Key),
    _required("signal", Text),
    _required("began_at", _Time),
    _required("ended_at", _Time),
    _index("quiet_spells_vm", "vm", "ended_at"),
    _index("quiet_spells_ended", "ended_at"),
)

recycles = Table(
    "recycles",
    metadata,
    Column("vm", _Key, sa.ForeignKey(vms.c.id), primary_key=True),
    _required("provider", _Key),
    *(_required(name, Text) for name in ("method", "actor", "stage")),
    _required("automatic", Boolean),
    _required("grounds", JSONB),
    _required("claimed_at", _Time, _NOW),
    _required("attempts", Integer, "0"),
    _required("recycle_delete_exhausted", Boolean, "false"),
    *(_required(name, Boolean, "false") for name in ("remote_deleted", "seen_gone")),
    _required("errors", ARRAY(Text), "'{}'"),
    *_optional(Text, "snapshot", "cleanup_by"),
    *_optional(_Time, "watch_until", "settled_at", "cleanup_at", "looked_at"),
    # Only deletes wait behind the provider's breaker.
    *_queue(
        "recycles",
        f"CASE stage WHEN 'delete' THEN '{LaneKind.PROVIDER}:' ELSE '{LaneKind.AFTER_DELETE}:' END"
        " || provider",
    ),
    sa.CheckConstraint("attempts <= 5", "recycles_attempts"),
    _index("recycles_claimed", "claimed_at"),
)

# These outlive their VMs' rows. `identity` is that of the backend where one was taken.
snapshots = Table(
    "snapshots",
    metadata,
    Column("id", BigInteger, sa.Identity(), primary_key=True),
    *(_required(name, _Key) for name in ("provider", "name", "vm", "policy")),
    *_optional(Text, "identity", "vm_name", "owner", "error"),
    _required("labels", JSONB),
    _required("taken_at", _Time, _NOW),
    *_optional(_Time, "expires_at", "deleted_at"),
    *_queue("snapshots", LaneKind.SNAPSHOT.sql("provider")),
    _index("snapshots_name", "provider", "name", unique=True, where="deleted_at IS NULL"),
)

_TASK_TIMES = (
    "check_at, accepted_at, started_at, heard_at, rescued_at, ended_at, last_active_at,"
    " heartbeat_at"
)
tasks = Table(
    "tasks",
    metadata,
    Column("id", Uuid, primary_key=True, server_default=sa.text("ebbtide.new_id()")),
    _required("state", Text, "'queued'"),
    *_optional(_Key, "target", "vm", "agent", "idempotency_key", "order_key", "tenant"),
    _required("priority", Integer, "0"),
    Column("not_before", _Time),
    _required("prompt", Text),
    *(_required(name, JSONB, "'{}'") for name in ("model_params", "metadata")),
    *(_required(name, Interval, "'24:00:00'") for name in ("ttl", "timeout")),
    _required("recycle_vm_on", ARRAY(Text), "'{}'"),
    Column("fingerprint", sa.LargeBinary),
    *_optional(Uuid, "retry_of", "retried_as"),
    *(_required(name, _Time, _NOW) for name in ("created_at", "check_at")),
    *_optional(_Time, "accepted_at", "started_at", "heard_at", "rescued_at", "ended_at"),
    *_optional(_Time, "last_active_at", "heartbeat_at"),
    *(_required(name, Integer, "0") for name in ("attempts", "rescues")),
    *_optional(Text, "reason", "detail"),
    *_optional(JSONB, "progress", "result"),
    _required("result_truncated", Boolean, "false"),
    _required("unstopped", Boolean, "false"),  # The hub ended it, and its run may be going on.
    Column("secrets", Text),
    Column("secret_names", ARRAY(Text)),
    sa.CheckConstraint(
        f"{LIVE_TASK} OR state IN ('succeeded', 'failed', 'cancelled', 'expired')", "tasks_state"
    ),
    sa.CheckConstraint("target IS NOT NULL OR vm IS NOT NULL", "tasks_need_a_target_or_vm"),
    sa.CheckConstraint(
        "ttl BETWEEN '1 ms' AND '30 days' AND timeout BETWEEN '1 ms' AND '30 days'"
        " AND created_at BETWEEN '1970-01-01Z' AND '3000-01-01Z'",
        "tasks_times_are_sane",
    ),
    sa.CheckConstraint(
        f"least({_TASK_TIMES}) >= '1970-01-01Z' AND greatest({_TASK_TIMES}) < '3000-01-01Z'"
        " AND least(attempts, rescues) >= 0",
        "tasks_progress_is_sane",
    ),
    sa.CheckConstraint(f"({LIVE_TASK}) = (ended_at IS NULL)", "tasks_have_ended_at_once_ended"),
    _index("tasks_key", "idempotency_key", unique=True, where="idempotency_key IS NOT NULL"),
    _index("tasks_vm", "vm", "ended_at", where="vm IS NOT NULL"),
    _index("tasks_target", "target", "id", where="target IS NOT NULL"),
    _index("tasks_agent", "agent", "id", where="agent IS NOT NULL"),
    _index(
        "tasks_unsuccessful", "state", "id", where="state IN ('failed', 'cancelled', 'expired')"
    ),
    _index("tasks_check", "check_at", where=ALL_LIVE_TASKS),
    _index("tasks_order_key", "order_key", "id", where="order_key IS NOT NULL"),
    _index("tasks_tenant", "tenant", "id", where="tenant IS NOT NULL"),
    _index("tasks_priority", "priority", "id", where="priority <> 0"),
    _index("tasks_not_before", "not_before", where="not_before IS NOT NULL"),
    _index("tasks_in_flight", "target", "tenant", where="state IN ('dispatched', 'running')"),
    _index("tasks_ended", "ended_at", where="ended_at IS NOT NULL"),
    _index("tasks_metadata", "metadata", where="metadata <> '{}'", postgresql_using="gin"),
)

outbox = Table(
    "outbox",
    metadata,
    # No foreign key, which would cost a sixth of a submit. A pass drops a row that has no task.
    Column("task", Uuid, primary_key=True),
    _required("tenant", _Key, "''"),
    _required("priority", Integer, "0"),
    _required("queued_at", _Time, _NOW),  # When its turn came, and its `ttl` started.
    # `due_at` is NULL until its turn, and then `ebbtide.ready()` unless it is claimed or backs off.
    *_queue("outbox", then=("tenant", sa.text("priority DESC"), "task")),
    _required("weight", Integer, "1"),
    _required("attempts", Integer, "0"),
    _required("may_have_arrived", Boolean, "false"),
    *_optional(Text, "orphan", "waiting_on", "last_error"),
    _index("outbox_leased", "lane", where="fence IS NOT NULL"),
)

# What runs have printed. `ends` and `bytes` count the stream up to the end of this piece.
output = Table(
    "output",
    metadata,
    Column("task", Uuid, sa.ForeignKey(tasks.c.id, ondelete="CASCADE"), primary_key=True),
    Column("stream", _Key, primary_key=True),
    Column("ends", BigInteger, primary_key=True),
    _required("bytes", BigInteger),
    _required("text", Text),
)

# The line for each order key, and the tasks that wait for their time. See functions/turns.sql.
turns = Table(
    "turns",
    metadata,
    Column("task", Uuid, primary_key=True),
    Column("order_key", _Key),
    _required("place", _Time),  # When it joins the line, or -infinity once it has the key.
    Column("check_at", _Time),
    Column(
        "patience", Interval
    ),  # How long it keeps the key after an end that its run may outlast.
    _index("turns_line", "order_key", "place", "task", where="order_key IS NOT NULL"),
    _index("turns_check", "check_at", where="check_at IS NOT NULL"),
)

# Lifecycle hooks that have fired, for the sweep to act on.
hooks = Table(
    "hooks",
    metadata,
    Column("task", Uuid, primary_key=True),
    _required("vm", _Key),
    _required("trigger", Text),
    _index("hooks_vm", "vm"),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger, sa.Identity(), primary_key=True),
    _required("at", _Time, _NOW),
    _required("type", Text),
    Column("vm", _Key),
    Column("task", Uuid),
    Column("actor", Text),
    _required("data", JSONB),
    _index("events_vm", "vm", "id", where="vm IS NOT NULL"),
    _index("events_warnings", "vm", where="type = 'vm.recycle_warning'"),
    _index("events_task", "task", where="task IS NOT NULL"),
    _index("events_type", "type", "at"),
)

notifications = Table(
    "notifications",
    metadata,
    Column("id", Uuid, primary_key=True, server_default=sa.text("ebbtide.new_id()")),
    Column("event", BigInteger, sa.ForeignKey(events.c.id, ondelete="CASCADE"), nullable=False),
    Column("channel", _Key, sa.ForeignKey(channels.c.name, ondelete="CASCADE"), nullable=False),
    *_queue("notifications", LaneKind.CHANNEL.sql("channel")),
    _required("attempts", Integer, "0"),
    _index("notifications_event", "event"),
)

# A row exists while a lane is failing. With `probe_at` set, the breaker is open.
breakers = Table(
    "breakers",
    metadata,
    Column("lane", _Key, primary_key=True),
    _required("failed", ARRAY(Text)),
    _required("failing_since", _Time, _NOW),
    _required("last_error", Text),
    Column("probe_at", _Time),
)

# A row exists while a lane is paced, because its far side has said that it is busy.
throttles = Table(
    "throttles",
    metadata,
    Column("lane", _Key, primary_key=True),
    _required("rate", sa.Float),  # Calls a second.
    Column("ceiling", sa.Float),  # The rate at which it was last refused.
    *(_required(name, _Time) for name in ("next_at", "refused_at")),
    Column("stalled_since", _Time),  # No call has been taken since.
    _required("last_error", Text),
)

# A VM's time on one set of terms. Since `since`, it `counts_as` running, saved, could_save or off.
meters = Table(
    "meters",
    metadata,
    Column("id", BigInteger, sa.Identity(), primary_key=True),
    *(_required(name, _Key) for name in ("vm", "provider", "policy")),
    *_optional(Text, "owner", "machine_type"),
    _required("labels", JSONB),
    Column("price", sa.Float),
    _required("counts_as", Text),
    *(_required(name, _Time, _NOW) for name in ("opened_at", "since")),
    Column("closed_at", _Time),
    _index("meters_vm", "vm", "closed_at"),
)

# The seconds of a meter's ended spells, by month in UTC. Like the meters, they are kept for good.
meter_months = Table(
    "meter_months",
    metadata,
    Column("month", _Time, primary_key=True),
    Column("meter", BigInteger, primary_key=True),
    *(_required(name, sa.Float) for name in ("running", "saved", "could_save")),
)

# The recent ones that saved, or could have, one by one: the overview's periods are not months.
savings = Table(
    "savings",
    metadata,
    _required("meter", BigInteger),
    _required("counts_as", Text),
    *(_required(name, _Time) for name in ("began_at", "ended_at")),
    _index("savings_ended", "ended_at"),
)

# The fleet over time. Each row covers the `span` that ends at `at`.
samples = Table(
    "samples",
    metadata,
    Column("at", _Time, primary_key=True),
    _required("span", Interval),
    _required("figures", JSONB),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", _Key, primary_key=True),
    Column("digest", sa.LargeBinary, nullable=False, unique=True),
    _required("scopes", ARRAY(Text)),
    Column("vm", _Key, sa.ForeignKey(vms.c.id, ondelete="CASCADE")),
    _required("created_at", _Time, _NOW),
    Column("expires_at", _Time),
    _index("tokens_vm", "vm", where="vm IS NOT NULL"),
)

logins = Table(
    "logins",
    metadata,
    Column("signature", _Key, primary_key=True),
    _required("expires_at", _Time),
)

notes = Table(
    "notes",
    metadata,
    Column("id", Uuid, primary_key=True),
    *(_required(name, Text) for name in ("kind", "content")),
    _required("expires_at", _Time),
)
