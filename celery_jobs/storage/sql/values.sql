-- Values, sets and published messages. A message's topic is stored in the column `board`.

-- name: values_page
SELECT name, value, expires_at - $now FROM {values}
WHERE name >= $start AND value IS NOT NULL AND (expires_at IS NULL OR expires_at > $now)
ORDER BY name LIMIT $limit

-- name: set_value
INSERT INTO {values} (name, value, size, expires_at) VALUES ($name, $data, 0, $now + $ttl)
ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at

-- name: set_ttl
UPDATE {values} SET expires_at = $now + $ttl
WHERE name = $name AND (expires_at IS NULL OR expires_at > $now)

-- name: delete_value
DELETE FROM {values} WHERE name = $name

-- name: members
SELECT member FROM {members} JOIN {values} USING (name)
WHERE name = $name AND (expires_at IS NULL OR expires_at > $now)

-- name: publish
INSERT INTO {messages} (board, notice, expires_at) VALUES ($topic, $message, $now + $ttl)

-- name: last_message
SELECT key, expires_at FROM {messages} ORDER BY key DESC LIMIT 1

-- name: read_messages
-- A cursor is the key and the expiry of a message. If that message is gone, the storage may have
-- been replaced and its keys may have begun again, so the expiry decides.
WITH cursor_row (key) AS (
    SELECT max(key) FROM {messages} WHERE key = $key AND expires_at = $expires_at
)
SELECT key, expires_at, notice FROM {messages}
WHERE board = $topic AND key > coalesce((SELECT key FROM cursor_row), 0)
  AND ((SELECT key FROM cursor_row) IS NOT NULL OR expires_at > $expires_at AND expires_at > $now)
ORDER BY key LIMIT $limit
