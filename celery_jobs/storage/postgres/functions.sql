-- The busy statements are functions, whose plans are kept even behind a transaction pooler.
-- Messages and values arrive joined in `bodies`; each has the `start` and `size` of its own part.

-- name: functions_2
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
    WHERE state || '' = 'blocked' AND key = ANY (ARRAY(
        SELECT key FROM {schema}.jobs
        WHERE line = wait_queue AND queue = of_queue AND state IN ('ready', 'blocked')
        ORDER BY priority DESC, key LIMIT wanted FOR UPDATE SKIP LOCKED
    ));
    IF FOUND THEN
        PERFORM pg_notify('{schema}', of_queue);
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
        sent := pg_notify('{schema}', topic);  -- PERFORM would start the executor again.
    END LOOP;
END $$;

-- `done` are the completed jobs that bring nothing else to store, and `outcomes` all the others.
-- An application's transaction may hold a row for long, and the worker has other jobs to end.
CREATE FUNCTION {schema}.finish(done bigint[], done_tokens text[], outcomes jsonb, bodies bytea)
RETURNS void LANGUAGE plpgsql {index_scans_only} SET lock_timeout = '250ms' AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    o record;
    v record;
    refilled text;
    failure_bytes bigint;
    failures bigint := 0;
    bytes bigint := 0;
    values_written integer := 0;
BEGIN
    IF cardinality(done) > 0 THEN
        {complete}
    END IF;
    FOR o IN SELECT * FROM jsonb_to_recordset(outcomes) AS outcome (
        key bigint, token text, action text, attempts integer, errors text, delay float8,
        prunable boolean, error text, wait_queue text, queue text, priority integer, start integer,
        size integer, results jsonb, jobs jsonb, has_rare_jobs boolean, queues text
    ) LOOP
        refilled := NULL;
        CASE o.action
        WHEN 'complete' THEN
            DELETE FROM {schema}.jobs WHERE key = o.key AND token = o.token;
        WHEN 'release' THEN
            UPDATE {schema}.jobs j
            SET state = CASE WHEN o.delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
                deadline = CASE WHEN o.delay > 0 AND NOT cancelled THEN clock + o.delay END,
                available_at = CASE WHEN o.delay > 0 THEN clock + o.delay ELSE available_at END,
                token = NULL, started = started OR {started_while_locked}
            WHERE key = o.key AND token = o.token RETURNING queue INTO refilled;
        WHEN 'requeue' THEN
            UPDATE {schema}.jobs
            SET state = CASE WHEN o.delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
                deadline = CASE WHEN o.delay > 0 AND NOT cancelled THEN clock + o.delay END,
                available_at = clock + o.delay, token = NULL,
                attempts = o.attempts, errors = o.errors, started = FALSE,
                queue = coalesce(o.queue, queue), priority = coalesce(o.priority, priority),
                message = coalesce(substring(bodies FROM o.start FOR o.size), message)
            WHERE key = o.key AND token = o.token RETURNING queue INTO refilled;
        WHEN 'block' THEN
            UPDATE {schema}.jobs j
            SET state = CASE WHEN cancelled THEN 'ready' ELSE 'blocked' END, line = o.wait_queue,
                token = NULL, deadline = NULL, started = started OR {started_while_locked}
            WHERE key = o.key AND token = o.token;
        WHEN 'fail' THEN
            UPDATE {schema}.jobs
            SET state = 'failed', failed_at = clock, token = NULL, deadline = NULL, started = FALSE,
                attempts = o.attempts, errors = o.errors, prunable = o.prunable, error = o.error
            WHERE key = o.key AND token = o.token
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
        IF o.results IS NOT NULL THEN
            FOR v IN SELECT * FROM jsonb_to_recordset(o.results)
                AS value (name text, ttl float8, start integer, size integer)
            LOOP
                IF v.start IS NULL THEN
                    DELETE FROM {schema}.vals WHERE name = v.name;
                ELSE
                    INSERT INTO {schema}.vals (name, value, size, expires_at)
                    VALUES (v.name, substring(bodies FROM v.start FOR v.size), 0, clock + v.ttl)
                    ON CONFLICT (name)
                    DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at;
                    values_written := values_written + 1;
                END IF;
            END LOOP;
        END IF;
        IF o.jobs IS NOT NULL THEN
            PERFORM {schema}.push_jobs(o.jobs, bodies, o.has_rare_jobs, o.queues);
        END IF;
    END LOOP;
    IF failures > 0 THEN
        PERFORM {schema}.add_usage(failures, bytes);
    END IF;
    IF values_written > 0 THEN
        PERFORM {schema}.expire_values(values_written * {expired_per_write});
    END IF;
END $$;

CREATE FUNCTION {schema}.finish_and_claim(
    done bigint[], done_tokens text[], outcomes jsonb, bodies bytea, queues text[], wanted integer,
    lease float8, reap boolean, lowest integer, max_bytes bigint, new_token text
) RETURNS SETOF {schema}.claimed_job
LANGUAGE plpgsql {index_scans_only} SET lock_timeout = '250ms' AS $$
DECLARE
    clock float8;
BEGIN
    IF outcomes IS NOT NULL THEN
        PERFORM {schema}.finish(done, done_tokens, outcomes, bodies);
    ELSIF cardinality(done) > 0 THEN
        {complete}
    END IF;
    clock := date_part('epoch', clock_timestamp());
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
            SELECT key FROM {schema}.jobs WHERE key = c.key AND token = c.token
            FOR NO KEY UPDATE SKIP LOCKED
        );
        CONTINUE WHEN FOUND;
        IF starting THEN
            -- The lock may be that of `reap`. This waits for that one, but not for a cancellation.
            PERFORM 1 FROM {schema}.jobs WHERE key = c.key AND token = c.token FOR KEY SHARE;
        END IF;
        INSERT INTO {schema}.leases AS l (key, token, deadline, started)
        SELECT key, token, until, starting FROM {schema}.jobs WHERE key = c.key AND token = c.token
        ON CONFLICT (key, token)
        DO UPDATE SET deadline = excluded.deadline, started = l.started OR excluded.started;
        IF NOT FOUND THEN
            RETURN QUERY SELECT c.key, c.token;
        END IF;
    END LOOP;
END $$
