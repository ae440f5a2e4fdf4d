-- The rules for accepting a task. POST /v1/tasks and ebbtide.submit_task both come through here.

-- Whether its numbers alone take more than `most` bytes. PostgreSQL writes out every digit, 16,000
-- for 1e-16000, so they are counted one at a time, and only until the answer is known.
CREATE OR REPLACE FUNCTION ebbtide.numbers_exceed(given jsonb, most int) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT sum(length(number::text)) OVER (ROWS UNBOUNDED PRECEDING) AS so_far
            FROM jsonb_array_elements(
                jsonb_path_query_array(given, 'strict $.** ? (@.type() == "number")')) number
        ) counted WHERE so_far > most);
END $$;

-- What is wrong with some JSON, or NULL. Past these, no worker could read it. It is written out as
-- text last, once that is known to be cheap. Stored, no JSON is six times the size of its text.
CREATE OR REPLACE FUNCTION ebbtide.json_fault(given jsonb, kib int) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN pg_column_size(given) > 6 * 1024 * kib THEN format('is over the limit of %s KiB', kib)
        WHEN given @? 'strict $.**{65}' THEN 'JSON may be nested at most 64 deep'
        WHEN given @? 'strict $.** ? (@.type() == "number" && @.abs() >= 1e308)'
            THEN 'a number must be smaller than 1e308'
        WHEN pg_column_size(given) > 4096 AND ebbtide.numbers_exceed(given, 1024 * kib)
            THEN format('is over the limit of %s KiB, with its numbers written out in full', kib)
        WHEN octet_length(given::text) > 1024 * kib THEN format('is over the limit of %s KiB', kib)
    END
$$;

CREATE OR REPLACE FUNCTION ebbtide.object_fault(given jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN jsonb_typeof(given) = 'object' THEN ebbtide.json_fault(given, 256)
        WHEN given <> 'null' THEN 'must be a JSON object' END
$$;

CREATE OR REPLACE FUNCTION ebbtide.name_fault(given jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN CASE jsonb_typeof(given)
        WHEN 'string' THEN length(given #>> '{}') NOT BETWEEN 1 AND 255 ELSE given <> 'null' END
    THEN 'must be a string of 1 to 255 characters' END
$$;

CREATE OR REPLACE FUNCTION ebbtide.duration_fault(given jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN jsonb_typeof(given) IN ('array', 'object') THEN 'an ' || jsonb_typeof(given)
        WHEN given <> 'null' AND (ebbtide.duration(given #>> '{}') <= '30 days') IS NOT TRUE
            THEN left(given::text, 60)
    END || ' is not a duration between 1ms and 30d: write a number and a unit, such as 500ms, 90s, '
        '1h30m or 3d'
$$;

CREATE OR REPLACE FUNCTION ebbtide.priority_fault(given jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN given <> 'null' AND (given @@ 'strict $ >= -1000 && $ <= 1000 && $.floor() == $')
        IS NOT TRUE THEN 'must be a whole number from -1000 to 1000; higher goes first' END
$$;

-- The time that a not_before names, or NULL if it names none within a year.
CREATE OR REPLACE FUNCTION ebbtide.start_time(given jsonb) RETURNS timestamptz LANGUAGE plpgsql
STABLE STRICT AS $$
DECLARE
    written text := CASE WHEN jsonb_typeof(given) = 'string' THEN given #>> '{}' END;
    moment timestamptz;
BEGIN
    moment := CASE WHEN written ~* '^\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d(:?\d\d)?)$'
        THEN written::timestamptz ELSE ebbtide.now() + ebbtide.duration(written) END;
    RETURN CASE WHEN moment BETWEEN '1970-01-01Z' AND ebbtide.now() + '366 days' THEN moment END;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION ebbtide.default_order_key(target text, vm text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN target IS NULL THEN vm END $$;

CREATE OR REPLACE FUNCTION ebbtide.default_tenant(vm text, submitter text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF vm IS NOT NULL THEN
        submitter := coalesce((SELECT owner FROM ebbtide.vms WHERE id = vm), submitter);
    END IF;
    RETURN left(coalesce(submitter, 'sql:' || session_user), 255);
END $$;

CREATE OR REPLACE FUNCTION ebbtide.task_fields() RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT '{prompt,target,vm,agent,model_params,metadata,idempotency_key,ttl,timeout,recycle_vm_on,
        order_key,tenant,priority,not_before}'::text[]
$$;

-- What is wrong with the form of a task, or NULL. It is one expression, so that it is inlined.
-- No field is read as text (->>) before its type is known: see numbers_exceed.
CREATE OR REPLACE FUNCTION ebbtide.task_fault(task jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN jsonb_typeof(task) IS DISTINCT FROM 'object'
            THEN 'a task is a JSON object, such as {"prompt": "…", "target": "…"}'
        WHEN task ? 'secrets' THEN 'secrets: cannot be given in SQL, whose statements may be logged; '
            'submit this task over HTTP'
        WHEN task - ebbtide.task_fields() <> '{}' THEN format('%s: unknown field; a task has %s, secrets',
            left(jsonb_path_query_first(task - ebbtide.task_fields(), '$.keyvalue()')->>'key', 60),
            array_to_string(ebbtide.task_fields(), ', '))
        WHEN jsonb_typeof(task->'prompt') IS DISTINCT FROM 'string'
            THEN 'prompt: is required, and must be a string'
        WHEN octet_length(task->>'prompt') > 1048576
            THEN 'prompt: is over the limit of 1 MiB; send a reference to the text instead'
        WHEN coalesce(nullif(task->'target', 'null'), task->'vm', 'null') = 'null'
            THEN 'target: give a target, a vm or both'
        ELSE coalesce(
            'target: ' || ebbtide.name_fault(task->'target'),
            'vm: ' || ebbtide.name_fault(task->'vm'),
            CASE WHEN task ?| (ebbtide.task_fields())[4:] THEN coalesce(
                'agent: ' || ebbtide.name_fault(task->'agent'),
                'model_params: ' || ebbtide.object_fault(task->'model_params'),
                'metadata: ' || ebbtide.object_fault(task->'metadata'),
                'idempotency_key: ' || ebbtide.name_fault(task->'idempotency_key'),
                'ttl: ' || ebbtide.duration_fault(task->'ttl'),
                'timeout: ' || ebbtide.duration_fault(task->'timeout'),
                'order_key: ' || ebbtide.name_fault(task->'order_key'),
                'tenant: ' || ebbtide.name_fault(task->'tenant'),
                'priority: ' || ebbtide.priority_fault(task->'priority'),
                CASE WHEN task->'not_before' <> 'null' AND ebbtide.start_time(task->'not_before') IS NULL
                    THEN 'not_before: must be a time with its zone, such as 2030-01-31T09:00:00Z, or a '
                        'delay, such as 10m; and at most 366 days ahead' END,
                'recycle_vm_on: ' || CASE
                    WHEN coalesce(task->'recycle_vm_on', 'null') = 'null' THEN NULL
                    WHEN jsonb_typeof(task->'recycle_vm_on') <> 'array' OR NOT task->'recycle_vm_on'
                        <@ '["succeeded", "failed", "cancelled", "expired", "deleted"]'
                        THEN 'must be a list of succeeded, failed, cancelled, expired, deleted'
                    WHEN task->'recycle_vm_on' <> '[]' AND task->>'vm' IS NULL
                        THEN 'needs a vm to recycle'
                END
            ) END)
    END
$$;

-- A plain INSERT is held to the same limits, so that no row can poison a pass. The table's
-- constraints say the rest. It gets the same defaults too, for which its role need not read VMs.
CREATE OR REPLACE FUNCTION ebbtide.check_task() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    fault text := coalesce(
        ebbtide.task_fault(jsonb_build_object(
            'prompt', NEW.prompt, 'target', NEW.target, 'vm', NEW.vm, 'agent', NEW.agent,
            'model_params', NEW.model_params, 'metadata', NEW.metadata,
            'idempotency_key', NEW.idempotency_key, 'recycle_vm_on', NEW.recycle_vm_on,
            'order_key', NEW.order_key, 'tenant', NEW.tenant, 'priority', NEW.priority,
            'not_before', NEW.not_before)
            || CASE WHEN NEW.secrets IS NULL THEN '{}' ELSE '{"secrets": true}' END::jsonb),
        'progress: ' || ebbtide.json_fault(NEW.progress, 16),
        'result: ' || ebbtide.json_fault(NEW.result, 1024),
        CASE
            WHEN greatest(length(NEW.reason), length(NEW.detail)) > 1000
                THEN 'reason and detail may have up to 1,000 characters'
            WHEN greatest(NEW.attempts, NEW.rescues) > 1000000000
                THEN 'attempts and rescues may be up to 1,000,000,000'
            WHEN greatest(NEW.created_at, NEW.accepted_at, NEW.started_at, NEW.heard_at,
                NEW.rescued_at, NEW.ended_at, NEW.last_active_at, NEW.heartbeat_at
            ) > ebbtide.now() + '1 day' OR NEW.check_at > ebbtide.now() + '31 days'
                THEN 'a task''s times cannot lie in the future; leave them out'
        END);
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM ebbtide.refuse(422, fault);
    END IF;
    -- In seconds, or '9000 years -3239999 days' would pass for one day.
    NEW.ttl := make_interval(secs => date_part('epoch', NEW.ttl));
    NEW.timeout := make_interval(secs => date_part('epoch', NEW.timeout));
    NEW.order_key := coalesce(NEW.order_key, ebbtide.default_order_key(NEW.target, NEW.vm));
    NEW.tenant := coalesce(NEW.tenant, ebbtide.default_tenant(NEW.vm, NULL));
    RETURN NEW;
END $$;

-- Refuses the `n`th task of a batch.
CREATE OR REPLACE FUNCTION ebbtide.refuse_task(status int, why text, n bigint, facts jsonb DEFAULT '{}')
RETURNS void LANGUAGE sql
AS $$ SELECT ebbtide.refuse(status, why, facts || jsonb_build_object('item', n - 1)) $$;

-- submit_tasks has checked already, and says so for the length of its INSERT.
CREATE OR REPLACE TRIGGER tasks_limits BEFORE INSERT ON ebbtide.tasks FOR EACH ROW
WHEN (current_setting('ebbtide.checked', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION ebbtide.check_task();

CREATE OR REPLACE FUNCTION ebbtide.lane(target text, vm text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT coalesce('target:' || target, 'vm:' || vm) $$;

-- A delivery takes one place in its lane for each 32 KiB, which bounds a worker's memory.
CREATE OR REPLACE FUNCTION ebbtide.weight(prompt text, model_params jsonb, metadata jsonb, agent_bytes int)
RETURNS int LANGUAGE sql IMMUTABLE AS $$
    SELECT 1 + (octet_length(prompt) + octet_length(model_params::text)
        + octet_length(metadata::text) + coalesce(agent_bytes, 0)) / 32768
$$;

-- Accepts all of a JSON array of tasks, or none. Returns them in the order given.
-- For each, `extras` may say who it is `by`, and hold its encrypted `secrets` and `secret_names`.
CREATE OR REPLACE FUNCTION ebbtide.submit_tasks(
    batch jsonb, extras jsonb DEFAULT '[]', wait boolean DEFAULT true
) RETURNS TABLE (id uuid, state text, created boolean)
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    size int := CASE WHEN jsonb_typeof(batch) = 'array' THEN jsonb_array_length(batch) END;
    with_vms boolean := batch @? '$[*].vm';
    began bigint := ebbtide.micros();
    ids uuid[];
    fresh uuid[];
    named text[];
    used text[];
    blocked jsonb;
    fault record;
BEGIN
    IF (size <= 1000) IS NOT TRUE THEN
        PERFORM ebbtide.refuse(422, 'tasks: must be a list of up to 1,000 tasks');
    END IF;
    FOR fault IN
        SELECT n, ebbtide.task_fault(task) AS why
        FROM jsonb_array_elements(batch) WITH ORDINALITY AS given(task, n)
        WHERE ebbtide.task_fault(task) IS NOT NULL LIMIT 1
    LOOP
        PERFORM ebbtide.refuse_task(422, fault.why, fault.n);
    END LOOP;

    IF with_vms THEN
        named := ARRAY(SELECT DISTINCT task->>'vm' FROM jsonb_array_elements(batch) task);
        IF wait THEN
            PERFORM FROM ebbtide.vms WHERE vms.id = ANY(named) ORDER BY vms.id FOR NO KEY UPDATE;
        ELSE
            named := ARRAY(SELECT vms.id FROM ebbtide.vms WHERE vms.id = ANY(named) EXCEPT SELECT * FROM (
                SELECT vms.id FROM ebbtide.vms WHERE vms.id = ANY(named) FOR NO KEY UPDATE SKIP LOCKED
            ) locked);
            IF named <> '{}' THEN
                SELECT jsonb_agg(n - 1) INTO blocked
                FROM jsonb_array_elements(batch) WITH ORDINALITY AS given(task, n) WHERE task->>'vm' = ANY(named);
                PERFORM ebbtide.refuse(503, 'vm: is locked by another transaction; try again',
                    jsonb_build_object('blocked', blocked));
            END IF;
        END IF;
    END IF;

    ids := ARRAY(SELECT ebbtide.id_at(micros) FROM generate_series(began, began + size - 1) micros);
    PERFORM set_config('ebbtide.checked', 'on', true);
    WITH given AS (
        -- In the order of their keys, so that two batches that share some cannot deadlock.
        SELECT ids[n + 1] AS id, batch->n AS task, extras->n AS extra FROM unnest(ARRAY(
            SELECT i FROM generate_series(0, size - 1) i ORDER BY batch->i->>'idempotency_key', i
        )) n
    ), stored AS (
        INSERT INTO ebbtide.tasks (id, prompt, target, vm, agent, model_params, metadata,
            idempotency_key, fingerprint, ttl, timeout, recycle_vm_on, check_at,
            order_key, tenant, priority, not_before, secrets, secret_names)
        SELECT given.id, t.prompt, t.target, t.vm, t.agent,
            coalesce(t.model_params, '{}'), coalesce(t.metadata, '{}'), t.idempotency_key,
            CASE WHEN t.idempotency_key IS NOT NULL THEN ebbtide.fingerprint(task) END,
            coalesce(ebbtide.duration(t.ttl), '24:00:00'),
            coalesce(ebbtide.duration(t.timeout), '24:00:00'), coalesce(t.recycle_vm_on, '{}'),
            ebbtide.now() + least(ebbtide.duration(t.ttl), '2 min'),
            coalesce(t.order_key, ebbtide.default_order_key(t.target, t.vm)),
            coalesce(t.tenant, ebbtide.default_tenant(t.vm, extra->>'by')),
            coalesce(t.priority, 0), ebbtide.start_time(t.not_before), extra->>'secrets',
            CASE WHEN extra ? 'secrets' THEN ARRAY(SELECT jsonb_array_elements_text(extra->'secret_names')) END
        FROM given, jsonb_to_record(task) AS t(prompt text, target text, vm text, agent text,
            model_params jsonb, metadata jsonb, idempotency_key text, ttl text, timeout text,
            recycle_vm_on text[], order_key text, tenant text, priority numeric, not_before jsonb)
        ON CONFLICT (idempotency_key) WHERE idempotency_key IS NOT NULL DO NOTHING
        RETURNING tasks.id, ebbtide.lane(target, vm) AS lane, tenant, priority,
            CASE WHEN not_before IS NULL THEN vm END AS uses,
            order_key IS NULL AND not_before IS NULL AS ready,
            ebbtide.weight(prompt, model_params, metadata, CASE WHEN agent IS NOT NULL
                THEN (SELECT bytes FROM ebbtide.agents WHERE name = agent) END)
                + coalesce(length(secrets), 0) / 32768 AS weight
    ), queued AS (
        INSERT INTO ebbtide.outbox (task, lane, weight, tenant, priority, due_at)
        SELECT stored.id, lane, weight, tenant, priority, CASE WHEN ready THEN ebbtide.ready() END
        FROM stored RETURNING task
    )
    SELECT ARRAY(SELECT task FROM queued), ARRAY(SELECT DISTINCT uses FROM stored WHERE uses IS NOT NULL)
    INTO fresh, used;
    PERFORM set_config('ebbtide.checked', '', true);

    -- Names are checked for new tasks only: a replay gets its first answer, whatever has changed.
    FOR fault IN
        SELECT * FROM (
            SELECT n, CASE WHEN v.state IN ('recycling', 'recycled') THEN 410 ELSE 422 END AS status,
            CASE
                WHEN t.target IS NOT NULL AND targets.name IS NULL THEN
                    format('target: there is no target %L; PUT /v1/targets/{name} first', t.target)
                WHEN t.agent IS NOT NULL AND agents.name IS NULL THEN
                    format('agent: there is no agent %L; PUT /v1/agents/{name} first', t.agent)
                WHEN t.vm IS NOT NULL AND v.id IS NULL THEN
                    format('vm: there is no VM %L; PUT /v1/vms/{id} first', t.vm)
                WHEN v.state IN ('recycling', 'recycled') THEN
                    format('vm: %L is %s; use another VM', t.vm, v.state)
                WHEN t.target IS NULL AND v.executor IS NULL THEN
                    format('vm: %L has no executor; register one, or give a target', t.vm)
            END AS why,
            jsonb_strip_nulls(jsonb_build_object('no_such', CASE
                WHEN t.target IS NOT NULL AND targets.name IS NULL THEN ARRAY['target', t.target]
                WHEN t.agent IS NOT NULL AND agents.name IS NULL THEN ARRAY['agent', t.agent]
                WHEN t.vm IS NOT NULL AND v.id IS NULL THEN ARRAY['VM', t.vm]
            END)) AS facts
            FROM (
                SELECT task->>'target' AS target, task->>'agent' AS agent, task->>'vm' AS vm, min(n) AS n
                FROM ROWS FROM (jsonb_array_elements(batch), unnest(ids)) WITH ORDINALITY AS made(task, id, n)
                WHERE cardinality(fresh) = size OR made.id IN (SELECT unnest(fresh))
                GROUP BY 1, 2, 3
            ) t
            LEFT JOIN LATERAL (SELECT name FROM ebbtide.targets WHERE name = t.target LIMIT 1) targets ON true
            LEFT JOIN LATERAL (SELECT name FROM ebbtide.agents WHERE name = t.agent LIMIT 1) agents ON true
            LEFT JOIN LATERAL (SELECT * FROM ebbtide.vms WHERE vms.id = t.vm LIMIT 1) v ON true
        ) checked WHERE why IS NOT NULL ORDER BY n LIMIT 1
    LOOP
        PERFORM ebbtide.refuse_task(fault.status, fault.why, fault.n, fault.facts);
    END LOOP;

    IF used <> '{}' THEN
        PERFORM ebbtide.signal(used, true, 'a new task', NULL, from_new_task => true);
    END IF;

    IF cardinality(fresh) = size THEN
        RETURN QUERY SELECT unnest(ids), 'queued', true;
        RETURN;
    END IF;
    FOR fault IN
        SELECT n, made.id AS made, first.id, first.state,
            first.fingerprint IS DISTINCT FROM ebbtide.fingerprint(task) AS differs
        FROM ROWS FROM (jsonb_array_elements(batch), unnest(ids)) WITH ORDINALITY AS made(task, id, n)
        LEFT JOIN LATERAL (
            SELECT * FROM ebbtide.tasks WHERE idempotency_key = task->>'idempotency_key' LIMIT 1
        ) first ON true ORDER BY n
    LOOP
        IF fault.id IS NOT NULL AND fault.differs THEN
            PERFORM ebbtide.refuse_task(409, format(
                'idempotency_key: already used by task %s, with another body; use a new key', fault.id
            ), fault.n);
        ELSIF fault.id IS NULL AND fault.made <> ALL(fresh) THEN
            PERFORM ebbtide.refuse(409, 'idempotency_key: its task was just deleted; try again');
        END IF;
        RETURN QUERY SELECT coalesce(fault.id, fault.made), coalesce(fault.state, 'queued'),
            coalesce(fault.id, fault.made) = fault.made;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION ebbtide.without_nulls(task jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE
AS $$ SELECT jsonb_object_agg(key, value) FROM jsonb_each(task) WHERE value <> 'null' $$;

-- The same for two bodies that differ only in order, spacing or fields set to null.
CREATE OR REPLACE FUNCTION ebbtide.fingerprint(task jsonb) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT sha256(convert_to(CASE WHEN task @? 'strict $.* ? (@ == null)'
        THEN ebbtide.without_nulls(task) ELSE task END::text, 'UTF8'))
$$;

-- With its owner's rights, so that a caller needs no access to prompts or secrets: only a grant.
CREATE OR REPLACE FUNCTION ebbtide.submit_task(task jsonb) RETURNS uuid LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$ SELECT id FROM ebbtide.submit_tasks(jsonb_build_array(task)) $$;
REVOKE EXECUTE ON FUNCTION ebbtide.submit_task FROM PUBLIC;
