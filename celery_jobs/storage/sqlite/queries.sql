-- name: next_due
SELECT min((
    SELECT min(deadline) FROM celery_jobs INDEXED BY celery_jobs_due
    WHERE token IS NULL AND deadline IS NOT NULL AND queue = wanted.value
)) - $now
FROM json_each($queues) AS wanted WHERE wanted.value NOT IN (SELECT queue FROM celery_jobs_paused)

-- name: held
SELECT key, token, ties, cancelled FROM celery_jobs WHERE key IN (SELECT value FROM json_each($keys))

-- name: by_keys
SELECT {record} FROM celery_jobs WHERE key IN (SELECT value FROM json_each($keys))

-- name: find
SELECT {record_without_body} FROM celery_jobs INDEXED BY celery_jobs_id
WHERE id IN (SELECT value FROM json_each($ids)) ORDER BY key

-- name: get_values
SELECT name, value FROM celery_jobs_values
WHERE name IN (SELECT value FROM json_each($names)) AND (expires_at IS NULL OR expires_at > $now)

-- name: expire
DELETE FROM celery_jobs_values
WHERE name IN (SELECT name FROM celery_jobs_values WHERE expires_at <= $now LIMIT $limit)

-- name: expire_messages
DELETE FROM celery_jobs_notices
WHERE key IN (SELECT key FROM celery_jobs_notices ORDER BY key LIMIT 10) AND expires_at <= $now

-- name: set_job_state
INSERT OR REPLACE INTO celery_jobs_state (key, name, data)
SELECT key, $name, $data FROM celery_jobs WHERE key = $key AND token = $token
RETURNING key

-- name: end_of_history
SELECT coalesce((SELECT position + blocks FROM {history} ORDER BY position DESC LIMIT 1), 0)

-- name: add_entry
INSERT INTO {history} (position, blocks, stored_at, id, data) VALUES (?, ?, ?, ?, ?)

-- name: displace_history
DELETE FROM {history} WHERE position >= ? AND position < ?

-- name: lock_usage
-- A write has the whole file to itself already.
SELECT 1

-- name: add_usage
UPDATE celery_jobs_values SET size = size + CASE name WHEN 'prunable-jobs' THEN $jobs ELSE $bytes END
WHERE name IN ('prunable-jobs', 'prunable-bytes')

-- name: add_failure_usage
UPDATE celery_jobs_values SET size = size + CASE name WHEN 'prunable-jobs' THEN 1
    ELSE (SELECT length(message) + length(errors) FROM celery_jobs WHERE key = $key) END
WHERE name IN ('prunable-jobs', 'prunable-bytes')

-- name: backfill_start
-- The lowest key of the next step. Changing a row writes its message again, so bytes count too.
SELECT min(key) FROM (
    SELECT key, sum(size) OVER (ORDER BY key DESC ROWS UNBOUNDED PRECEDING) - size AS bytes_before
    FROM (
        SELECT key, length(message) AS size FROM celery_jobs
        WHERE key < (SELECT backfill_below FROM celery_jobs_schema) ORDER BY key DESC LIMIT $limit
    )
) WHERE bytes_before < 16000000

-- name: backfill_batch
UPDATE celery_jobs SET batch = substr(json_extract(ties, '$.batch[0]'), length('batch:') + 1)
WHERE key >= $start AND key < (SELECT backfill_below FROM celery_jobs_schema)
  AND CASE WHEN json_valid(ties) THEN json_extract(ties, '$.batch[0]') GLOB 'batch:*' END

-- name: advance_backfill
UPDATE celery_jobs_schema SET backfill_below = $start

-- name: drop_expired_set
DELETE FROM {values} WHERE name = $name AND expires_at <= $now

-- name: touch_set
INSERT INTO {values} (name, size, expires_at) VALUES ($name, 0, $now + $ttl)
ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at

-- name: grow_set
UPDATE {values} SET size = size + 1
WHERE name = $name AND NOT EXISTS (SELECT 1 FROM {members} WHERE name = $name AND member = $member)

-- name: add_member
INSERT INTO {members} (name, member) VALUES ($name, $member) ON CONFLICT DO NOTHING

-- name: set_size
SELECT size FROM {values} WHERE name = $name
