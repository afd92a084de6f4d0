-- name: settings
-- A queue's size swings too fast for statistics, and a plan made for an empty table would be slow.
SELECT set_config('enable_seqscan', 'off', :local), set_config('enable_bitmapscan', 'off', :local),
       set_config('jit', 'off', :local),
       -- Whatever the server's defaults: times must come back whole, and a lock must show its winner.
       set_config('extra_float_digits', '3', :local),
       set_config('default_transaction_isolation', 'read committed', :local)

-- name: isolation
SET TRANSACTION ISOLATION LEVEL READ COMMITTED

-- name: unsynced
SET LOCAL synchronous_commit = off

-- name: push
SELECT {schema}.push(:jobs, :messages, :news)

-- name: push_if_held
SELECT {schema}.push(:jobs, :messages, :news) FROM {schema}.jobs WHERE key = :key AND token = :token

-- name: turn
-- A crash of the server can undo this, which makes a job run again and loses none.
SELECT {record} FROM set_config('synchronous_commit', 'off', TRUE),
{schema}.turn(
    :keys, string_to_array(:tokens, ','), string_to_array(:queues, chr(10)), :limit, :lease, :reap,
    :min_priority, :max_bytes, :token
)

-- name: complete
SELECT 1 FROM {schema}.turn(:keys, string_to_array(:tokens, ','), NULL, 0, 0, FALSE, 0, 0, NULL)

-- name: expect
SELECT {schema}.expect(:names, :seen, :keys, string_to_array(:tokens, ','))

-- name: retry_all
-- As the shared "retry", for many in one statement.
WITH retried AS (
    UPDATE {schema}.jobs j
    SET state = 'ready', available_at = :now, failed_at = NULL, attempts = 0, lost = 0,
        message = substring(:messages FROM (r->2)::integer FOR (r->3)::integer),
        cancelled = FALSE, prunable = FALSE
    FROM jsonb_array_elements(:jobs) AS r
    WHERE j.key = (r->0)::bigint AND j.state || '' = 'failed' AND j.failed_at = (r->1)::float8
    RETURNING queue
)
SELECT count(*), pg_notify('{schema}', queue) FROM retried GROUP BY queue

-- name: notify
SELECT pg_notify('{schema}', topic) FROM unnest(CAST(:news AS text[])) AS topic

-- name: listen
LISTEN {schema}

-- name: held
SELECT key, token, ties, cancelled FROM {schema}.jobs WHERE key = ANY (:keys)

-- name: by_keys
SELECT {record} FROM {schema}.jobs WHERE key = ANY (:keys)

-- name: get_values
SELECT name, value FROM {schema}.vals
WHERE name = ANY (:names) AND (expires_at IS NULL OR expires_at > :now)

-- name: expire
DELETE FROM {schema}.vals WHERE name = ANY (ARRAY(
    SELECT name FROM {schema}.vals WHERE expires_at <= :now
    ORDER BY expires_at LIMIT 10 FOR UPDATE SKIP LOCKED
))

-- name: tidy_board
-- The lock makes notices commit in the order of their keys, so that no cursor can pass one over.
WITH turn AS (SELECT pg_advisory_xact_lock(hashtextextended('{schema} notices', 0))),
old AS (
    DELETE FROM {schema}.notices WHERE expires_at <= :now AND key = ANY (ARRAY(
        SELECT key FROM {schema}.notices ORDER BY key LIMIT 10 FOR UPDATE SKIP LOCKED
    ))
)
SELECT 1 FROM turn

-- name: durability
SELECT name FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'off'

-- name: lock_usage
-- Or two workers that prune the same failure would both subtract it.
SELECT pg_advisory_xact_lock(hashtextextended('{schema} prunable', 0))
