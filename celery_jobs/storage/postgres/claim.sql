-- name: claim
-- Part of two functions. As a function of its own it would copy every message once more.
--
-- It goes down the priorities. At each, the queues that have jobs there take equal shares in
-- rounds, so it locks only the rows that it claims, however many queues there are.
--
-- While another connection holds an old snapshot, the rows of finished jobs stay in front of the
-- waiting ones. A claim that has had to pass many leaves `marks` in its session: by queue and
-- priority, the key at which it found a job. Later claims begin there. A job may become ready again
-- in front of a mark, so they begin at the front once a second, and whenever they find nothing.
DECLARE
    marks jsonb := nullif(current_setting('celery_jobs.marks_{schema}', TRUE), '');
    has_marks boolean := marks IS NOT NULL;
    uses_marks boolean := clock < (marks->'')::float8;
    entries_before bigint := pg_stat_get_xact_tuples_returned('{schema}.jobs_order'::regclass);
    remaining integer := wanted;
    heads integer[];
    level integer;
    turn text[];
    share integer;
    chosen tid[];
    sources text[];
    keys bigint[];
    bytes bigint;
    all_sources text[];
    all_levels integer[];
    all_keys bigint[];
    one text;
BEGIN
    IF wanted = 0 THEN
        RETURN;
    END IF;
    IF reap THEN
        PERFORM {schema}.reap(clock);
    END IF;
    queues := ARRAY(
        SELECT q FROM unnest(queues) AS q WHERE q NOT IN (SELECT queue FROM {schema}.paused)
    );
    FOR one IN SELECT q FROM unnest(queues) AS q WHERE clock >= (
        SELECT deadline FROM {schema}.jobs WHERE token IS NULL AND deadline IS NOT NULL AND queue = q
        ORDER BY deadline LIMIT 1
    ) LOOP
        UPDATE {schema}.jobs SET state = 'ready', deadline = NULL
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {schema}.jobs WHERE token IS NULL AND queue = one AND deadline <= clock
            ORDER BY deadline LIMIT greatest(wanted, 2000) FOR UPDATE SKIP LOCKED
        ));
    END LOOP;
    level := 32767;
    heads := array_fill(level, ARRAY[cardinality(queues)]);
    <<levels>>
    LOOP
        -- The next priority of each queue that has just had its turn. One with a mark may have jobs.
        heads := ARRAY(
            SELECT CASE WHEN head IS DISTINCT FROM level THEN head ELSE coalesce((
                SELECT priority FROM {schema}.jobs
                WHERE state = 'ready' AND queue = q AND priority < level
                  AND priority >= coalesce(marked + 1, lowest)
                ORDER BY priority DESC LIMIT 1
            ), marked) END
            FROM unnest(queues, heads) AS pair (q, head), LATERAL (
                SELECT max(p::integer) AS marked FROM jsonb_object_keys(marks->q) AS p
                WHERE has_marks AND p::integer < level AND p::integer >= lowest
            ) AS mark
        );
        SELECT head, array_agg(q ORDER BY position) INTO level, turn
        FROM unnest(queues, heads) WITH ORDINALITY AS pair (q, head, position)
        WHERE head IS NOT NULL GROUP BY head ORDER BY head DESC LIMIT 1;
        IF level IS NULL THEN
            EXIT WHEN remaining < wanted OR uses_marks IS NOT TRUE;
            uses_marks := FALSE;
            level := 32767;
            heads := array_fill(level, ARRAY[cardinality(queues)]);
            CONTINUE;
        END IF;
        WHILE cardinality(turn) > 0 LOOP
            share := greatest(1, remaining / cardinality(turn));
            SELECT array_agg(place), array_agg(q), array_agg(key), sum(size)
            INTO chosen, sources, keys, bytes FROM (
                SELECT *, sum(size) OVER (ORDER BY number, position ROWS UNBOUNDED PRECEDING) AS total
                FROM unnest(turn[:remaining]) WITH ORDINALITY AS asked (q, position), LATERAL (
                    SELECT *, row_number() OVER () AS number FROM (
                        -- With `priority = level`, the primary key would also give this order.
                        SELECT ctid AS place, key, length(message) AS size FROM {schema}.jobs
                        WHERE state = 'ready' AND queue = q AND priority BETWEEN level AND level
                          AND key >= coalesce(CASE WHEN uses_marks THEN marks->q->>level::text END, '0')::bigint
                        ORDER BY priority DESC, key LIMIT share FOR UPDATE SKIP LOCKED
                    ) AS locked
                ) AS candidates
            ) AS ranked WHERE total - size <= max_bytes;
            IF chosen IS NOT NULL THEN
                RETURN QUERY
                UPDATE {schema}.jobs SET state = 'running', token = new_token, deadline = clock + lease
                WHERE ctid = ANY (chosen)
                RETURNING key, id, name, queue, priority, state, attempts, lost, started, cancelled,
                          token, created_at, available_at, failed_at, errors, message, line, ties;
                all_sources := all_sources || sources;
                all_levels := all_levels || array_fill(level, ARRAY[cardinality(keys)]);
                all_keys := all_keys || keys;
                max_bytes := max_bytes - bytes;
            END IF;
            turn := turn[remaining + 1:] || CASE WHEN cardinality(sources) >= share THEN ARRAY(
                SELECT q FROM unnest(turn[:remaining]) AS q
                WHERE cardinality(array_positions(sources, q)) = share
            ) END;
            remaining := remaining - coalesce(cardinality(chosen), 0);
            EXIT levels WHEN remaining = 0 OR max_bytes < 0;
        END LOOP;
    END LOOP;
    IF uses_marks OR pg_stat_get_xact_tuples_returned('{schema}.jobs_order'::regclass)
        > entries_before + 2000 + 10 * wanted
    THEN
        SELECT coalesce(marks, jsonb_build_object()) || jsonb_object_agg(q, keys_by_level)
            || jsonb_build_object('', CASE WHEN uses_marks THEN (marks->'')::float8 ELSE clock + 1 END)
        INTO one FROM (
            SELECT q, coalesce(marks->q, jsonb_build_object()) || jsonb_object_agg(p, key) AS keys_by_level
            FROM (
                SELECT q, p, min(key) AS key
                FROM unnest(all_sources, all_levels, all_keys) AS claimed (q, p, key) GROUP BY q, p
            ) AS firsts GROUP BY q
        ) AS by_queue;
        one := set_config('celery_jobs.marks_{schema}', coalesce(one, marks::text, ''), FALSE);
    ELSIF has_marks THEN
        one := set_config('celery_jobs.marks_{schema}', '', FALSE);
    END IF;
END;
