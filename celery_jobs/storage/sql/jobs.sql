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

-- name: queues
WITH RECURSIVE {names_of_queues}
SELECT state, queue FROM names WHERE queue IS NOT NULL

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
-- Without the `+ 0`, PostgreSQL may go down the keys until it meets the id.
SELECT {record} FROM {jobs} WHERE id = $id ORDER BY key + 0 DESC LIMIT 1

-- name: cancel
UPDATE {jobs}
SET cancelled = TRUE, state = CASE WHEN token IS NULL THEN 'ready' ELSE state END,
    deadline = CASE WHEN token IS NOT NULL THEN deadline END
WHERE key = $key AND state <> 'failed' {by_key}
RETURNING {cancel_topic}

-- name: make_due
UPDATE {jobs} SET state = 'ready', deadline = NULL, available_at = $now
WHERE key = $key AND state || '' = 'scheduled' {by_key}
RETURNING {cancel_topic}

-- name: claimed
SELECT {record_without_body} FROM {jobs} WHERE state = 'running'

-- name: purge_some
DELETE FROM {jobs} WHERE token IS NULL AND {row} {among} (
    SELECT {row} FROM {jobs}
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

-- name: queue_counts
-- The oldest job is the first of one of the priorities: a few index probes, where min(key) would
-- read every entry.
WITH RECURSIVE {names_of_queues}, levels (state, queue, priority) AS (
    SELECT state, queue, (
        SELECT priority FROM {jobs} AS j WHERE j.state = names.state AND j.queue = names.queue
        ORDER BY priority DESC LIMIT 1
    ) FROM names WHERE queue IS NOT NULL
    UNION ALL
    SELECT state, queue, (
        SELECT priority FROM {jobs} AS j
        WHERE j.state = levels.state AND j.queue = levels.queue AND j.priority < levels.priority
        ORDER BY priority DESC LIMIT 1
    ) FROM levels WHERE priority IS NOT NULL
), oldest (state, queue, key) AS (
    SELECT state, queue, min((
        SELECT key FROM {jobs} AS j
        WHERE j.state = levels.state AND j.queue = levels.queue AND j.priority <= levels.priority
          AND (j.state = 'running' OR NOT cancelled)
        ORDER BY priority DESC, key LIMIT 1
    )) FROM levels WHERE priority IS NOT NULL GROUP BY state, queue
)
SELECT queue, state,
       (SELECT count(*) FROM {jobs} AS j WHERE j.state = oldest.state AND j.queue = oldest.queue)
       - CASE WHEN state = 'ready' THEN (
           SELECT count(*) FROM {cancelled_jobs} WHERE cancelled AND state = 'ready' AND queue = oldest.queue
       ) ELSE 0 END,
       CASE WHEN state = 'scheduled' THEN (
           SELECT deadline FROM {due_jobs}
           WHERE token IS NULL AND deadline IS NOT NULL AND queue = oldest.queue
             AND state || '' = 'scheduled'
           ORDER BY deadline LIMIT 1
       ) ELSE (SELECT available_at FROM {jobs} WHERE key = oldest.key {by_key}) END,
       CASE WHEN state = 'scheduled' THEN (
           -- The order makes PostgreSQL take the index of deadlines, whatever its statistics.
           SELECT count(*) FROM (
               SELECT 1 FROM {due_jobs}
               WHERE token IS NULL AND deadline <= $now AND queue = oldest.queue
                 AND state || '' = 'scheduled'
               ORDER BY deadline
           ) AS overdue
       ) ELSE 0 END
FROM oldest ORDER BY state, queue

-- name: rewrite
UPDATE {jobs} SET message = $message, errors = $errors
WHERE key = $key AND token IS NULL AND message = $old_message AND errors = $old_errors {by_key}

-- name: job_state
SELECT name, data FROM {job_state} WHERE key = $key

-- name: needs_backfill
SELECT backfill_below IS NOT NULL FROM {schema_version}

-- name: when_a_lease_has_ended
SELECT $now FROM {jobs} WHERE state = 'running' AND deadline < $now LIMIT 1
