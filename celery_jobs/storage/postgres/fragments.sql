-- Pieces of the functions in version_2.sql and functions.sql, each named there in braces.

-- name: index_scans_only
-- A queue's size swings too fast for statistics, and a plan made for an empty table would be slow.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan

-- name: started_while_locked
EXISTS (SELECT 1 FROM {schema}.leases l WHERE l.key = j.key AND l.token = j.token AND l.started)

-- name: complete
DELETE FROM {schema}.jobs j USING unnest(done, done_tokens) AS c (key, token)
WHERE j.key = c.key AND j.token = c.token;

-- name: claim
-- Part of two functions. As a function of its own it would copy every message once more.
DECLARE
    chosen tid[];
    one text;
BEGIN
    IF wanted = 0 THEN
        RETURN;
    END IF;
    IF reap THEN
        PERFORM {schema}.reap(clock);
    END IF;
    queues := ARRAY(
        SELECT q FROM unnest(queues) AS q
        WHERE NOT EXISTS (SELECT 1 FROM {schema}.paused WHERE queue = q)
    );
    FOREACH one IN ARRAY queues LOOP
        IF (SELECT min(deadline) FROM {schema}.jobs
            WHERE token IS NULL AND deadline IS NOT NULL AND queue = one) <= clock THEN
            UPDATE {schema}.jobs SET state = 'ready', deadline = NULL
            WHERE key = ANY (ARRAY(
                SELECT key FROM {schema}.jobs WHERE token IS NULL AND queue = one AND deadline <= clock
                ORDER BY deadline LIMIT greatest(wanted, 2000) FOR UPDATE SKIP LOCKED
            ));
        END IF;
    END LOOP;
    chosen := ARRAY(
        SELECT place FROM (
            SELECT place, sum(size) OVER (
                ORDER BY priority DESC, number, position ROWS UNBOUNDED PRECEDING
            ) - size AS bytes_before
            FROM unnest(queues) WITH ORDINALITY AS q (name, position),
            LATERAL (
                SELECT *, row_number() OVER () AS number FROM (
                    SELECT ctid AS place, priority, length(message) AS size FROM {schema}.jobs
                    WHERE state = 'ready' AND queue = q.name AND priority >= lowest
                    ORDER BY priority DESC, key LIMIT wanted FOR UPDATE SKIP LOCKED
                ) AS locked
            ) AS candidates
            ORDER BY priority DESC, number, position LIMIT wanted
        ) AS ranked WHERE bytes_before <= max_bytes
    );
    RETURN QUERY
    UPDATE {schema}.jobs SET state = 'running', token = new_token, deadline = clock + lease
    WHERE ctid = ANY (chosen)
    RETURNING key, id, name, queue, priority, state, attempts, lost, started, cancelled, token,
              created_at, available_at, failed_at, errors, message, line, ties;
END;
