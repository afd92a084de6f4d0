-- The busy statements are functions, whose plans are kept even behind a transaction pooler.
-- Messages and values arrive joined in `bodies`; each has the `start` and `size` of its own part.

-- name: functions_2
-- In an application's transaction, NOTIFY would make its commit wait for all others that notify,
-- and rule out a two-phase commit. So the sender notifies once that transaction has ended.
CREATE FUNCTION {schema}.notify(topic text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('celery_jobs.quiet', TRUE) = 'on' THEN
        RETURN NULL;
    END IF;
    RETURN pg_notify('{schema}', topic);
END $$;

CREATE FUNCTION {schema}.wake(wait_queue text, of_queue text, wanted integer, delay float8)
RETURNS void LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    due float8 := date_part('epoch', clock_timestamp()) + delay;
BEGIN
    -- Skipping locked rows matters. A ready job that this locks cannot be claimed, and so cannot
    -- look for a successor, before this transaction's own jobs are there to be found.
    UPDATE {schema}.jobs
    SET state = CASE WHEN delay > 0 THEN 'blocked' ELSE 'ready' END,
        deadline = CASE WHEN delay > 0 THEN least(deadline, due) END
    WHERE state || '' = 'blocked' AND ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.jobs
        WHERE line = wait_queue AND queue = of_queue AND state IN ('ready', 'blocked')
        ORDER BY priority DESC, key LIMIT wanted FOR UPDATE SKIP LOCKED
    ));
    IF FOUND THEN
        PERFORM {schema}.notify(of_queue);
    END IF;
END $$;

-- Adds to the totals by which failures are pruned.
CREATE FUNCTION {schema}.add_usage(failures bigint, bytes bigint) RETURNS void
LANGUAGE plpgsql {index_scans_only} AS $$
BEGIN
    IF failures > 0 THEN
        PERFORM pg_advisory_xact_lock(hashtextextended('{schema} prunable', 0));
        UPDATE {schema}.vals
        SET size = size + CASE name WHEN 'prunable-jobs' THEN failures ELSE bytes END
        WHERE name IN ('prunable-jobs', 'prunable-bytes');
    END IF;
END $$;

CREATE FUNCTION {schema}.expire_values(wanted integer) RETURNS void
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
BEGIN
    DELETE FROM {schema}.vals WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.vals WHERE expires_at <= clock
        ORDER BY expires_at LIMIT wanted FOR UPDATE SKIP LOCKED
    ));
END $$;

-- A value with no `start` is deleted. Of those with the same name, the last counts.
CREATE FUNCTION {schema}.write_values(items jsonb, bodies bytea) RETURNS void
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
BEGIN
    WITH wanted AS (
        SELECT DISTINCT ON (name COLLATE "C") *
        FROM ROWS FROM (jsonb_to_recordset(items) AS (name text, ttl float8, start integer, size integer))
            WITH ORDINALITY
        ORDER BY name COLLATE "C", ordinality DESC
    ), deleted AS (
        DELETE FROM {schema}.vals WHERE name = ANY (ARRAY(SELECT name FROM wanted WHERE start IS NULL))
    )
    INSERT INTO {schema}.vals (name, value, size, expires_at)
    SELECT name, substring(bodies FROM start FOR size), 0, clock + ttl FROM wanted WHERE start > 0
    ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at;
    PERFORM {schema}.expire_values(jsonb_array_length(items) * {expired_per_write});
END $$;

-- Returns the sets' sizes.
CREATE FUNCTION {schema}.add_members(pairs jsonb, ttl float8) RETURNS bigint[]
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    pair record;
    sizes bigint[];
    counted bigint;
BEGIN
    FOR pair IN SELECT one->>0 AS name, one->>1 AS member FROM jsonb_array_elements(pairs) AS one LOOP
        -- `+ 0` keeps the planner from the index of expiry.
        DELETE FROM {schema}.vals WHERE name = pair.name AND expires_at + 0 <= clock;
        INSERT INTO {schema}.vals AS v (name, size, expires_at) VALUES (pair.name, 0, clock + ttl)
        ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at RETURNING v.size INTO counted;
        INSERT INTO {schema}.members VALUES (pair.name, pair.member) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            UPDATE {schema}.vals SET size = size + 1 WHERE name = pair.name RETURNING size INTO counted;
        END IF;
        sizes := sizes || counted;
    END LOOP;
    RETURN sizes;
END $$;

-- A job leaves out the fields that have their usual value. Rare jobs are blocked or prunable.
CREATE FUNCTION {schema}.push_jobs(jobs jsonb, bodies bytea, has_rare_jobs boolean, queues text)
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    topic text;
    sent text;
BEGIN
    INSERT INTO {schema}.jobs (
        id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
        scope, batch, created_at, available_at, deadline, failed_at
    )
    SELECT id, name, queue, coalesce(priority, 0), substring(bodies FROM start FOR size),
           coalesce(state, 'ready'), coalesce(attempts, 0), coalesce(errors, ''),
           prunable IS TRUE, coalesce(error, ''), wait_queue, coalesce(locks, ''),
           coalesce(scope, ''), coalesce(batch, ''), clock, clock + coalesce(delay, 0),
           CASE state WHEN 'scheduled' THEN clock + coalesce(delay, 0) END,
           CASE state WHEN 'failed' THEN clock END
    FROM jsonb_to_recordset(jobs) AS job (
        id text, name text, queue text, start integer, size integer, priority integer, state text,
        delay float8, attempts integer, errors text, prunable boolean, error text, wait_queue text,
        locks text, scope text, batch text
    );
    IF has_rare_jobs THEN
        PERFORM {schema}.add_usage(count(*), sum(size + coalesce(octet_length(errors), 0)))
        FROM jsonb_to_recordset(jobs) AS job (size integer, errors text, prunable boolean)
        WHERE prunable;
        PERFORM {schema}.wake(wait_queue, queue, 1, 0) FROM (
            SELECT DISTINCT wait_queue, queue
            FROM jsonb_to_recordset(jobs) AS job (wait_queue text, queue text, state text)
            WHERE state = 'blocked'
        ) AS wait_queues;
    END IF;
    FOREACH topic IN ARRAY string_to_array(queues, chr(10)) LOOP
        sent := {schema}.notify(topic);  -- PERFORM would start the executor again.
    END LOOP;
END $$;

-- A sequence counts history's blocks, so that writers need no lock. This runs as its owner, because
-- a role that has been granted the tables has not been granted the sequence.
CREATE FUNCTION {schema}.take_blocks(wanted bigint) RETURNS bigint[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog AS $$
BEGIN
    RETURN ARRAY(SELECT nextval('{schema}.history_blocks') FROM generate_series(1, wanted));
END $$;

-- It deletes the entries that the new ones push beyond `room` blocks.
CREATE FUNCTION {schema}.add_history(entries jsonb, room bigint, bodies bytea) RETURNS void
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    taken bigint[];
BEGIN
    taken := {schema}.take_blocks(sum(blocks)) FROM jsonb_to_recordset(entries) AS entry (blocks integer);
    INSERT INTO {schema}.history (position, blocks, stored_at, id, data)
    SELECT taken[sum(blocks) OVER (ROWS UNBOUNDED PRECEDING) - blocks + 1], blocks, clock, id,
           substring(bodies FROM start FOR size)
    FROM jsonb_to_recordset(entries) AS entry (id text, blocks integer, start integer, size integer);
    DELETE FROM {schema}.history WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.history
        WHERE position >= taken[1] - room AND position <= taken[cardinality(taken)] - room
        FOR UPDATE SKIP LOCKED
    ));
END $$;

-- `done` are the completed jobs. `rest` has the other `outcomes`, and the `values`, `jobs` and `history`
-- to store with any of them. The `owner` of those is an outcome's `number`, or a position in `done`.
-- Its callers have set `index_scans_only`.
-- An application's transaction may hold a row for long, and the worker has other jobs to end.
CREATE FUNCTION {schema}.finish(done bigint[], done_tokens text[], rest jsonb, bodies bytea)
RETURNS void LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    owners bigint[];
    o record;
    refilled text;
    failure_bytes bigint;
    failures bigint := 0;
    bytes bigint := 0;
BEGIN
    WITH deleted AS (
        DELETE FROM {schema}.jobs j
        USING unnest(done, done_tokens) WITH ORDINALITY AS c (key, token, position)
        WHERE {joined_by_key} AND j.token = c.token RETURNING position
    )
    SELECT array_agg(position) INTO owners FROM deleted;
    IF rest IS NULL THEN
        RETURN;
    END IF;
    FOR o IN SELECT * FROM jsonb_to_recordset(rest->'outcomes') AS outcome (
        key bigint, token text, action text, attempts integer, errors text, delay float8,
        prunable boolean, error text, wait_queue text, queue text, priority integer, start integer,
        size integer, number bigint
    ) LOOP
        refilled := NULL;
        CASE o.action
        WHEN 'release' THEN
            UPDATE {schema}.jobs j
            SET state = CASE WHEN o.delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
                deadline = CASE WHEN o.delay > 0 AND NOT cancelled THEN clock + o.delay END,
                available_at = CASE WHEN o.delay > 0 THEN clock + o.delay ELSE available_at END,
                token = NULL, started = started OR {started_while_locked}
            WHERE key = o.key AND token = o.token {by_key} RETURNING queue INTO refilled;
        WHEN 'requeue' THEN
            UPDATE {schema}.jobs
            SET state = CASE WHEN o.delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
                deadline = CASE WHEN o.delay > 0 AND NOT cancelled THEN clock + o.delay END,
                available_at = clock + o.delay, token = NULL,
                attempts = o.attempts, errors = o.errors, started = FALSE,
                queue = coalesce(o.queue, queue), priority = coalesce(o.priority, priority),
                message = coalesce(substring(bodies FROM o.start FOR o.size), message)
            WHERE key = o.key AND token = o.token {by_key} RETURNING queue INTO refilled;
        WHEN 'block' THEN
            UPDATE {schema}.jobs j
            SET state = CASE WHEN cancelled THEN 'ready' ELSE 'blocked' END, line = o.wait_queue,
                token = NULL, deadline = NULL, started = started OR {started_while_locked}
            WHERE key = o.key AND token = o.token {by_key};
        WHEN 'fail' THEN
            UPDATE {schema}.jobs
            SET state = 'failed', failed_at = clock, token = NULL, deadline = NULL, started = FALSE,
                attempts = o.attempts, errors = o.errors, prunable = o.prunable, error = o.error
            WHERE key = o.key AND token = o.token {by_key}
            RETURNING length(message) + octet_length(errors) INTO failure_bytes;
            IF FOUND AND o.prunable THEN
                failures := failures + 1;
                bytes := bytes + failure_bytes;
            END IF;
        END CASE;
        CONTINUE WHEN NOT FOUND;
        IF refilled IS NOT NULL THEN
            PERFORM pg_notify('{schema}', refilled);
        END IF;
        owners := owners || o.number;
    END LOOP;
    IF failures > 0 THEN
        PERFORM {schema}.add_usage(failures, bytes);
    END IF;
    IF coalesce(cardinality(owners), 0) < (rest->'count')::integer THEN  -- Some claims had ended.
        SELECT rest || jsonb_object_agg(part, (
            SELECT coalesce(jsonb_agg(item), '[]') FROM jsonb_array_elements(rest->part) AS item
            WHERE (item->'owner')::bigint = ANY (owners)
        )) INTO rest FROM unnest(ARRAY['values', 'jobs', 'history']) AS part;
    END IF;
    IF rest ? 'values' THEN
        PERFORM {schema}.write_values(rest->'values', bodies);
    END IF;
    IF rest->'history' <> '[]' THEN
        PERFORM {schema}.add_history(rest->'history', (rest->'room')::bigint, bodies);
    END IF;
    IF rest ? 'jobs' THEN
        PERFORM {schema}.push_jobs(rest->'jobs', bodies, rest->'has_rare_jobs' = 'true', coalesce(rest->>'queues', ''));
    END IF;
END $$;

-- The first row is no job. It says, in `started`, whether anyone listens for events.
CREATE FUNCTION {schema}.finish_and_claim(
    done bigint[], done_tokens text[], rest jsonb, bodies bytea, queues text[], wanted integer,
    lease float8, reap boolean, lowest integer, max_bytes bigint, new_token text
) RETURNS SETOF {schema}.claimed_job
LANGUAGE plpgsql {index_scans_only} SET lock_timeout = '250ms' AS $$
DECLARE
    clock float8;
    news {schema}.claimed_job;
BEGIN
    IF rest IS NOT NULL OR cardinality(done) > 0 THEN
        PERFORM {schema}.finish(done, done_tokens, rest, bodies);
    END IF;
    clock := date_part('epoch', clock_timestamp());
    news.started := (SELECT expires_at FROM {schema}.vals WHERE name = '{listeners}') > clock;
    RETURN NEXT news;
    {claim}
END $$;

-- Returns the claims that no longer hold. It passes over a locked row, and notes its lease apart.
CREATE FUNCTION {schema}.renew(keys bigint[], tokens text[], lease float8, starting boolean)
RETURNS TABLE (key bigint, token text) LANGUAGE plpgsql {index_scans_only} AS $$
#variable_conflict use_column
DECLARE
    until float8 := date_part('epoch', clock_timestamp()) + lease;
    c record;
BEGIN
    IF NOT starting THEN
        PERFORM set_config('synchronous_commit', 'off', TRUE);
    END IF;
    FOR c IN SELECT * FROM unnest(keys, tokens) AS claim (key, token) LOOP
        UPDATE {schema}.jobs SET deadline = until, started = started OR starting
        WHERE key = (
            SELECT key FROM {schema}.jobs WHERE key = c.key AND token = c.token {by_key}
            FOR NO KEY UPDATE SKIP LOCKED
        ) {by_key};
        CONTINUE WHEN FOUND;
        IF starting THEN
            -- The lock may be that of `reap`. This waits for that one, but not for a cancellation.
            PERFORM 1 FROM {schema}.jobs WHERE key = c.key AND token = c.token {by_key} FOR KEY SHARE;
        END IF;
        INSERT INTO {schema}.leases AS l (key, token, deadline, started)
        SELECT key, token, until, starting FROM {schema}.jobs
        WHERE key = c.key AND token = c.token {by_key}
        ON CONFLICT (key, token)
        DO UPDATE SET deadline = excluded.deadline, started = l.started OR excluded.started;
        IF NOT FOUND THEN
            RETURN QUERY SELECT c.key, c.token;
        END IF;
    END LOOP;
END $$
