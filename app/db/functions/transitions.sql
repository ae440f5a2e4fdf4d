-- How a live task moves on: by a sign of life, by output, or by its end.
--
-- Each function takes a batch, and returns the passes to wake once it has committed. The callers of
-- `hear` and `end_tasks` have locked the rows. So each is found by a lookup and written by its place,
-- and no plan, however stale its statistics, reads more than the batch.

-- How long a run may go on unheard after the hub has ended its task. `usual` is heartbeat_timeout.
CREATE OR REPLACE FUNCTION ebbtide.patience(of_target text, usual interval) RETURNS interval
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own text := (SELECT spec->>'heartbeat_timeout' FROM ebbtide.targets WHERE name = of_target);
BEGIN
    RETURN coalesce(CASE WHEN own IS NULL THEN usual ELSE ebbtide.duration(own) END, '90 s');
END $$;

-- Whether more output may come.
CREATE OR REPLACE FUNCTION ebbtide.may_print(
    ended_at timestamptz, unstopped boolean, target text, usual_patience interval
) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT ended_at IS NULL
        OR CASE WHEN unstopped THEN ebbtide.now() < ended_at + ebbtide.patience(target, usual_patience)
           ELSE false END
$$;

CREATE OR REPLACE FUNCTION ebbtide.task_event(
    type text, task uuid, state text, reason text, vm text, with_metadata boolean, actor text
) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    owner text;
BEGIN
    IF vm IS NOT NULL THEN
        SELECT v.owner INTO owner FROM ebbtide.vms v WHERE v.id = task_event.vm;
    END IF;
    RETURN jsonb_build_object(
        'type', type, 'task', task, 'actor', actor, 'with_metadata', with_metadata,
        'data', jsonb_build_object('task', task, 'state', state, 'reason', reason, 'vm', vm,
            'owner', owner, 'metadata', '{}'::jsonb));
END $$;

-- A callback can beat the delivery's 2xx, so it may be what shows that the task was accepted.
CREATE OR REPLACE FUNCTION ebbtide.hear(signs jsonb, OUT live uuid[], OUT started uuid[], OUT wake text[])
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    events jsonb;
BEGIN
    WITH heard AS (
        UPDATE ebbtide.tasks t SET heard_at = ebbtide.now(), rescues = 0,
            heartbeat_at = CASE WHEN h.heartbeat THEN ebbtide.now() ELSE heartbeat_at END,
            state = CASE WHEN h.running THEN 'running' ELSE t.state END,
            progress = coalesce(h.progress, t.progress),
            accepted_at = coalesce(accepted_at, ebbtide.now()),
            started_at = coalesce(started_at, CASE WHEN h.running THEN ebbtide.now() END),
            check_at = CASE WHEN t.state = 'queued' THEN ebbtide.now() ELSE check_at END
        FROM jsonb_to_recordset(signs) AS h(task uuid, running boolean, progress jsonb, heartbeat boolean),
            LATERAL (
                SELECT ctid AS place, started_at IS NULL AS unstarted FROM ebbtide.tasks
                WHERE id = h.task AND ended_at IS NULL LIMIT 1
            ) was
        WHERE t.ctid = was.place
        RETURNING t.id, t.vm, t.metadata, unstarted AND h.running AS starts
    )
    SELECT array_agg(id), array_agg(id) FILTER (WHERE starts), jsonb_agg(ebbtide.task_event(
        'task.started', id, 'running', NULL, vm, metadata <> '{}', 'executor')) FILTER (WHERE starts)
    INTO live, started, events FROM heard;
    IF events IS NOT NULL AND ebbtide.emit(events) THEN
        wake := '{send_notifications}';
    END IF;
END $$;

-- An ended task keeps its state for good. `stopped` says that no run of it can be going on.
CREATE OR REPLACE FUNCTION ebbtide.end_tasks(endings jsonb, actor text, OUT live uuid[], OUT wake text[])
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    events jsonb;
BEGIN
    WITH given AS (
        SELECT e.*, t.place, o.attempts, o.may_have_arrived OR o.fence IS NOT NULL AS sent
        FROM jsonb_to_recordset(endings) AS e(task uuid, state text, reason text, detail text,
                result jsonb, result_truncated boolean, stopped boolean),
            LATERAL (
                SELECT ctid AS place FROM ebbtide.tasks WHERE id = e.task AND ended_at IS NULL LIMIT 1
            ) t
            -- Locked, so that a claim which is about to send it is seen.
            LEFT JOIN LATERAL (SELECT * FROM ebbtide.outbox WHERE task = e.task LIMIT 1 FOR UPDATE) o ON true
    ), ended AS (
        UPDATE ebbtide.tasks t SET state = e.state, reason = e.reason, detail = e.detail,
            result = e.result, result_truncated = e.result_truncated, ended_at = ebbtide.now(),
            attempts = t.attempts + coalesce(e.attempts, 0), secrets = NULL,
            unstopped = NOT e.stopped AND (t.accepted_at IS NOT NULL OR e.sent IS TRUE)
        FROM given e WHERE t.ctid = e.place
        RETURNING t.id, t.state, t.reason, t.vm, t.target, t.metadata, t.unstopped,
            e.attempts IS NOT NULL AS queued, t.order_key IS NOT NULL OR t.not_before IS NOT NULL AS in_line,
            t.vm IS NOT NULL AND t.state = ANY(t.recycle_vm_on) AS hooked
    ), unqueued AS (
        DELETE FROM ebbtide.outbox WHERE task = ANY(ARRAY(SELECT id FROM ended WHERE queued))
    ), leaving AS (
        -- A run that may be going on keeps its order key for a while.
        UPDATE ebbtide.turns SET check_at = ebbtide.now() + CASE
            WHEN task = ANY(ARRAY(SELECT id FROM ended WHERE unstopped)) THEN coalesce(patience, '0')
            ELSE '0' END
        WHERE task = ANY(ARRAY(SELECT id FROM ended WHERE in_line))
    ), hooks AS (
        INSERT INTO ebbtide.hooks (task, vm, trigger) SELECT id, vm, state FROM ended WHERE hooked
    )
    SELECT array_agg(id),
        jsonb_agg(ebbtide.task_event('task.' || state, id, state, reason, vm, metadata <> '{}', actor)),
        ARRAY[
            CASE WHEN bool_or(hooked) THEN 'recycle_idle_vms' END,
            CASE WHEN bool_or(in_line) OR ebbtide.any_limited(array_agg(target)) THEN 'deliver_tasks' END]
    INTO live, events, wake FROM ended;
    IF events IS NOT NULL AND ebbtide.emit(events) THEN
        wake := wake || 'send_notifications'::text;
    END IF;
    wake := array_remove(wake, NULL);
END $$;

CREATE OR REPLACE FUNCTION ebbtide.any_limited(names text[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM ebbtide.targets
        WHERE name = ANY(names) AND coalesce(spec->>'max_in_flight', spec->>'max_per_tenant') IS NOT NULL);
END $$;

-- The last piece of a stream: how many characters and bytes there have been.
CREATE OR REPLACE FUNCTION ebbtide.output_end(of_task uuid, of_stream text)
RETURNS TABLE (ends bigint, bytes bigint) LANGUAGE sql STABLE AS $$
    SELECT ends, bytes FROM ebbtide.output WHERE task = of_task AND stream = of_stream
    ORDER BY ends DESC LIMIT 1
$$;

-- Stores what is new of these pieces, which follow each other in each stream. Of a stream that is over
-- `cap` bytes the middle is dropped, a sixteenth of the cap at a time.
CREATE OR REPLACE FUNCTION ebbtide.append_output(pieces jsonb, cap bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    grown record;
BEGIN
    FOR grown IN
        WITH fresh AS (
            SELECT p.task, p.stream, p.starts + length(p.text) AS ends, coalesce(had.bytes, 0) AS had,
                substr(p.text, greatest(had.ends - p.starts, 0)::int + 1) AS text
            FROM jsonb_to_recordset(pieces) AS p(task uuid, stream text, starts bigint, text text)
            LEFT JOIN ebbtide.output_end(p.task, p.stream) had ON true
            WHERE p.starts + length(p.text) > coalesce(had.ends, 0)
        ), stored AS (
            INSERT INTO ebbtide.output (task, stream, ends, bytes, text)
            SELECT task, stream, ends,
                had + sum(octet_length(text)) OVER (PARTITION BY task, stream ORDER BY ends), text
            FROM fresh RETURNING task, stream, bytes, bytes - octet_length(text) AS before
        )
        SELECT task, stream, max(bytes) AS bytes FROM stored GROUP BY task, stream
        HAVING max(bytes) > cap AND (max(bytes) - 1) / (cap / 16) > (min(before) - 1) / (cap / 16)
    LOOP
        DELETE FROM ebbtide.output o WHERE o.task = grown.task AND o.stream = grown.stream
            AND o.bytes > cap / 2 AND o.bytes - octet_length(o.text) < grown.bytes - cap * 7 / 16
            AND o.bytes < grown.bytes;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION ebbtide.without_tasks(batch jsonb, tasks text[]) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF tasks = '{}' OR batch = '[]' THEN
        RETURN batch;
    END IF;
    RETURN (SELECT coalesce(jsonb_agg(item), '[]') FROM jsonb_array_elements(batch) item
        WHERE item->>'task' <> ALL(tasks));
END $$;

-- All that executors have sent in, at most one report for each of `ids`. It waits for no task's lock.
-- `outcomes` has, for each of them, its state and VM afterwards and why its report was not taken.
CREATE OR REPLACE FUNCTION ebbtide.take_reports(
    ids uuid[], pieces jsonb, signs jsonb, endings jsonb, stopped uuid[], usual_patience interval,
    output_cap bigint, OUT outcomes jsonb, OUT started uuid[], OUT wake text[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    locked uuid[] := ARRAY(SELECT id FROM ebbtide.tasks WHERE id = ANY(ids) FOR NO KEY UPDATE SKIP LOCKED);
    refused text[] := '{}';
    closed text[] := '{}';
    gaps jsonb := '{}';
BEGIN
    IF cardinality(locked) < cardinality(ids) THEN
        refused := ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(locked));
    END IF;

    IF pieces <> '[]' THEN
        SELECT coalesce(array_agg(p.task::text) FILTER (WHERE NOT t.open), '{}'),
            coalesce(jsonb_object_agg(p.task, jsonb_build_array(p.stream, coalesce(had.ends, 0)))
                FILTER (WHERE t.open AND p.must_follow AND p.starts > coalesce(had.ends, 0)), '{}')
        INTO closed, gaps
        FROM jsonb_to_recordset(pieces) AS p(task uuid, stream text, starts bigint, must_follow boolean)
        LEFT JOIN ebbtide.output_end(p.task, p.stream) had ON true, LATERAL (
            SELECT ebbtide.may_print(ended_at, unstopped, target, usual_patience) AS open
            FROM ebbtide.tasks WHERE id = p.task LIMIT 1
        ) t;
        PERFORM ebbtide.append_output(ebbtide.without_tasks(
            pieces, refused || closed || ARRAY(SELECT jsonb_object_keys(gaps))), output_cap);
    END IF;
    DECLARE
        left_out text[] := refused || ARRAY(SELECT jsonb_object_keys(gaps));
    BEGIN
        IF signs <> '[]' THEN
            SELECT h.started, h.wake INTO started, wake FROM ebbtide.hear(ebbtide.without_tasks(signs, left_out)) h;
        END IF;
        IF endings <> '[]' THEN
            wake := wake || (ebbtide.end_tasks(ebbtide.without_tasks(endings, left_out), 'executor')).wake;
        END IF;
        -- A result that comes too late says as well that the run is over. So does one for a deleted task.
        IF stopped <> '{}' THEN
            stopped := ARRAY(
                SELECT given FROM unnest(stopped) given WHERE coalesce((
                    SELECT unstopped AND given::text <> ALL(left_out) FROM ebbtide.tasks WHERE id = given
                ), true));
        END IF;
        IF stopped <> '{}' THEN
            UPDATE ebbtide.tasks SET unstopped = false WHERE id = ANY(stopped);
            UPDATE ebbtide.turns SET check_at = ebbtide.now() WHERE task = ANY(stopped);
            wake := wake || CASE WHEN FOUND THEN '{deliver_tasks}'::text[] END;
        END IF;
    END;

    SELECT jsonb_object_agg(t.id, jsonb_build_array(t.state, t.vm,
        t.id::text = ANY(refused), t.id::text = ANY(closed), gaps->(t.id::text)))
    INTO outcomes FROM ebbtide.tasks t WHERE t.id = ANY(ids);
END $$;
