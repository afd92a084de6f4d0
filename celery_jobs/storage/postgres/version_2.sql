-- Schema 2 only adds, so `version`, the oldest schema that a process must know, stays at 1.
-- A job's wait queue is stored in the column `line`, and its locks in `ties`.

-- name: prepare_2
-- This commits before the jobs get new columns. Schema 1's `turn` returns whole rows, so a call to
-- it that waited for that change would fail. The one here returns a type of its own.
CREATE TYPE {schema}.claimed_job AS (
    key bigint, id text COLLATE "C", name text COLLATE "C", queue text COLLATE "C",
    priority integer, state text COLLATE "C", attempts integer, lost integer, started boolean,
    cancelled boolean, token text COLLATE "C", created_at float8, available_at float8,
    failed_at float8, errors text, message bytea, line text COLLATE "C", ties text
);

-- The renewals of jobs whose own row was locked, as by an application's open transaction.
CREATE TABLE {schema}.leases (
    key bigint,
    token text COLLATE "C",
    deadline float8 NOT NULL,
    started boolean NOT NULL,
    PRIMARY KEY (key, token)
);

CREATE TABLE {schema}.job_state (
    key bigint,
    name text COLLATE "C",
    data bytea NOT NULL,
    PRIMARY KEY (key, name)
);

CREATE TABLE {schema}.history (
    position bigint PRIMARY KEY,
    blocks integer NOT NULL,
    stored_at float8 NOT NULL,
    id text COLLATE "C" NOT NULL,
    data bytea NOT NULL
);
CREATE INDEX history_id ON {schema}.history (id);
CREATE SEQUENCE {schema}.history_blocks;

-- Whoever may use the jobs may use the new tables.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl) WHERE oid = '{schema}.jobs'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON {schema}.leases, {schema}.job_state, {schema}.history TO %s',
            granted.privilege_type, granted.role
        );
    END LOOP;
END $$;

CREATE FUNCTION {schema}.reap(instant float8) RETURNS void
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    ended bigint[];
    refilled text;
BEGIN
    ended := ARRAY(
        SELECT key FROM {schema}.jobs WHERE state = 'running' AND deadline < instant
        FOR UPDATE SKIP LOCKED
    );
    -- A statement of its own, which sees every renewal that was made before the rows were locked.
    IF cardinality(ended) > 0 THEN
        FOR refilled IN
            UPDATE {schema}.jobs j
            SET state = 'ready', lost = lost + 1, token = NULL, deadline = NULL,
                started = started OR {started_while_locked}
            FROM unnest(ended) AS c (key)
            WHERE {joined_by_key} AND NOT EXISTS (
                SELECT 1 FROM {schema}.leases l
                WHERE l.key = j.key AND l.token = j.token AND l.deadline >= instant
            )
            RETURNING queue
        LOOP
            PERFORM pg_notify('{schema}', refilled);
        END LOOP;
    END IF;
    DELETE FROM {schema}.leases WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.leases l
        WHERE key > 0 AND token IS DISTINCT FROM (SELECT token FROM {schema}.jobs WHERE key = l.key {by_key})
        FOR UPDATE SKIP LOCKED
    ));
END $$;

-- Completes some jobs, and claims others. Processes that know only schema 1 call it by this name.
ALTER FUNCTION {schema}.turn RENAME TO turn_of_version_1;
CREATE FUNCTION {schema}.turn(
    done bigint[], done_tokens text[], queues text[], wanted integer, lease float8, reap boolean,
    lowest integer, max_bytes bigint, new_token text
) RETURNS SETOF {schema}.claimed_job
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
BEGIN
    IF cardinality(done) > 0 THEN
        DELETE FROM {schema}.jobs j USING unnest(done, done_tokens) AS c (key, token)
        WHERE {joined_by_key} AND j.token = c.token;
    END IF;
    {claim}
END $$

-- name: version_2
-- Columns with a constant default are added without writing the table again.
ALTER TABLE {schema}.jobs
    ADD scope text COLLATE "C" NOT NULL DEFAULT '',
    ADD batch text COLLATE "C" NOT NULL DEFAULT '',
    ADD rank bigint NOT NULL DEFAULT 0,
    ADD has_state boolean NOT NULL DEFAULT FALSE;
-- The jobs below `backfill_below` have yet to get their `batch`. It is NULL once there are none.
ALTER TABLE {schema}.schema_version ADD applied integer NOT NULL DEFAULT 2, ADD backfill_below bigint;
UPDATE {schema}.schema_version SET backfill_below = (SELECT max(key) + 1 FROM {schema}.jobs);
DROP FUNCTION {schema}.turn_of_version_1;

CREATE FUNCTION {schema}.delete_job_state() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM {schema}.job_state WHERE key = OLD.key;
    RETURN NULL;
END $$;
CREATE TRIGGER delete_job_state AFTER DELETE ON {schema}.jobs
FOR EACH ROW WHEN (OLD.has_state) EXECUTE FUNCTION {schema}.delete_job_state();

CREATE FUNCTION {schema}.batch_of(locks text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN strpos(locks, '"batch"') = 0 THEN ''
        ELSE coalesce(substr(locks::json -> 'batch' ->> 0, length('batch:') + 1), '') END
$$;

CREATE FUNCTION {schema}.backfill(step integer) RETURNS void
LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    below bigint;
    start bigint;
BEGIN
    SELECT backfill_below INTO below FROM {schema}.schema_version FOR UPDATE;
    SELECT min(key) INTO start FROM (
        SELECT key FROM {schema}.jobs WHERE key < below ORDER BY key DESC LIMIT step
    ) AS next_step;
    UPDATE {schema}.jobs SET batch = {schema}.batch_of(ties)
    WHERE key >= start AND key < below AND strpos(ties, '"batch"') > 0;
    UPDATE {schema}.schema_version SET backfill_below = start;
END $$;

-- Senders that know only schema 1 call this, with each job as an array, and give no batch.
CREATE OR REPLACE FUNCTION {schema}.push(jobs jsonb, messages bytea, news text) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    topic text;
    sent text;
BEGIN
    INSERT INTO {schema}.jobs (
        id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
        batch, created_at, available_at, deadline, failed_at
    )
    SELECT id, name, queue, priority::integer,
           substring(messages FROM start::integer FOR size::integer), state, attempts::integer,
           errors, prunable::boolean, error, line, ties, {schema}.batch_of(ties),
           clock, clock + delay::float8, CASE state WHEN 'scheduled' THEN clock + delay::float8 END,
           CASE state WHEN 'failed' THEN clock END
    FROM jsonb_array_elements(jobs) AS j, LATERAL (
        SELECT j->>0, j->>1, j->>2, j->3, j->>4, j->5, j->6, j->>7, j->8, j->>9, j->>10, j->>11,
               j->12, j->13
    ) AS fields (
        id, name, queue, priority, state, delay, attempts, errors, prunable, error, line, ties,
        start, size
    );
    FOREACH topic IN ARRAY string_to_array(news, chr(10)) LOOP
        sent := pg_notify('{schema}', topic);
    END LOOP;
END $$
