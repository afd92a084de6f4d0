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

-- name: quiet
-- See the function `notify`.
SELECT pg_current_xact_id()::text FROM set_config('celery_jobs.quiet', 'on', TRUE)

-- name: push_quietly
SELECT pg_current_xact_id()::text, {schema}.push_jobs($jobs, $bodies, $has_rare_jobs, '')
FROM set_config('celery_jobs.quiet', 'on', TRUE)

-- name: notify_if_ended
SELECT id, topic, CASE WHEN status = 'committed' THEN pg_notify('{schema}', topic) END IS NULL
FROM unnest(CAST($ids AS text[]), CAST($topics AS text[])) AS pair (id, topic),
     pg_xact_status(CAST(id AS xid8)) AS status
WHERE status IS DISTINCT FROM 'in progress'

-- name: add_members
SELECT {schema}.add_members($pairs, $ttl), ARRAY(SELECT {schema}.read_value(unnest(CAST($names AS text[]))))
FROM (
    SELECT CASE WHEN $unsynced THEN set_config('synchronous_commit', 'off', TRUE) END,
           CASE WHEN $results <> '[]' THEN {schema}.write_values(CAST($results AS jsonb), $bodies) END
    OFFSET 0
) AS first_step

-- name: finish_and_claim
-- A crash of the server can undo this, which makes a job run again and loses none.
SELECT {record} FROM set_config('synchronous_commit', 'off', TRUE),
{schema}.finish_and_claim(
    $keys, string_to_array($tokens, ','), $rest, $bodies, string_to_array($queues, chr(10)),
    $limit, $lease, $reap, $min_priority, $max_bytes, $token
)

-- name: add_history
SELECT {schema}.add_history($history, $room, $bodies)

-- name: renew
SELECT key, token FROM {schema}.renew($keys, string_to_array($tokens, ','), $lease, $started)

-- name: set_lost
WITH cleared AS (UPDATE {schema}.leases SET started = FALSE WHERE key = $key AND token = $token)
UPDATE {schema}.jobs SET lost = $lost, started = FALSE WHERE key = $key AND token = $token {by_key}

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
        message = substring($bodies FROM c.start FOR c.size), cancelled = FALSE, prunable = FALSE
    FROM jsonb_to_recordset($jobs) AS c (key bigint, failed_at float8, start integer, size integer)
    WHERE {joined_by_key} AND j.state || '' = 'failed' AND j.failed_at + 0 = c.failed_at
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
SELECT j.key, token, ties, cancelled
FROM unnest(CAST($keys AS bigint[])) AS c (key) JOIN {schema}.jobs j ON {joined_by_key}

-- name: by_keys
SELECT j.{record} FROM unnest(CAST($keys AS bigint[])) AS c (key) JOIN {schema}.jobs j ON {joined_by_key}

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
    UPDATE {schema}.jobs SET has_state = TRUE WHERE key = $key AND token = $token {by_key} RETURNING key
)
INSERT INTO {schema}.job_state (key, name, data) SELECT key, $name, $data FROM held
ON CONFLICT (key, name) DO UPDATE SET data = excluded.data
RETURNING key

-- name: backfill
SELECT {schema}.backfill($limit)

-- name: durability
SELECT name FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'off'

-- name: long_transactions
-- While one of these lasts, no vacuum can remove the rows that finished jobs leave behind. A role
-- sees the age of another's snapshot, but not when its transaction began.
SELECT * FROM (
    SELECT 'The transaction of process ' || pid || coalesce(' (' || usename || ', ' || nullif(application_name, '') || ')', ' (' || usename || ')', ''),
           'end it, as with SELECT pg_terminate_backend(' || pid || ')',
           greatest(age(backend_xmin), age(backend_xid)) AS age, extract(epoch FROM now() - xact_start)
    FROM pg_stat_activity
    WHERE (datname = current_database() OR datname IS NULL) AND pid <> pg_backend_pid()
      AND backend_type IS DISTINCT FROM 'autovacuum worker'
    UNION ALL
    SELECT 'The prepared transaction ' || quote_literal(gid), 'commit it or roll it back',
           age(transaction), extract(epoch FROM now() - prepared)
    FROM pg_prepared_xacts WHERE database = current_database()
    UNION ALL
    SELECT 'The replication slot ' || slot_name, 'let its replica catch up, or drop it', age(xmin), NULL
    FROM pg_replication_slots
) AS holders (what, fix, age, seconds)
WHERE age >= $transactions OR age > 0 AND seconds > $seconds ORDER BY age DESC LIMIT 5

-- name: lock_usage
-- Or two workers that prune the same failure would both subtract it.
SELECT pg_advisory_xact_lock(hashtextextended('{schema} prunable', 0))
