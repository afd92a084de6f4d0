-- Lists, deletes and prunes failed jobs.

-- name: delete
DELETE FROM {jobs} WHERE key = $key AND state || '' = 'failed' AND failed_at = $failed_at {by_key}

-- name: failed_page
SELECT key, length(message), failed_at FROM {failed_jobs}
WHERE state = 'failed' AND (failed_at, key) < ($failed_at, $key)
  AND queue = coalesce($queue, queue) AND name = coalesce($name, name)
  AND error = coalesce($error, error)
ORDER BY failed_at DESC, key DESC LIMIT $limit

-- name: failed_by_id
SELECT {record} FROM {jobs_by_id}
WHERE id = $id AND state || '' = 'failed' AND queue = coalesce($queue, queue)
  AND name = coalesce($name, name) AND error = coalesce($error, error)
ORDER BY failed_at DESC, key DESC

-- name: failure_groups
SELECT queue, name, error, count(*), max(failed_at), min(failed_at) FROM {grouped_jobs}
WHERE state = 'failed' GROUP BY queue, name, error

-- name: flush_some
DELETE FROM {jobs} WHERE failed_at IS NOT NULL AND {row} {among} (
    SELECT {row} FROM {failed_jobs} WHERE state = 'failed' AND failed_at <= $until LIMIT $limit
){end_among}

-- name: flush_by_id
DELETE FROM {jobs_by_id} WHERE id = $id AND state || '' = 'failed'

-- name: prune
DELETE FROM {jobs} WHERE failed_at IS NOT NULL AND {row} {among} (
    SELECT {row} FROM {prunable_jobs} WHERE state = 'failed' AND prunable
    ORDER BY failed_at DESC, key DESC LIMIT $limit OFFSET $keep
){end_among}

-- name: oldest_prunable
SELECT key, failed_at, $now - failed_at, length(message) + {text_length}(errors),
       (SELECT size FROM {values} WHERE name = 'prunable-jobs' AND expires_at > $now),
       (SELECT size FROM {values} WHERE name = 'prunable-bytes' AND expires_at > $now)
FROM {prunable_jobs} WHERE state = 'failed' AND prunable
ORDER BY failed_at, key LIMIT $limit

-- name: prune_oldest
DELETE FROM {jobs} WHERE failed_at IS NOT NULL AND {row} {among} (
    SELECT {row} FROM {prunable_jobs}
    WHERE state = 'failed' AND prunable AND (failed_at, key) <= ($failed_at, $key)
    ORDER BY failed_at, key LIMIT $limit
){end_among}

-- name: subtract_usage
UPDATE {values} SET size = size - (
    SELECT CASE name WHEN 'prunable-jobs' THEN count(*) ELSE coalesce(sum(bytes), 0) END FROM (
        SELECT length(message) + {text_length}(errors) AS bytes FROM {prunable_jobs}
        WHERE state = 'failed' AND prunable AND (failed_at, key) <= ($failed_at, $key)
        ORDER BY failed_at, key LIMIT $limit
    ) AS oldest
)
WHERE name IN ('prunable-jobs', 'prunable-bytes')

-- name: recount_usage
INSERT INTO {values} (name, size, expires_at)
SELECT name, CASE name WHEN 'prunable-jobs' THEN jobs ELSE bytes END, $now + $ttl
FROM (
    SELECT count(*) AS jobs, coalesce(sum(length(message) + {text_length}(errors)), 0) AS bytes
    FROM {prunable_jobs} WHERE state = 'failed' AND prunable
) AS totals, (SELECT 'prunable-jobs' AS name UNION ALL SELECT 'prunable-bytes') AS names
-- Without a WHERE, SQLite would read the ON as part of the join.
WHERE TRUE
ON CONFLICT (name) DO UPDATE SET size = excluded.size, expires_at = excluded.expires_at

-- name: forget_usage
DELETE FROM {values} WHERE name IN ('prunable-jobs', 'prunable-bytes')
