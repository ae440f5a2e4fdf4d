"""Fills a migrated, empty database with a large fleet and a month of its history.

    python -m benchmarks.big_fleet DATABASE_URL [VMS [TASKS]]

Its providers and targets point nowhere, and no row is due for a remote call: it is for reading.
"""

import sys

import psycopg

_RESOURCES = """
INSERT INTO ebbtide.providers (name, spec, has_uids)
SELECT name, '{"kind": "http", "url": "http://cloud.invalid", "mode": "enforce"}', false
FROM unnest(ARRAY['eu-west', 'us-east', 'lab']) name;
INSERT INTO ebbtide.targets (name, spec)
SELECT name, jsonb_build_object('url', 'http://run.invalid', 'secret', 'whsec_' || repeat('A', 32))
FROM unnest(ARRAY['pool', 'gpu', 'rare']) name;
INSERT INTO ebbtide.agents (name, spec) VALUES ('coder', '{}'), ('rare', '{}');
INSERT INTO ebbtide.policies (name, spec, debounce)
VALUES ('dev', '{"sleep_after": "30m", "warn_before": ["1h"], "recycle_after": "7d"}', '30 s')
"""

# Of every 20 VMs, 6 run, 11 sleep and 3 are recycled. One in 20,000 has leaked. One owner has a
# ninth of them, and 5,000 others share the rest.
_VMS = """
INSERT INTO ebbtide.vms (id, ref, provider, policy, owner, labels, hourly_cost, state, desired,
    is_recycled, leaked, decision, power_actor, created_at, registered_at, state_since,
    last_active_at, active_until, awake_until, last_signal, review_at, name, machine_type,
    hold_reason, hold_by, expires_at)
SELECT id, id, CASE WHEN n % 5000 = 0 THEN 'lab' WHEN n % 3 = 0 THEN 'us-east' ELSE 'eu-west' END,
    CASE WHEN n % 7 = 0 THEN 'dev' ELSE 'default' END,
    CASE WHEN n % 9 = 0 THEN 'ci' ELSE 'user' || n % 5000 END || '@example.com',
    jsonb_build_object('team', (ARRAY['ml', 'web', 'infra'])[1 + n % 3], 'slot', n::text),
    0.04 * (1 + n % 4), state, CASE state WHEN 'running' THEN state ELSE 'sleeping' END,
    state = 'recycled', state = 'recycled' AND n % 20000 < 20 AND kind = 17,
    CASE state WHEN 'recycled' THEN 'already_recycled' ELSE 'not_due' END, 'ebbtide',
    born, born, least(active + '15 min', now()), active, active, active,
    (ARRAY['terminal input', 'task progress', 'its agent'])[1 + n % 3],
    CASE WHEN state <> 'recycled' THEN now() + '1 h' END,
    CASE WHEN n % 11 > 0 THEN 'box-' || left(md5(n::text), 10) END, 'm7i.' || 1 + n % 4 || 'xlarge',
    CASE WHEN n % 499 = 0 THEN 'under study' END, CASE WHEN n % 499 = 0 THEN 'admin' END,
    CASE WHEN n % 49 = 0 THEN now() + '6 h' + random() * interval '17 h' END
FROM generate_series(1, {vms}) n,
    LATERAL (SELECT 'vm-' || lpad(n::text, 7, '0'), (n * 7) % 20, now() - interval '30 d')
        a(id, kind, born),
    LATERAL (SELECT CASE WHEN kind < 6 THEN 'running' WHEN kind < 17 THEN 'sleeping'
            ELSE 'recycled' END,
        now() - CASE WHEN kind < 6 THEN random() * interval '12 min'
            WHEN kind < 17 THEN '20 min' + random() * interval '70 h'
            ELSE '73 h' + random() * interval '9 d' END) b(state, active);

UPDATE ebbtide.vms SET state_since = last_active_at + '3 d' WHERE is_recycled;
INSERT INTO ebbtide.recycles (vm, provider, method, actor, stage, automatic, grounds, claimed_at,
    attempts, remote_deleted, errors, snapshot)
SELECT id, provider, 'idle', 'ebbtide', 'done', true,
    jsonb_build_object('reason', 'it has been idle for 3 d', 'policy', policy, 'warning', NULL,
        'last_active_at', last_active_at, 'last_signal', last_signal),
    state_since, CASE WHEN leaked THEN 5 ELSE 1 END, NOT leaked,
    CASE WHEN leaked THEN ARRAY['HTTP 500'] ELSE ARRAY[]::text[] END, 'snap-' || id
FROM ebbtide.vms WHERE is_recycled;
INSERT INTO ebbtide.snapshots (provider, name, vm, policy, vm_name, owner, labels, taken_at)
SELECT provider, 'snap-' || id, id, policy, name, owner, labels, state_since
FROM ebbtide.vms WHERE is_recycled ORDER BY state_since;

INSERT INTO ebbtide.events (at, type, vm, actor, data)
SELECT registered_at, 'vm.registered', id, 'admin', jsonb_build_object('policy', policy)
FROM ebbtide.vms UNION ALL
SELECT state_since, 'vm.slept', id, 'ebbtide', jsonb_build_object('by', 'ebbtide')
FROM ebbtide.vms WHERE state = 'sleeping';

INSERT INTO ebbtide.quiet_spells (vm, signal, began_at, ended_at)
SELECT id, signal, ended_at - (1 + (hashtext(id || day) & 255)) * interval '5 min', ended_at
FROM ebbtide.vms, generate_series(0, 4) day, unnest(ARRAY['activity', 'keep_awake']) signal,
    LATERAL (SELECT last_active_at - day * interval '1 d') spell(ended_at)
"""

# Ids sort by age, as real ones do. The newest one in 200 is still live. One tenant has a third of
# them. Half are in conversations of ten, and one in ten has printed something.
_TASKS = """
INSERT INTO ebbtide.tasks (id, state, target, vm, agent, prompt, metadata, idempotency_key,
    created_at, check_at, accepted_at, started_at, ended_at, attempts, reason, tenant, order_key,
    priority, not_before)
SELECT (lpad(to_hex((date_part('epoch', born) * 1000)::bigint), 12, '0')
        || '7' || left(md5(n::text), 19))::uuid,
    state, CASE WHEN n <= 5 THEN 'rare' WHEN n % 9 = 0 THEN 'gpu' ELSE 'pool' END,
    CASE WHEN n % 2 = 0 AND live = 0 AND born < now() - interval '13 d'
        THEN 'vm-' || lpad((1 + n / 2 % {vms})::text, 7, '0') END,
    CASE WHEN n <= 5 THEN 'rare' ELSE 'coder' END,
    (ARRAY['Fix the failing test in billing', 'Review the open pull request', 'Upgrade the linter',
        'Write release notes', 'Find why the nightly build is slow'])[1 + n % 5] || ' #' || n,
    jsonb_build_object('run', n / 10, 'repo', (ARRAY['api', 'web', 'docs'])[1 + n % 3]),
    'key-' || n, born, now() + '1 h', began, began,
    CASE WHEN live = 0 THEN least(born + (5 + n % 300) * interval '1 s', now()) END, 1,
    CASE state WHEN 'failed' THEN 'exit status 1' WHEN 'expired' THEN 'undelivered'
        WHEN 'cancelled' THEN 'cancelled by admin' END,
    CASE WHEN n % 3 = 0 THEN 'acme' ELSE 'tenant-' || n % 2000 END,
    CASE WHEN n % 2 = 1 AND live = 0 THEN 'chat-' || n / 20 END,
    CASE WHEN n % 50 = 0 THEN 10 WHEN n % 13 = 0 THEN -5 ELSE 0 END,
    CASE WHEN n % 40 = 0 THEN born END
FROM generate_series(1, {tasks}) n,
    LATERAL (SELECT now() - interval '29 d' * (1 - n / {tasks}.0), (n > {tasks} * 0.995)::int)
        a(born, live),
    LATERAL (SELECT CASE WHEN live = 1 THEN (ARRAY['running', 'queued', 'running'])[1 + n % 3]
        WHEN n <= 20 THEN 'expired' WHEN n % 23 = 0 THEN 'failed' WHEN n % 97 = 0 THEN 'cancelled'
        ELSE 'succeeded' END) b(state),
    LATERAL (SELECT CASE WHEN state <> 'queued' THEN born END) c(began);

INSERT INTO ebbtide.outbox (task, lane, due_at)
SELECT id, 'target:' || target, now() + '1 h' FROM ebbtide.tasks WHERE state = 'queued';
INSERT INTO ebbtide.output (task, stream, ends, bytes, text)
SELECT id, 'stdout', piece * 100, piece * 100, rpad('step ' || piece, 99, '.') || chr(10)
FROM ebbtide.tasks, generate_series(1, 3) piece
WHERE started_at IS NOT NULL AND idempotency_key LIKE '%7';
INSERT INTO ebbtide.events (at, type, task, actor, data)
SELECT ended_at, 'task.' || state, id, 'executor',
    jsonb_build_object('state', state, 'reason', reason)
FROM ebbtide.tasks WHERE ended_at IS NOT NULL
"""

# What the triggers would have recorded, had each VM slept 14 hours in every 24.
_METERED = """
SET timezone = 'UTC';
UPDATE ebbtide.meters SET opened_at = date_trunc('month', now()) - {months} * interval '1 month';
INSERT INTO ebbtide.meter_months (month, meter, running, saved, could_save)
SELECT date_trunc('month', now()) - back * interval '1 month', id, 300 * 3600, 420 * 3600, 0
FROM generate_series({months}, 0, -1) back, ebbtide.meters;
INSERT INTO ebbtide.savings (meter, counts_as, began_at, ended_at)
SELECT id, 'saved', woke - interval '14 h', woke FROM generate_series({nights} - 1, 0, -1) back,
    ebbtide.meters,
    LATERAL (SELECT now() - back * interval '24 h' - id % 600 * interval '1 min') night(woke)
"""

# A working day's rise and fall: by the minute for two days, and by the hour before that.
_SAMPLES = """
INSERT INTO ebbtide.samples (at, span, figures)
SELECT at, span, jsonb_build_object('running', round({vms} * 0.85 * busy),
    'sleeping', round({vms} * 0.85 * (1 - busy)), 'succeeded', floor(ended * 0.94 + random()),
    'failed', floor(ended * 0.05 + random()), 'cancelled', floor(ended * 0.01 + random()))
FROM (
    SELECT now() - n * interval '1 min', interval '1 min' FROM generate_series(0, 2879) n
    UNION ALL SELECT now() - n * interval '1 h', '1 h' FROM generate_series(48, 720) n
) s(at, span),
    LATERAL (SELECT 0.35 + 0.24 * sin(date_part('epoch', now() - at) * pi() / 43200),
        date_part('epoch', span) / 3600) a(busy, hours),
    LATERAL (SELECT {tasks} / 696.0 * hours * busy / 0.35) b(ended)
"""


def load(database_url: str, vms: int = 100_000, tasks: int = 1_000_000) -> None:
    """Redis is left empty. `DeadlineRepairer(hub).repair()` gives the VMs their deadlines."""
    with psycopg.connect(database_url, autocommit=True) as connection:
        for script in (_RESOURCES, _VMS, _TASKS, _SAMPLES):
            connection.execute(script.replace("{vms}", f"{vms:d}").replace("{tasks}", f"{tasks:d}"))
        connection.execute("VACUUM ANALYZE")


def add_sleeps(connection: psycopg.Connection, months: int, nights: int) -> None:
    """The sums of so many months, and the single sleeps of so many nights."""
    connection.execute(_METERED.format(months=months, nights=nights))
    connection.execute("VACUUM ANALYZE ebbtide.meters, ebbtide.meter_months, ebbtide.savings")


if __name__ == "__main__":
    load(sys.argv[1], *map(int, sys.argv[2:]))
