-- Schema 1, as it was released. Later versions change it with scripts of their own.

-- name: version_1
CREATE TABLE {schema}.schema_version (version integer NOT NULL, identity text NOT NULL);
INSERT INTO {schema}.schema_version VALUES (1, gen_random_uuid());

CREATE TABLE {schema}.jobs (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at float8 NOT NULL,
    available_at float8 NOT NULL,
    deadline float8,
    failed_at float8,
    priority integer NOT NULL,
    attempts integer NOT NULL,
    lost integer NOT NULL DEFAULT 0,
    started boolean NOT NULL DEFAULT FALSE,
    cancelled boolean NOT NULL DEFAULT FALSE,
    prunable boolean NOT NULL,
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    token text COLLATE "C",
    id text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    error text COLLATE "C" NOT NULL,
    line text COLLATE "C",
    ties text NOT NULL,
    errors text NOT NULL,
    message bytea NOT NULL
) WITH (
    -- Every job leaves two dead rows behind, at the very place where the next claim looks.
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0,
    -- Counting is several times quicker on the rows that a vacuum has seen.
    autovacuum_vacuum_insert_scale_factor = 0.02,
    vacuum_truncate = FALSE
);
-- Ciphertext does not compress.
ALTER TABLE {schema}.jobs ALTER message SET STORAGE EXTERNAL;
CREATE INDEX jobs_order ON {schema}.jobs (state, queue, priority DESC, key);
CREATE INDEX jobs_id ON {schema}.jobs (id);
CREATE INDEX jobs_due ON {schema}.jobs (queue, deadline) WHERE token IS NULL AND deadline IS NOT NULL;
CREATE INDEX jobs_line ON {schema}.jobs (line, queue, priority DESC, key)
    WHERE line IS NOT NULL AND state IN ('ready', 'blocked');
CREATE INDEX jobs_groups ON {schema}.jobs (queue, name, error, failed_at) WHERE state = 'failed';
CREATE INDEX jobs_failed ON {schema}.jobs (failed_at, key) WHERE state = 'failed';
CREATE INDEX jobs_prunable ON {schema}.jobs (failed_at, key) WHERE state = 'failed' AND prunable;
CREATE INDEX jobs_cancelled ON {schema}.jobs (state, queue) WHERE cancelled;

CREATE TABLE {schema}.paused (queue text COLLATE "C" PRIMARY KEY);

CREATE TABLE {schema}.vals (
    name text COLLATE "C" PRIMARY KEY,
    size bigint NOT NULL,
    expires_at float8,
    value bytea
);
CREATE INDEX vals_expiry ON {schema}.vals (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE {schema}.members (
    name text COLLATE "C" NOT NULL REFERENCES {schema}.vals ON DELETE CASCADE,
    member text COLLATE "C" NOT NULL,
    PRIMARY KEY (name, member)
);

CREATE TABLE {schema}.notices (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    expires_at float8 NOT NULL,
    board text COLLATE "C" NOT NULL,
    notice bytea NOT NULL
);
CREATE INDEX notices_board ON {schema}.notices (board, key);

-- The busy statements are functions, whose plans are kept even behind a transaction pooler. A
-- queue's size swings too fast for statistics, so the functions rule out all but index scans.

-- `messages` are all in one, and each job says where its own begins and how long it is.
CREATE FUNCTION {schema}.push(jobs jsonb, messages bytea, news text) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    topic text;
    sent text;
BEGIN
    INSERT INTO {schema}.jobs (
        id, name, queue, priority, message, state, attempts, errors, prunable, error, line, ties,
        created_at, available_at, deadline, failed_at
    )
    SELECT j->>0, j->>1, j->>2, (j->3)::integer,
           substring(messages FROM (j->12)::integer FOR (j->13)::integer), j->>4, (j->6)::integer,
           j->>7, (j->8)::boolean, j->>9, j->>10, j->>11, clock, clock + (j->5)::float8,
           CASE j->>4 WHEN 'scheduled' THEN clock + (j->5)::float8 END,
           CASE j->>4 WHEN 'failed' THEN clock END
    FROM jsonb_array_elements(jobs) AS j;
    FOREACH topic IN ARRAY string_to_array(news, chr(10)) LOOP
        sent := pg_notify('{schema}', topic);  -- PERFORM would start the executor again.
    END LOOP;
END $$;

CREATE FUNCTION {schema}.turn(
    done bigint[], done_tokens text[], queues text[], wanted integer, lease float8, reap boolean,
    lowest integer, max_bytes bigint, new_token text
) RETURNS SETOF {schema}.jobs
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    chosen tid[];
    one text;
BEGIN
    IF cardinality(done) > 0 THEN
        DELETE FROM {schema}.jobs j USING unnest(done, done_tokens) AS c (key, token)
        WHERE j.key = c.key AND j.token = c.token;
    END IF;
    IF wanted = 0 THEN
        RETURN;
    END IF;
    IF reap THEN
        UPDATE {schema}.jobs SET state = 'ready', lost = lost + 1, token = NULL, deadline = NULL
        WHERE key = ANY (ARRAY(
            SELECT key FROM {schema}.jobs WHERE state = 'running' AND deadline < clock
            FOR UPDATE SKIP LOCKED
        ));
    END IF;
    queues := ARRAY(
        SELECT q FROM unnest(queues) AS q
        WHERE NOT EXISTS (SELECT 1 FROM {schema}.paused WHERE queue = q)
    );
    FOREACH one IN ARRAY queues LOOP
        IF (SELECT min(deadline) FROM {schema}.jobs
            WHERE token IS NULL AND deadline IS NOT NULL AND queue = one) <= clock THEN
            UPDATE {schema}.jobs SET state = 'ready', deadline = NULL
            WHERE key = ANY (ARRAY(
                SELECT key FROM {schema}.jobs WHERE token IS NULL AND queue = one AND deadline <= clock
                ORDER BY deadline LIMIT greatest(wanted, 2000) FOR UPDATE SKIP LOCKED
            ));
        END IF;
    END LOOP;
    chosen := ARRAY(
        SELECT place FROM (
            SELECT place, sum(size) OVER (
                ORDER BY priority DESC, rank, position ROWS UNBOUNDED PRECEDING
            ) - size AS bytes_before
            FROM unnest(queues) WITH ORDINALITY AS q (name, position),
            LATERAL (
                SELECT *, row_number() OVER () AS rank FROM (
                    SELECT ctid AS place, priority, length(message) AS size FROM {schema}.jobs
                    WHERE state = 'ready' AND queue = q.name AND priority >= lowest
                    ORDER BY priority DESC, key LIMIT wanted FOR UPDATE SKIP LOCKED
                ) AS locked
            ) AS candidates
            ORDER BY priority DESC, rank, position LIMIT wanted
        ) AS ranked WHERE bytes_before <= max_bytes
    );
    RETURN QUERY
    UPDATE {schema}.jobs SET state = 'running', token = new_token, deadline = clock + lease
    WHERE ctid = ANY (chosen) RETURNING *;
END $$;

CREATE FUNCTION {schema}.expect(names text[], seen bytea[], keys bigint[], tokens text[])
RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off AS $$
BEGIN
    -- A value that does not exist yet has no row to lock.
    PERFORM pg_advisory_xact_lock(id) FROM (
        SELECT hashtextextended('{schema} ' || n, 0) AS id FROM unnest(names) AS n ORDER BY 1
    ) AS locks;
    IF cardinality(keys) <> (
        SELECT count(*) FROM (
            SELECT 1 FROM unnest(keys, tokens) AS c (key, token)
            JOIN {schema}.jobs j ON j.key = c.key AND j.token = c.token
            ORDER BY j.key FOR UPDATE OF j
        ) AS held
    ) OR EXISTS (
        SELECT 1 FROM unnest(names, seen) AS e (name, value)
        LEFT JOIN {schema}.vals v ON v.name = e.name
            AND (expires_at IS NULL OR expires_at > date_part('epoch', clock_timestamp()))
        WHERE v.value IS DISTINCT FROM e.value
    ) THEN
        RAISE 'another worker came first; celery-jobs will try again' USING ERRCODE = 'JB001';
    END IF;
END $$
