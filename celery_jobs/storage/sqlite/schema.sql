-- name: has_schema
SELECT 1 FROM sqlite_master WHERE name = 'celery_jobs_schema'

-- name: version
SELECT * FROM celery_jobs_schema

-- name: version_1
CREATE TABLE celery_jobs_schema (version INTEGER NOT NULL);
INSERT INTO celery_jobs_schema VALUES (1);

CREATE TABLE celery_jobs (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    queue TEXT NOT NULL,
    priority INTEGER NOT NULL,
    state TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    lost INTEGER NOT NULL DEFAULT 0,
    started INTEGER NOT NULL DEFAULT 0,
    cancelled INTEGER NOT NULL DEFAULT 0,
    prunable INTEGER NOT NULL,
    token TEXT,
    deadline REAL,
    created_at REAL NOT NULL,
    available_at REAL NOT NULL,
    failed_at REAL,
    error TEXT NOT NULL,
    line TEXT,
    ties TEXT NOT NULL,
    errors TEXT NOT NULL,
    -- As long as what a claim adds to the row. SQLite writes only the changed pages of a row that
    -- keeps its size, and otherwise all of a large message anew.
    padding BLOB,
    -- Last, so that reading the other columns never walks a large message.
    message BLOB NOT NULL
);
CREATE INDEX celery_jobs_order ON celery_jobs (state, queue, priority DESC);
CREATE INDEX celery_jobs_id ON celery_jobs (id);
CREATE INDEX celery_jobs_due ON celery_jobs (queue, deadline)
    WHERE token IS NULL AND deadline IS NOT NULL;
CREATE INDEX celery_jobs_line ON celery_jobs (line, queue, priority DESC)
    WHERE line IS NOT NULL AND state IN ('ready', 'blocked');
CREATE INDEX celery_jobs_groups ON celery_jobs (queue, name, error, failed_at, state)
    WHERE state = 'failed';
CREATE INDEX celery_jobs_failed ON celery_jobs (failed_at) WHERE state = 'failed';
CREATE INDEX celery_jobs_prunable ON celery_jobs (failed_at) WHERE state = 'failed' AND prunable;
CREATE INDEX celery_jobs_cancelled ON celery_jobs (queue) WHERE cancelled;

CREATE TABLE celery_jobs_paused (queue TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE celery_jobs_values (
    name TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    expires_at REAL,
    value BLOB
);
CREATE INDEX celery_jobs_values_expiry ON celery_jobs_values (expires_at);

CREATE TABLE celery_jobs_members (
    name TEXT NOT NULL REFERENCES celery_jobs_values ON DELETE CASCADE,
    member TEXT NOT NULL,
    PRIMARY KEY (name, member)
) WITHOUT ROWID;

CREATE TABLE celery_jobs_notices (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    board TEXT NOT NULL,
    expires_at REAL NOT NULL,
    notice BLOB NOT NULL
);
CREATE INDEX celery_jobs_notices_board ON celery_jobs_notices (board);

-- name: version_2
-- This only adds, so `version`, the oldest schema that a process must know, stays at 1.
ALTER TABLE celery_jobs_schema ADD COLUMN applied INTEGER NOT NULL DEFAULT 2;
-- The jobs below this key have yet to get their `batch`. NULL once there are none.
ALTER TABLE celery_jobs_schema ADD COLUMN backfill_below INTEGER;
-- No deleted job had a higher key than this, and no new job gets one up to it.
ALTER TABLE celery_jobs_schema ADD COLUMN retired_key INTEGER NOT NULL DEFAULT 0;
UPDATE celery_jobs_schema SET backfill_below = (SELECT max(key) + 1 FROM celery_jobs);

-- These lie behind the message, so a listing that needs them should read them from an index.
ALTER TABLE celery_jobs ADD COLUMN scope TEXT NOT NULL DEFAULT '';
ALTER TABLE celery_jobs ADD COLUMN batch TEXT NOT NULL DEFAULT '';
ALTER TABLE celery_jobs ADD COLUMN rank INTEGER NOT NULL DEFAULT 0;

CREATE TABLE celery_jobs_state (
    key INTEGER NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (key, name)
);

CREATE TABLE celery_jobs_history (
    position INTEGER PRIMARY KEY,
    blocks INTEGER NOT NULL,
    stored_at REAL NOT NULL,
    id TEXT NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX celery_jobs_history_id ON celery_jobs_history (id);

-- Triggers, because they also cover the processes that know only schema 1.
CREATE TRIGGER celery_jobs_deleted AFTER DELETE ON celery_jobs
WHEN old.key > (SELECT retired_key FROM celery_jobs_schema)
    OR EXISTS (SELECT 1 FROM celery_jobs_state WHERE key = old.key)
BEGIN
    DELETE FROM celery_jobs_state WHERE key = old.key;
    -- Nothing here can fail, or each DELETE would copy the pages that it frees to an undo log.
    UPDATE OR IGNORE celery_jobs_schema
    SET retired_key = coalesce((SELECT max(key) FROM celery_jobs WHERE key > old.key), old.key)
    WHERE retired_key < old.key;
END;

-- A sender that knows only schema 1 gives neither a key nor a batch.
CREATE TRIGGER celery_jobs_inserted AFTER INSERT ON celery_jobs
WHEN new.key <= (SELECT retired_key FROM celery_jobs_schema)
    OR new.batch = '' AND instr(new.ties, '"batch"')
BEGIN
    UPDATE celery_jobs
    SET key = max(key, (SELECT retired_key + 1 FROM celery_jobs_schema)),
        batch = CASE WHEN batch = '' AND json_valid(ties)
            THEN coalesce(substr(json_extract(ties, '$.batch[0]'), length('batch:') + 1), '')
            ELSE batch END
    WHERE key = new.key;
END;
