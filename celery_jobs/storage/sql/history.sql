-- Ended jobs. An entry's position is the number of blocks that were written before it.

-- name: history_page
SELECT position, stored_at, data FROM {history}
WHERE position < $before ORDER BY position DESC LIMIT $limit

-- name: history_of_id
SELECT position, stored_at, data FROM {history}
WHERE id = $id AND position + 0 < $before ORDER BY position + 0 DESC LIMIT $limit

-- name: count_history
SELECT count(*) FROM {history}

-- name: trim_history
DELETE FROM {history} WHERE position {among} (
    SELECT position FROM (
        SELECT position, stored_at FROM {history} ORDER BY position LIMIT $limit {skip_locked}
    ) AS oldest
    WHERE stored_at <= $now - $seconds
       OR position < (SELECT position + blocks FROM {history} ORDER BY position DESC LIMIT 1) - $blocks
){end_among}

-- name: rewrite_history
UPDATE {history} SET data = $data WHERE position = $position AND stored_at = $stored_at
