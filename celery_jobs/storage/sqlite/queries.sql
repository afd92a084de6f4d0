-- name: push
INSERT INTO celery_jobs (
    id, name, queue, priority, message, state, attempts, errors, prunable,
    created_at, available_at, failed_at
) VALUES (
    ?1, ?2, ?3, ?4, ?5, ?6, ?8, ?9, ?10,
    ?11, ?11 + ?7, CASE ?6 WHEN 'failed' THEN ?11 END
)

-- name: has_work
SELECT EXISTS (SELECT 1 FROM celery_jobs
               WHERE state = 'ready' AND queue = :queue AND priority >= :min_priority)
    OR EXISTS (SELECT 1 FROM celery_jobs
               WHERE state = 'scheduled' AND queue = :queue AND available_at <= :now)
    OR :reap AND EXISTS (SELECT 1 FROM celery_jobs WHERE state = 'running' AND lease_until < :now)

-- name: reap
UPDATE celery_jobs SET state = 'ready', lost = lost + 1, token = NULL, lease_until = NULL
WHERE state = 'running' AND lease_until < ?

-- name: due
SELECT key FROM celery_jobs WHERE state = 'scheduled' AND queue = ? AND available_at <= ?
ORDER BY available_at LIMIT ?

-- name: promote
UPDATE celery_jobs SET state = 'ready' WHERE key = ?

-- name: candidates
SELECT priority, key FROM celery_jobs WHERE state = 'ready' AND queue = ? AND priority >= ?
ORDER BY priority DESC, key LIMIT ?

-- name: take
UPDATE celery_jobs SET state = 'running', token = ?, lease_until = ?
WHERE key IN (SELECT value FROM json_each(?))

-- name: complete
DELETE FROM celery_jobs WHERE key = ? AND token = ?

-- name: queue_of
SELECT queue FROM celery_jobs WHERE key = ?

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
