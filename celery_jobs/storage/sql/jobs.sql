-- Finds, counts and changes unfinished jobs. A job's deadline is when it next needs attention: it
-- falls due, is woken, or its lease ends. A job's locks are stored in the column `ties`.

-- name: clock
SELECT $now

-- name: count
SELECT (SELECT count(*) FROM {jobs} WHERE state IN ('ready', 'scheduled', 'blocked'))
     - (SELECT count(*) FROM {cancelled_jobs} WHERE cancelled AND state = 'ready')

-- name: count_queue
SELECT (SELECT count(*) FROM {jobs} WHERE state IN ('ready', 'scheduled', 'blocked') AND queue = $queue)
     - (SELECT count(*) FROM {cancelled_jobs}
        WHERE cancelled AND state = 'ready' AND queue = $queue)

-- name: next_queue
SELECT min(queue) FROM {jobs} WHERE state = $state AND queue > $queue

-- name: pending_page
-- The index runs down by priority and up by key, so one comparison cannot seek to the cursor.
SELECT * FROM (
    SELECT key, length(message) AS size, priority FROM {jobs}
    WHERE state = $state AND queue = $queue AND priority = $priority AND key > $key
    ORDER BY key LIMIT $limit
) AS same
UNION ALL
SELECT * FROM (
    SELECT key, length(message) AS size, priority FROM {jobs}
    WHERE state = $state AND queue = $queue AND priority < $priority
    ORDER BY priority DESC, key LIMIT $limit
) AS below
ORDER BY priority DESC, key LIMIT $limit

-- name: get
SELECT {record} FROM {jobs} WHERE id = $id ORDER BY key DESC LIMIT 1

-- name: cancel
UPDATE {jobs}
SET cancelled = TRUE, state = CASE WHEN token IS NULL THEN 'ready' ELSE state END,
    deadline = CASE WHEN token IS NOT NULL THEN deadline END
WHERE key = $key AND state <> 'failed'
RETURNING {cancel_topic}

-- name: purge_some
DELETE FROM {jobs} WHERE token IS NULL AND key {among} (
    SELECT key FROM {jobs}
    WHERE state IN ('ready', 'scheduled', 'blocked') AND queue = $queue AND created_at <= $until
      AND ties = '' LIMIT $limit
){end_among}

-- name: cancel_jobs_with_locks
UPDATE {jobs} SET cancelled = TRUE, state = 'ready', deadline = NULL
WHERE state IN ('ready', 'scheduled', 'blocked') AND queue = $queue AND ties <> '' AND NOT cancelled

-- name: pause
INSERT INTO {paused} (queue) VALUES ($queue) ON CONFLICT DO NOTHING

-- name: resume
DELETE FROM {paused} WHERE queue = $queue

-- name: paused
SELECT queue FROM {paused}

-- name: queue_count
SELECT (SELECT count(*) FROM {jobs} WHERE state = $state AND queue = $queue)
     - (SELECT count(*) FROM {cancelled_jobs}
        WHERE cancelled AND state = 'ready' AND $state = 'ready' AND queue = $queue), available_at
FROM {jobs} WHERE key = (
    -- The first job of each priority: a few index probes, where min(key) would read every entry.
    WITH RECURSIVE levels (priority) AS (
        SELECT max(priority) FROM {jobs} WHERE state = $state AND queue = $queue
        UNION ALL
        SELECT (SELECT max(below.priority) FROM {jobs} AS below
                WHERE state = $state AND queue = $queue AND below.priority < levels.priority)
        FROM levels WHERE levels.priority IS NOT NULL
    )
    SELECT min((SELECT key FROM {jobs} AS head
                WHERE state = $state AND queue = $queue AND head.priority = levels.priority
                ORDER BY key LIMIT 1))
    FROM levels
)

-- name: rewrite
UPDATE {jobs} SET message = $message, errors = $errors
WHERE key = $key AND token IS NULL AND message = $old_message AND errors = $old_errors

-- name: job_state
SELECT name, data FROM {job_state} WHERE key = $key

-- name: needs_backfill
SELECT backfill_below IS NOT NULL FROM {schema_version}

-- name: when_a_lease_has_ended
SELECT $now FROM {jobs} WHERE state = 'running' AND deadline < $now LIMIT 1
