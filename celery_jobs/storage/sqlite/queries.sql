-- name: push
INSERT INTO celery_jobs (
    id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
    created_at, available_at, deadline, failed_at, padding
) VALUES (
    ?1, ?2, ?3, ?4, ?5, ?6, ?8, ?9, ?10, ?11, ?12, ?13,
    ?14, ?14 + ?7, CASE ?6 WHEN 'scheduled' THEN ?14 + ?7 END, CASE ?6 WHEN 'failed' THEN ?14 END,
    CASE WHEN length(?5) > 4000 THEN zeroblob({claim_bytes}) END
)

-- name: has_work
SELECT :reap AND EXISTS (SELECT 1 FROM celery_jobs WHERE state = 'running' AND deadline < :now)
    OR NOT EXISTS (SELECT 1 FROM celery_jobs_paused WHERE queue = :queue) AND (
        EXISTS (SELECT 1 FROM celery_jobs
                WHERE state = 'ready' AND queue = :queue AND priority >= :min_priority)
        OR EXISTS (SELECT 1 FROM celery_jobs INDEXED BY celery_jobs_due
                   WHERE token IS NULL AND queue = :queue AND deadline <= :now)
    )

-- name: reap
UPDATE celery_jobs SET state = 'ready', lost = lost + 1, token = NULL, deadline = NULL
WHERE state = 'running' AND deadline < ?

-- name: due
SELECT key FROM celery_jobs INDEXED BY celery_jobs_due
WHERE token IS NULL AND queue = ? AND deadline <= ? ORDER BY deadline LIMIT ?

-- name: promote
UPDATE celery_jobs SET state = 'ready', deadline = NULL WHERE key = ?

-- name: candidates
-- Each as it will be once it is claimed.
SELECT key, id, name, queue, priority, 'running', attempts, lost, started, cancelled, ?4,
       created_at, available_at, failed_at, errors, message, line, ties
FROM celery_jobs
WHERE state = 'ready' AND queue = ?1 AND priority >= ?2
ORDER BY priority DESC, key
LIMIT CASE WHEN EXISTS (SELECT 1 FROM celery_jobs_paused WHERE queue = ?1) THEN 0 ELSE ?3 END

-- name: take
UPDATE celery_jobs SET state = 'running', token = ?, deadline = ?, padding = NULL
WHERE key IN (SELECT value FROM json_each(?))

-- name: complete
DELETE FROM celery_jobs WHERE token = ? AND key IN (SELECT value FROM json_each(?))

-- name: held
SELECT key, token, ties, cancelled FROM celery_jobs WHERE key IN (SELECT value FROM json_each(:keys))

-- name: by_keys
SELECT {record} FROM celery_jobs WHERE key IN (SELECT value FROM json_each(:keys))

-- name: get_values
SELECT name, value FROM celery_jobs_values
WHERE name IN (SELECT value FROM json_each(:names)) AND (expires_at IS NULL OR expires_at > :now)

-- name: expire
DELETE FROM celery_jobs_values
WHERE name IN (SELECT name FROM celery_jobs_values WHERE expires_at <= :now LIMIT 10)

-- name: tidy_board
DELETE FROM celery_jobs_notices
WHERE key IN (SELECT key FROM celery_jobs_notices ORDER BY key LIMIT 10) AND expires_at <= :now

-- name: lock_usage
-- A write has the whole file to itself already.
SELECT 1
