-- Moves jobs from one state to the next.

-- name: push
INSERT INTO celery_jobs (
    key, id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
    scope, batch, created_at, available_at, deadline, failed_at, padding
) VALUES (
    -- NULL takes the key after the highest in the table.
    (SELECT retired_key + 1 FROM celery_jobs_schema
     WHERE retired_key > coalesce((SELECT max(key) FROM celery_jobs), 0)),
    {job.id}, {job.name}, {job.queue}, {job.priority}, {job.message}, {job.state}, {job.attempts},
    {job.errors}, {job.prunable}, {job.error}, {job.line}, {job.ties}, {job.scope}, {job.batch},
    {job.now}, {job.now} + {job.delay},
    CASE {job.state} WHEN 'scheduled' THEN {job.now} + {job.delay} END,
    CASE {job.state} WHEN 'failed' THEN {job.now} END,
    CASE WHEN length({job.message}) > {small_bytes} THEN zeroblob({claim_bytes}) END
)

-- name: push_chunk
-- For small jobs, after `push` has stored one. The table's trigger makes each statement keep an
-- undo log, so many rows share one.
WITH new ({job_fields}) AS (VALUES {chunk_rows}), clock (now) AS (VALUES (?))
INSERT INTO celery_jobs (
    id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
    scope, batch, created_at, available_at, deadline, failed_at
)
SELECT id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
       scope, batch, now, now + delay, CASE state WHEN 'scheduled' THEN now + delay END,
       CASE state WHEN 'failed' THEN now END
FROM clock CROSS JOIN new

-- name: has_work
SELECT $reap AND EXISTS (SELECT 1 FROM celery_jobs WHERE state = 'running' AND deadline < $now)
    OR NOT EXISTS (SELECT 1 FROM celery_jobs_paused WHERE queue = $queue) AND (
        EXISTS (SELECT 1 FROM celery_jobs
                WHERE state = 'ready' AND queue = $queue AND priority >= $min_priority)
        OR EXISTS (SELECT 1 FROM celery_jobs INDEXED BY celery_jobs_due
                   WHERE token IS NULL AND queue = $queue AND deadline <= $now)
    )

-- name: has_ended_lease
SELECT 1 FROM celery_jobs WHERE state = 'running' AND deadline < min($instant, $now) LIMIT 1

-- name: reap
UPDATE celery_jobs SET state = 'ready', lost = lost + 1, token = NULL, deadline = NULL
WHERE state = 'running' AND deadline < min($instant, $now)
RETURNING queue

-- name: due
SELECT key FROM celery_jobs INDEXED BY celery_jobs_due
WHERE token IS NULL AND queue = $queue AND deadline <= $now ORDER BY deadline LIMIT $limit

-- name: promote
UPDATE celery_jobs SET state = 'ready', deadline = NULL WHERE key = ?

-- name: candidates
-- Each as it will be once it is claimed.
SELECT key, id, name, queue, priority, 'running', attempts, lost, started, cancelled, $token,
       created_at, available_at, failed_at, errors, message, line, ties
FROM celery_jobs
WHERE state = 'ready' AND queue = $queue AND priority >= $min_priority
ORDER BY priority DESC, key
LIMIT CASE WHEN EXISTS (SELECT 1 FROM celery_jobs_paused WHERE queue = $queue) THEN 0 ELSE $limit END

-- name: take
UPDATE celery_jobs SET state = 'running', token = $token, deadline = $deadline, padding = NULL
WHERE key IN (SELECT value FROM json_each($keys))

-- name: renew
UPDATE celery_jobs SET deadline = $now + $lease, started = started OR $started
WHERE key = $key AND token = $token

-- name: set_lost
UPDATE celery_jobs SET lost = $lost, started = FALSE WHERE key = $key AND token = $token

-- name: complete
DELETE FROM celery_jobs WHERE token = $token AND key IN (SELECT value FROM json_each($keys))

-- name: release
UPDATE celery_jobs
SET state = CASE WHEN $delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
    deadline = CASE WHEN $delay > 0 AND NOT cancelled THEN $now + $delay END,
    available_at = CASE WHEN $delay > 0 THEN $now + $delay ELSE available_at END, token = NULL
WHERE key = $key AND token = $token
RETURNING queue

-- name: requeue
UPDATE celery_jobs
SET state = CASE WHEN $delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
    deadline = CASE WHEN $delay > 0 AND NOT cancelled THEN $now + $delay END,
    available_at = $now + $delay, token = NULL,
    attempts = $attempts, errors = $errors, started = FALSE,
    queue = coalesce($queue, queue), priority = coalesce($priority, priority),
    message = coalesce($message, message)
WHERE key = $key AND token = $token
RETURNING queue

-- name: block
UPDATE celery_jobs
SET state = CASE WHEN cancelled THEN 'ready' ELSE 'blocked' END,
    line = $wait_queue, token = NULL, deadline = NULL
WHERE key = $key AND token = $token

-- name: fail
UPDATE celery_jobs
SET state = 'failed', failed_at = $now, token = NULL, deadline = NULL,
    attempts = $attempts, errors = $errors, started = FALSE, prunable = $prunable, error = $error
WHERE key = $key AND token = $token

-- name: retry
UPDATE celery_jobs
SET state = 'ready', available_at = $now, failed_at = NULL, message = $message,
    attempts = 0, lost = 0, cancelled = FALSE, prunable = FALSE
WHERE key = $key AND state = 'failed' AND failed_at = $failed_at

-- name: wake
UPDATE celery_jobs
SET state = CASE WHEN $delay > 0 THEN 'blocked' ELSE 'ready' END,
    deadline = CASE WHEN $delay > 0 THEN min(coalesce(deadline, $now + $delay), $now + $delay) END
WHERE state || '' = 'blocked' AND key IN (
    SELECT key FROM celery_jobs INDEXED BY celery_jobs_line
    WHERE line = $wait_queue AND queue = $queue AND state IN ('ready', 'blocked')
    ORDER BY priority DESC, key LIMIT $jobs
)
RETURNING queue

-- name: set_locks
UPDATE {jobs} SET ties = $locks WHERE key = $key AND token = $token
