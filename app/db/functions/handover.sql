-- Claiming tasks for delivery, and recording that their executors took them. These are functions so
-- that each is planned once and takes one round trip.

-- A task for this VM waits, as for a wake, until the VM's executor has an address.
CREATE OR REPLACE FUNCTION ebbtide.lacks_address(target text, executor jsonb, moved_to text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT target IS NULL AND executor IS NOT NULL AND coalesce(moved_to, executor->>'url') IS NULL
$$;

-- Where a task goes: its target, or else its VM's executor. It is a table so that it is inlined.
CREATE OR REPLACE FUNCTION ebbtide.destination(of_target text, of_vm text)
RETURNS TABLE (destination text) LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT spec FROM ebbtide.targets WHERE name = of_target),
        (SELECT executor || CASE WHEN executor_moved_to IS NULL THEN '{"type": "vm"}'
            ELSE jsonb_build_object('type', 'vm', 'url', executor_moved_to, 'vouched_for', false) END
         FROM ebbtide.vms WHERE id = of_vm AND of_target IS NULL))::text
$$;

-- Leases what `next_tasks` chooses, under one new fence, and returns each with all of its context.
CREATE OR REPLACE FUNCTION ebbtide.claim_tasks(room jsonb, probes text[], lease interval)
RETURNS TABLE (
    task uuid, lane text, fence bigint, attempts int, orphan text, may_have_arrived boolean,
    last_error text, probe boolean, state text, rescues int, age float8, expired boolean, now float8,
    prompt text, secrets text, model_params text, metadata text, target text, destination text,
    preset text, preset_context text, vm text, vm_state text
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    chosen uuid[] := ebbtide.next_tasks(room, probes);
    claim bigint;
BEGIN
    IF chosen = '{}' THEN
        RETURN;
    END IF;
    claim := nextval('ebbtide.fences');
    -- The tasks are read in one sweep of their index, which costs far less than a lookup each. Only
    -- a full join is sure not to loop over them, however few rows the planner expects.
    RETURN QUERY
    WITH claimed AS (
        UPDATE ebbtide.outbox SET due_at = ebbtide.now() + lease, fence = claim,
            attempts = attempts + 1, may_have_arrived = may_have_arrived OR fence IS NOT NULL
        WHERE task = ANY(chosen) RETURNING *
    )
    SELECT o.task, o.lane, o.fence, o.attempts, o.orphan, o.may_have_arrived, o.last_error,
        o.lane = ANY(probes), t.state, t.rescues, date_part('epoch', ebbtide.now() - o.queued_at),
        t.state = 'queued' AND o.queued_at + t.ttl <= ebbtide.now(),
        date_part('epoch', ebbtide.now()), t.prompt, t.secrets,
        coalesce(a.spec->'model_params' || t.model_params, t.model_params)::text, t.metadata::text,
        t.target, (SELECT * FROM ebbtide.destination(t.target, t.vm)), t.agent,
        CASE WHEN a.name IS NOT NULL
            THEN json_build_object('name', a.name, 'system_prompt', a.spec->'system_prompt')::text END,
        t.vm, CASE WHEN t.vm IS NOT NULL THEN (
            SELECT CASE WHEN state <> 'running' THEN state
                WHEN ebbtide.lacks_address(t.target, executor, executor_moved_to) THEN 'waking'
                ELSE desired END
            FROM ebbtide.vms WHERE id = t.vm) END
    FROM (SELECT * FROM ebbtide.tasks WHERE id = ANY(chosen)) t
    FULL JOIN claimed o ON o.task = t.id LEFT JOIN ebbtide.agents a ON a.name = t.agent;
END $$;

-- Returns those of `ids` whose fence still stood. `ids` is sorted, so that a row's place in the other
-- arrays is found by bisecting it. A task may be silent for `patience_ms`, or with 0 for ever.
CREATE OR REPLACE FUNCTION ebbtide.accept_tasks(
    ids uuid[], fences bigint[], tries int[], patience_ms bigint[], OUT accepted uuid[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    PERFORM FROM ebbtide.tasks WHERE id = ANY(ids) ORDER BY id FOR NO KEY UPDATE;
    -- Under a plain `=`, the planner could read all of `outbox_leased`.
    WITH handed AS (
        DELETE FROM ebbtide.outbox
        WHERE task = ANY(ids) AND fence IS NOT DISTINCT FROM fences[width_bucket(task, ids)]
        RETURNING task
    ), moved AS (
        UPDATE ebbtide.tasks SET attempts = attempts + tries[width_bucket(id, ids)],
            state = CASE state WHEN 'queued' THEN 'dispatched' ELSE state END,
            accepted_at = coalesce(accepted_at, ebbtide.now()),
            check_at = CASE WHEN state <> 'queued' THEN check_at ELSE ebbtide.now()
                + least(timeout, nullif(patience_ms[width_bucket(id, ids)], 0) * interval '1 ms') END
        WHERE id = ANY(ARRAY(SELECT task FROM handed)) RETURNING id
    )
    SELECT ARRAY(SELECT id FROM moved) INTO accepted;
END $$;
