-- A job's wait queue is stored in the column `line`.

-- name: peek
SELECT available_at FROM {wait_queue_jobs}
WHERE line = $wait_queue AND queue = $queue AND state IN ('ready', 'blocked')
ORDER BY priority DESC, key LIMIT $limit

-- name: claim_wait_queue
UPDATE {jobs} SET state = 'running', token = $token, deadline = $now + $lease
WHERE {row} {among} (
    SELECT {row} FROM {wait_queue_jobs}
    WHERE line = $wait_queue AND queue = $queue AND state IN ('ready', 'blocked')
    ORDER BY priority DESC, key LIMIT $limit {skip_locked}
){end_among}
RETURNING {record}

-- name: wait_queue_heads
-- Two index probes lead from each head to the next, however many jobs wait behind it.
WITH RECURSIVE heads (number, key) AS (
    SELECT 1, coalesce(
        (SELECT key FROM {wait_queue_jobs}
         WHERE line = $wait_queue AND queue > $queue AND state IN ('ready', 'blocked')
         ORDER BY queue, priority DESC, key LIMIT 1),
        (SELECT key FROM {wait_queue_jobs}
         WHERE line > $wait_queue AND state IN ('ready', 'blocked')
         ORDER BY line, queue, priority DESC, key LIMIT 1)
    )
    UNION ALL
    SELECT number + 1, (
        SELECT coalesce(
            (SELECT key FROM {wait_queue_jobs}
             WHERE line = head.line AND queue > head.queue AND state IN ('ready', 'blocked')
             ORDER BY queue, priority DESC, key LIMIT 1),
            (SELECT key FROM {wait_queue_jobs}
             WHERE line > head.line AND state IN ('ready', 'blocked')
             ORDER BY line, queue, priority DESC, key LIMIT 1)
        )
        FROM {jobs} AS head WHERE head.key = heads.key {by_key}
    )
    FROM heads WHERE heads.key IS NOT NULL AND number < $limit
)
SELECT j.{record_without_body} FROM heads AS c CROSS JOIN {jobs} AS j WHERE {joined_by_key}
ORDER BY line, queue
