-- name: settings
-- A queue's size swings too fast for statistics, and a plan made for an empty table would be slow.
SELECT set_config('enable_seqscan', 'off', $local), set_config('enable_bitmapscan', 'off', $local),
       set_config('jit', 'off', $local), set_config('lock_timeout', $lock_timeout, $local),
       -- Whatever the server's defaults: times must come back whole, and a lock must show its winner.
       set_config('extra_float_digits', '3', $local),
       set_config('default_transaction_isolation', 'read committed', $local)

-- name: isolation
SET TRANSACTION ISOLATION LEVEL READ COMMITTED

-- name: unsynced
SET LOCAL synchronous_commit = off

-- name: short_lock_timeout
-- As in the function `finish`.
SET LOCAL lock_timeout = '250ms'

-- name: push
SELECT {schema}.push_jobs($jobs, $bodies, $has_rare_jobs, $queues)

-- name: finish_and_claim
-- A crash of the server can undo this, which makes a job run again and loses none.
SELECT {record} FROM set_config('synchronous_commit', 'off', TRUE),
{schema}.finish_and_claim(
    $keys, string_to_array($tokens, ','), $outcomes, $bodies, string_to_array($queues, chr(10)),
    $limit, $lease, $reap, $min_priority, $max_bytes, $token
)

-- name: renew
SELECT key, token FROM {schema}.renew($keys, string_to_array($tokens, ','), $lease, $started)

-- name: set_lost
WITH cleared AS (UPDATE {schema}.leases SET started = FALSE WHERE key = $key AND token = $token)
UPDATE {schema}.jobs SET lost = $lost, started = FALSE WHERE key = $key AND token = $token

-- name: reap
SELECT {schema}.reap(least($instant, $now))

-- name: wake
SELECT {schema}.wake($wait_queue, $queue, $jobs, $delay)

-- name: apply_change
SELECT {schema}.apply_change($change, $bodies, $counters_lock_timeout)

-- name: retry
WITH retried AS (
    UPDATE {schema}.jobs j
    SET state = 'ready', available_at = $now, failed_at = NULL, attempts = 0, lost = 0,
        message = substring($bodies FROM r.start FOR r.size), cancelled = FALSE, prunable = FALSE
    FROM jsonb_to_recordset($jobs) AS r (key bigint, failed_at float8, start integer, size integer)
    WHERE j.key = r.key AND j.state || '' = 'failed' AND j.failed_at = r.failed_at
    RETURNING queue
)
SELECT count(*), pg_notify('{schema}', queue) FROM retried GROUP BY queue

-- name: notify
SELECT pg_notify('{schema}', topic) FROM unnest(CAST($topics AS text[])) AS topic

-- name: listen
LISTEN {schema}

-- name: next_due
SELECT min((
    SELECT min(deadline) FROM {schema}.jobs
    WHERE token IS NULL AND deadline IS NOT NULL AND queue = wanted.name
)) - $now
FROM unnest(CAST($queues AS text[])) AS wanted (name)
WHERE NOT EXISTS (SELECT 1 FROM {schema}.paused WHERE queue = wanted.name)

-- name: held
SELECT key, token, ties, cancelled FROM {schema}.jobs WHERE key = ANY ($keys)

-- name: by_keys
SELECT {record} FROM {schema}.jobs WHERE key = ANY ($keys)

-- name: find
SELECT * FROM (SELECT {record_without_body} FROM {schema}.jobs WHERE id = ANY ($ids) OFFSET 0) AS found
ORDER BY key

-- name: get_values
SELECT name, value FROM {schema}.vals
WHERE name = ANY ($names) AND (expires_at IS NULL OR expires_at > $now)

-- name: expire
SELECT {schema}.expire_values($limit)

-- name: expire_messages
-- The lock makes messages commit in the order of their keys, so that no cursor can pass one over.
WITH locked AS (SELECT pg_advisory_xact_lock(hashtextextended('{schema} notices', 0))),
old AS (
    DELETE FROM {schema}.notices WHERE expires_at <= $now AND key = ANY (ARRAY(
        SELECT key FROM {schema}.notices ORDER BY key LIMIT 10 FOR UPDATE SKIP LOCKED
    ))
)
SELECT 1 FROM locked

-- name: set_job_state
WITH held AS (
    UPDATE {schema}.jobs SET has_state = TRUE WHERE key = $key AND token = $token RETURNING key
)
INSERT INTO {schema}.job_state (key, name, data) SELECT key, $name, $data FROM held
ON CONFLICT (key, name) DO UPDATE SET data = excluded.data
RETURNING key

-- name: backfill
SELECT {schema}.backfill($limit)

-- name: durability
SELECT name FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'off'

-- name: lock_usage
-- Or two workers that prune the same failure would both subtract it.
SELECT pg_advisory_xact_lock(hashtextextended('{schema} prunable', 0))
