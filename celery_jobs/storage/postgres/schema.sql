-- name: inspect
SELECT to_regnamespace('{schema}') IS NOT NULL, EXISTS (
    SELECT 1 FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'schema_version'
)

-- name: version
-- A restored schema has its old identity, but its tables have new numbers.
SELECT to_jsonb(v) || jsonb_build_object('table', v.tableoid) FROM {schema}.schema_version AS v

-- name: identity
SELECT identity FROM {schema}.schema_version

-- name: begin
-- Under a stricter level, what the lock's winner did would stay invisible.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = {lock_timeout_ms};
SELECT pg_advisory_xact_lock(hashtextextended('{schema} migration', 0));
-- Everyone else queues behind a migration that waits for a table. This is long enough to make an
-- autovacuum give way, and well within a sender's timeout.
SET LOCAL lock_timeout = {table_lock_timeout_ms}

-- name: act_as_owner
-- So that what is added belongs to the role that has the rest.
SELECT set_config('role', tableowner, TRUE) FROM pg_tables
WHERE schemaname = '{schema}' AND tablename = 'jobs' AND tableowner <> current_user

-- name: create_schema
CREATE SCHEMA IF NOT EXISTS {schema}

-- name: is_prepared_for_2
SELECT EXISTS (SELECT 1 FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'leases')
