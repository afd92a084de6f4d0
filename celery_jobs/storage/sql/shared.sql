-- Statements that every SQL storage runs as they are. :now is the storage's clock.
-- A job's deadline is when it next needs attention: it falls due, is woken, or its lease ends.

-- name: next_due
SELECT min(deadline) - :now FROM {due_jobs}
WHERE token IS NULL AND deadline IS NOT NULL AND queue = :queue
  AND NOT EXISTS (SELECT 1 FROM {paused} WHERE queue = :queue)

-- name: release
UPDATE {jobs}
SET state = CASE WHEN :delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
    deadline = CASE WHEN :delay > 0 AND NOT cancelled THEN :now + :delay END,
    available_at = CASE WHEN :delay > 0 THEN :now + :delay ELSE available_at END, token = NULL
WHERE key = :key AND token = :token
RETURNING queue

-- name: requeue
UPDATE {jobs}
SET state = CASE WHEN :delay > 0 AND NOT cancelled THEN 'scheduled' ELSE 'ready' END,
    deadline = CASE WHEN :delay > 0 AND NOT cancelled THEN :now + :delay END,
    available_at = :now + :delay, token = NULL,
    attempts = :attempts, errors = :errors, started = FALSE,
    queue = coalesce(:queue, queue), priority = coalesce(:priority, priority),
    message = coalesce(:message, message)
WHERE key = :key AND token = :token
RETURNING queue

-- name: block
UPDATE {jobs}
SET state = CASE WHEN cancelled THEN 'ready' ELSE 'blocked' END,
    line = :wait_queue, token = NULL, deadline = NULL
WHERE key = :key AND token = :token

-- name: fail
UPDATE {jobs}
SET state = 'failed', failed_at = :now, token = NULL, deadline = NULL,
    attempts = :attempts, errors = :errors, started = FALSE, prunable = :prunable, error = :error
WHERE key = :key AND token = :token

-- name: renew
UPDATE {jobs} SET deadline = :now + :lease, started = started OR :started
WHERE key = :key AND token = :token

-- name: retry
UPDATE {jobs}
SET state = 'ready', available_at = :now, failed_at = NULL, message = :message,
    attempts = 0, lost = 0, cancelled = FALSE, prunable = FALSE
WHERE key = :key AND state = 'failed' AND failed_at = :failed_at

-- name: delete
DELETE FROM {jobs} WHERE key = :key AND state = 'failed' AND failed_at = :failed_at

-- name: failed_page
SELECT key, length(message), failed_at FROM {failed_jobs}
WHERE state = 'failed' AND (failed_at, key) < (:failed_at, :key)
  AND queue = coalesce(:queue, queue) AND name = coalesce(:name, name)
  AND error = coalesce(:error, error)
ORDER BY failed_at DESC, key DESC LIMIT :limit

-- name: failed_by_id
SELECT {record} FROM {jobs_by_id}
WHERE id = :id AND state = 'failed' AND queue = coalesce(:queue, queue)
  AND name = coalesce(:name, name) AND error = coalesce(:error, error)
ORDER BY failed_at DESC, key DESC

-- name: flush_some
DELETE FROM {jobs} WHERE failed_at IS NOT NULL AND key IN (
    SELECT key FROM {failed_jobs} WHERE state = 'failed' AND failed_at <= :until LIMIT :limit
)

-- name: flush_by_id
DELETE FROM {jobs_by_id} WHERE id = :id AND state = 'failed'

-- name: prune
DELETE FROM {jobs} WHERE failed_at IS NOT NULL AND key IN (
    SELECT key FROM {prunable_jobs} WHERE state = 'failed' AND prunable
    ORDER BY failed_at DESC, key DESC LIMIT :limit OFFSET :keep
)

-- name: oldest_prunable
SELECT key, failed_at, :now - failed_at, length(message) + {text_length}(errors),
       (SELECT size FROM {values} WHERE name = 'prunable-jobs' AND expires_at > :now),
       (SELECT size FROM {values} WHERE name = 'prunable-bytes' AND expires_at > :now)
FROM {prunable_jobs} WHERE state = 'failed' AND prunable
ORDER BY failed_at, key LIMIT :limit

-- name: prune_oldest
DELETE FROM {jobs} WHERE failed_at IS NOT NULL AND key IN (
    SELECT key FROM {prunable_jobs}
    WHERE state = 'failed' AND prunable AND (failed_at, key) <= (:failed_at, :key)
    ORDER BY failed_at, key LIMIT :limit
)

-- name: subtract_usage
UPDATE {values} SET size = size - (
    SELECT CASE name WHEN 'prunable-jobs' THEN count(*) ELSE coalesce(sum(bytes), 0) END FROM (
        SELECT length(message) + {text_length}(errors) AS bytes FROM {prunable_jobs}
        WHERE state = 'failed' AND prunable AND (failed_at, key) <= (:failed_at, :key)
        ORDER BY failed_at, key LIMIT :limit
    ) AS oldest
)
WHERE name IN ('prunable-jobs', 'prunable-bytes')

-- name: add_usage
UPDATE {values} SET size = size + CASE name WHEN 'prunable-jobs' THEN :jobs ELSE :bytes END
WHERE name IN ('prunable-jobs', 'prunable-bytes')

-- name: add_usage_of_claim
UPDATE {values} SET size = size + CASE name WHEN 'prunable-jobs' THEN 1
    ELSE :bytes + (SELECT length(message) FROM {jobs} WHERE key = :key) END
WHERE name IN ('prunable-jobs', 'prunable-bytes')
  AND EXISTS (SELECT 1 FROM {jobs} WHERE key = :key AND token = :token)

-- name: recount_usage
INSERT INTO {values} (name, size, expires_at)
SELECT name, CASE name WHEN 'prunable-jobs' THEN jobs ELSE bytes END, :now + :ttl
FROM (
    SELECT count(*) AS jobs, coalesce(sum(length(message) + {text_length}(errors)), 0) AS bytes
    FROM {prunable_jobs} WHERE state = 'failed' AND prunable
) AS totals, (SELECT 'prunable-jobs' AS name UNION ALL SELECT 'prunable-bytes') AS names
-- Without a WHERE, SQLite would read the ON as part of the join.
WHERE TRUE
ON CONFLICT (name) DO UPDATE SET size = excluded.size, expires_at = excluded.expires_at

-- name: forget_usage
DELETE FROM {values} WHERE name IN ('prunable-jobs', 'prunable-bytes')

-- name: clock
SELECT :now

-- name: count
SELECT (SELECT count(*) FROM {jobs} WHERE state IN ('ready', 'scheduled', 'blocked'))
     - (SELECT count(*) FROM {cancelled_jobs} WHERE cancelled AND state = 'ready')

-- name: count_queue
SELECT (SELECT count(*) FROM {jobs} WHERE state IN ('ready', 'scheduled', 'blocked') AND queue = :queue)
     - (SELECT count(*) FROM {cancelled_jobs}
        WHERE cancelled AND state = 'ready' AND queue = :queue)

-- name: next_queue
SELECT min(queue) FROM {jobs} WHERE state = :state AND queue > :queue

-- name: pending_page
-- The index runs down by priority and up by key, so one comparison cannot seek to the cursor.
SELECT * FROM (
    SELECT key, length(message) AS size, priority FROM {jobs}
    WHERE state = :state AND queue = :queue AND priority = :priority AND key > :key
    ORDER BY key LIMIT :limit
) AS same
UNION ALL
SELECT * FROM (
    SELECT key, length(message) AS size, priority FROM {jobs}
    WHERE state = :state AND queue = :queue AND priority < :priority
    ORDER BY priority DESC, key LIMIT :limit
) AS below
ORDER BY priority DESC, key LIMIT :limit

-- name: get
SELECT {record} FROM {jobs} WHERE id = :id ORDER BY key DESC LIMIT 1

-- name: find
SELECT {record} FROM {jobs_by_id} WHERE id = :id

-- name: reap_before
UPDATE {jobs} SET state = 'ready', lost = lost + 1, token = NULL, deadline = NULL
WHERE state = 'running' AND deadline < {least}(:instant, :now)
RETURNING queue

-- name: set_ttl
UPDATE {values} SET expires_at = :now + :ttl
WHERE name = :name AND (expires_at IS NULL OR expires_at > :now)

-- name: cancel
UPDATE {jobs}
SET cancelled = TRUE, state = CASE WHEN token IS NULL THEN 'ready' ELSE state END,
    deadline = CASE WHEN token IS NOT NULL THEN deadline END
WHERE key = :key AND state <> 'failed'
RETURNING queue

-- name: purge_some
DELETE FROM {jobs} WHERE token IS NULL AND key IN (
    SELECT key FROM {jobs}
    WHERE state IN ('ready', 'scheduled', 'blocked') AND queue = :queue AND created_at <= :until
      AND ties = '' LIMIT :limit
)

-- name: purge_tied
UPDATE {jobs} SET cancelled = TRUE, state = 'ready', deadline = NULL
WHERE state IN ('ready', 'scheduled', 'blocked') AND queue = :queue AND ties <> '' AND NOT cancelled

-- name: set_ties
UPDATE {jobs} SET ties = :ties WHERE key = :key AND token = :token

-- name: wake
-- Skipping locked rows matters. A ready job that this locks cannot be claimed, and so cannot look
-- for a successor, before this transaction's own jobs are there to be found.
UPDATE {jobs}
SET state = CASE WHEN :delay > 0 THEN 'blocked' ELSE 'ready' END,
    deadline = CASE WHEN :delay > 0 THEN {least}(coalesce(deadline, :now + :delay), :now + :delay) END
WHERE state || '' = 'blocked' AND key IN (
    SELECT key FROM {lined_jobs}
    WHERE line = :wait_queue AND queue = :queue AND state IN ('ready', 'blocked')
    ORDER BY priority DESC, key LIMIT :jobs {skip_locked}
)
RETURNING queue

-- name: peek
SELECT available_at FROM {lined_jobs}
WHERE line = :line AND queue = :queue AND state IN ('ready', 'blocked')
ORDER BY priority DESC, key LIMIT :limit

-- name: claim_line
UPDATE {jobs} SET state = 'running', token = :token, deadline = :now + :lease
WHERE key IN (
    SELECT key FROM {lined_jobs}
    WHERE line = :line AND queue = :queue AND state IN ('ready', 'blocked')
    ORDER BY priority DESC, key LIMIT :limit {skip_locked}
)
RETURNING {record}

-- name: pause
INSERT INTO {paused} (queue) VALUES (:queue) ON CONFLICT DO NOTHING

-- name: resume
DELETE FROM {paused} WHERE queue = :queue

-- name: paused
SELECT queue FROM {paused}

-- name: tally
SELECT (SELECT count(*) FROM {jobs} WHERE state = :state AND queue = :queue)
     - (SELECT count(*) FROM {cancelled_jobs}
        WHERE cancelled AND state = 'ready' AND :state = 'ready' AND queue = :queue), available_at
FROM {jobs} WHERE key = (
    -- The first job of each priority: a few index probes, where min(key) would read every entry.
    WITH RECURSIVE levels (priority) AS (
        SELECT max(priority) FROM {jobs} WHERE state = :state AND queue = :queue
        UNION ALL
        SELECT (SELECT max(below.priority) FROM {jobs} AS below
                WHERE state = :state AND queue = :queue AND below.priority < levels.priority)
        FROM levels WHERE levels.priority IS NOT NULL
    )
    SELECT min((SELECT key FROM {jobs} AS head
                WHERE state = :state AND queue = :queue AND head.priority = levels.priority
                ORDER BY key LIMIT 1))
    FROM levels
)

-- name: failure_groups
SELECT queue, name, error, count(*), max(failed_at) FROM {grouped_jobs} WHERE state = 'failed'
GROUP BY queue, name, error

-- name: rewrite
UPDATE {jobs} SET message = :message, errors = :errors
WHERE key = :key AND token IS NULL AND message = :old_message AND errors = :old_errors

-- name: values_page
SELECT name, value, expires_at - :now FROM {values}
WHERE name > :after AND value IS NOT NULL AND (expires_at IS NULL OR expires_at > :now)
ORDER BY name LIMIT :limit

-- name: set_value
INSERT INTO {values} (name, value, size, expires_at) VALUES (:name, :value, 0, :now + :ttl)
ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at

-- name: set_value_if_held
INSERT INTO {values} (name, value, size, expires_at)
SELECT :name, :data, 0, :now + :ttl FROM {jobs} WHERE key = :key AND token = :token
ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at

-- name: delete_value_if_held
DELETE FROM {values}
WHERE name = :name AND EXISTS (SELECT 1 FROM {jobs} WHERE key = :key AND token = :token)

-- name: delete_value
DELETE FROM {values} WHERE name = :name

-- name: drop_expired_set
DELETE FROM {values} WHERE name = :name AND expires_at <= :now

-- name: touch_set
INSERT INTO {values} (name, size, expires_at) VALUES (:name, 0, :now + :ttl)
ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at

-- name: grow_set
UPDATE {values} SET size = size + 1
WHERE name = :name AND NOT EXISTS (SELECT 1 FROM {members} WHERE name = :name AND member = :member)

-- name: add_member
INSERT INTO {members} (name, member) VALUES (:name, :member) ON CONFLICT DO NOTHING

-- name: set_size
SELECT size FROM {values} WHERE name = :name

-- name: members
SELECT member FROM {members} JOIN {values} USING (name)
WHERE name = :name AND (expires_at IS NULL OR expires_at > :now)

-- name: post
INSERT INTO {notices} (board, notice, expires_at) VALUES (:board, :notice, :now + :ttl)

-- name: last_notice
SELECT coalesce(max(key), 0) FROM {notices}

-- name: read_notices
SELECT key, notice FROM {notices} WHERE board = :board AND key > :key ORDER BY key LIMIT :limit
