-- name: has_schema
SELECT 1 FROM sqlite_master WHERE name = 'celery_jobs_schema'

-- name: version
SELECT version FROM celery_jobs_schema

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
CREATE INDEX celery_jobs_notices_board ON celery_jobs_notices (board)
