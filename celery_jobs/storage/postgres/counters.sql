-- The operations that storage/counters.py describes, and the atomic write that they are part of.
-- Each caller of `read_json` holds the value's advisory lock, as schema 1's `expect` takes it.
-- The functions that only `apply_change` calls run under its settings.

-- name: counters_2
CREATE FUNCTION {schema}.read_value(wanted text) RETURNS bytea
LANGUAGE plpgsql {index_scans_only} AS $$
BEGIN
    RETURN (
        SELECT value FROM {schema}.vals WHERE name = wanted
            AND (expires_at IS NULL OR expires_at > date_part('epoch', clock_timestamp()))
    );
END $$;

CREATE FUNCTION {schema}.write_value(wanted text, data bytea, ttl float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF data IS NULL THEN
        DELETE FROM {schema}.vals WHERE name = wanted;
    ELSE
        INSERT INTO {schema}.vals (name, value, size, expires_at)
        VALUES (wanted, data, 0, date_part('epoch', clock_timestamp()) + ttl)
        ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at;
    END IF;
END $$;

CREATE FUNCTION {schema}.read_json(name text) RETURNS jsonb LANGUAGE sql AS $$
    SELECT convert_from({schema}.read_value(name), 'UTF8')::jsonb
$$;

CREATE FUNCTION {schema}.write_json(name text, data jsonb, ttl float8) RETURNS void LANGUAGE sql AS $$
    SELECT {schema}.write_value(name, convert_to(data::text, 'UTF8'), ttl)
$$;

CREATE FUNCTION {schema}.number_of(field jsonb) RETURNS numeric LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN jsonb_typeof(field) = 'number' THEN field::numeric
                WHEN field = 'true' THEN 1 ELSE 0 END
$$;

CREATE FUNCTION {schema}.increment(name text, amounts jsonb, fields jsonb, ttl float8)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stored jsonb := coalesce({schema}.read_json(name), jsonb_build_object());
    sums jsonb;
BEGIN
    SELECT jsonb_object_agg(field, CASE jsonb_typeof(amount)
        WHEN 'array' THEN (
            SELECT jsonb_agg({schema}.number_of(before) + {schema}.number_of(added) ORDER BY n)
            FROM ROWS FROM (jsonb_array_elements(stored->field), jsonb_array_elements(amount))
                WITH ORDINALITY AS pair (before, added, n)
        )
        ELSE to_jsonb({schema}.number_of(stored->field) + amount::numeric)
    END) INTO sums FROM jsonb_each(amounts) AS one (field, amount);
    PERFORM {schema}.write_json(name, stored || coalesce(sums, stored) || fields, ttl);
END $$;

CREATE FUNCTION {schema}.free(name text, keys jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    semaphore jsonb := {schema}.read_json(name);
    holders jsonb;
BEGIN
    SELECT jsonb_agg(holder) INTO holders FROM jsonb_array_elements(semaphore->'holders') AS holder
    WHERE holder->0 NOT IN (SELECT jsonb_array_elements(keys));
    -- With no holder left, this is NULL and deletes the value.
    PERFORM {schema}.write_json(name, jsonb_set(semaphore, ARRAY['holders'], holders), NULL);
    PERFORM {schema}.wake(waiting->>0, waiting->>1, jsonb_array_length(keys), 0)
    FROM jsonb_array_elements(semaphore->'lines') AS waiting;
END $$;

CREATE FUNCTION {schema}.places_held(holders jsonb, serial jsonb) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT count(DISTINCT (holder->>(serial ? (holder->>1))::integer) COLLATE "C")
        FROM jsonb_array_elements(holders) AS holder
    );
END $$;

-- A limit's state, without the places that have become free, and its room.
CREATE FUNCTION {schema}.read_limit(
    wanted jsonb, groups jsonb, is_serial boolean, clock float8, OUT kept jsonb, OUT room bigint
) LANGUAGE plpgsql AS $$
DECLARE
    stored jsonb := {schema}.read_json(wanted->>'name');
    places bigint := wanted->'places';
    own_token text := groups->0->0->>1;
    holders jsonb;
    serial jsonb;
BEGIN
    IF wanted ? 'seconds' THEN
        SELECT coalesce(jsonb_agg(slice), '[]'), greatest(places - coalesce(sum((slice->1)::bigint), 0), 0)
        INTO kept, room FROM jsonb_array_elements(stored) AS slice WHERE (slice->0)::float8 > clock;
        RETURN;
    END IF;
    serial := coalesce(stored->'serial', '[]') - own_token;
    SELECT coalesce(jsonb_agg(holder), '[]') INTO holders
    FROM jsonb_array_elements(stored->'holders') AS holder
    WHERE holder->0 NOT IN (SELECT claims->0->0 FROM jsonb_array_elements(groups) AS claims);
    room := places - {schema}.places_held(holders, serial);
    IF room < (CASE WHEN is_serial THEN 1 ELSE jsonb_array_length(groups) END) THEN
        SELECT coalesce(jsonb_agg(holder), '[]') INTO holders FROM jsonb_array_elements(holders) AS holder
        WHERE holder->>1 = (SELECT token FROM {schema}.jobs WHERE key = (holder->0)::bigint {by_key});
        room := greatest(places - {schema}.places_held(holders, serial), 0);
    END IF;
    SELECT coalesce(jsonb_agg(token), '[]') INTO serial FROM jsonb_array_elements(serial) AS token
    WHERE holders @> jsonb_build_array(jsonb_build_array(token));
    IF is_serial AND room > 0 THEN
        room := jsonb_array_length(groups) + (CASE WHEN room > 1 THEN (wanted->'wakes')::bigint ELSE 0 END);
        serial := serial || to_jsonb(own_token);
    END IF;
    kept := jsonb_strip_nulls(jsonb_build_object(
        'holders', holders, 'lines', coalesce(stored->'lines', '[]'), 'serial', nullif(serial, '[]')
    ));
END $$;

-- Applies an `Adjustment` to a window. It writes the window, and returns it.
CREATE FUNCTION {schema}.adjust(name text, slices jsonb, ends float8, places bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
BEGIN
    SELECT jsonb_agg(jsonb_build_array(until, taken) ORDER BY until) INTO slices FROM (
        SELECT CASE WHEN abs((slice->0)::float8 - ends) < 2e-6 THEN ends ELSE (slice->0)::float8 END AS until,
               sum((slice->1)::bigint) AS taken
        FROM jsonb_array_elements(
            coalesce(slices, '[]') || jsonb_build_array(jsonb_build_array(ends, places))
        ) AS slice GROUP BY 1
    ) AS merged WHERE taken > 0 AND until > clock;
    PERFORM {schema}.write_json(name, slices, (slices->-1->0)::float8 - clock + 1);
    RETURN slices;
END $$;

-- Returns the fields of a `Taken`.
CREATE FUNCTION {schema}.take(limits jsonb, groups jsonb, queue text, is_serial boolean)
RETURNS float8[] LANGUAGE plpgsql AS $$
DECLARE
    clock float8 := date_part('epoch', clock_timestamp());
    taken bigint := jsonb_array_length(groups);
    left_in_window bigint := 0;
    full_limit jsonb;
    found_limits jsonb := '[]';
    one jsonb;
    l record;
    state jsonb;
    remaining bigint;
    ends float8 := 0;
    waiting jsonb;
BEGIN
    FOR one IN SELECT jsonb_array_elements(limits) LOOP
        l := {schema}.read_limit(one, groups, is_serial, clock);
        found_limits := found_limits || (one || to_jsonb(l));
        IF l.room < taken THEN
            taken := l.room;
            full_limit := one;
        END IF;
    END LOOP;
    IF full_limit IS NOT NULL THEN
        PERFORM {schema}.finish(NULL, NULL, jsonb_build_object('outcomes', jsonb_agg(jsonb_build_object(
            'key', claim->0, 'token', claim->1, 'action', 'block', 'wait_queue', full_limit->'wait_queue'
        ))), NULL)
        FROM jsonb_array_elements(groups) WITH ORDINALITY AS g (claims, n),
             jsonb_array_elements(claims) AS claim
        WHERE n > taken;
    END IF;
    FOR l IN SELECT *, name IS NOT DISTINCT FROM full_limit->>'name' AS is_full
        FROM jsonb_to_recordset(found_limits) AS found_limit (
            name text, wait_queue text, seconds float8, step float8, wakes integer, pause float8,
            kept jsonb, room bigint
        )
    LOOP
        state := l.kept;
        remaining := l.room - taken;
        IF l.seconds IS NOT NULL THEN
            ends := ceil((clock + l.seconds) / l.step) * l.step;
            left_in_window := remaining;
            IF taken > 0 THEN
                state := {schema}.adjust(l.name, state, ends, taken);
            END IF;
        ELSIF l.seconds IS NULL AND (taken > 0 OR remaining = 0) THEN
            waiting := jsonb_build_array(CASE WHEN l.is_full THEN l.wait_queue ELSE l.name END, queue);
            PERFORM {schema}.write_json(l.name, state || jsonb_build_object(
                'holders', state->'holders' || (
                    SELECT coalesce(jsonb_agg(claims->0), '[]')
                    FROM jsonb_array_elements(groups) WITH ORDINALITY AS g (claims, n) WHERE n <= taken
                ),
                'lines', state->'lines' || CASE WHEN state->'lines' @> jsonb_build_array(waiting)
                    THEN '[]' ELSE jsonb_build_array(waiting) END
            ), NULL);
        END IF;
        IF remaining > 0 AND l.wakes > 0 AND taken > 0 THEN
            PERFORM {schema}.wake(l.wait_queue, queue, least(remaining, l.wakes)::integer, 0);
        ELSIF remaining > 0 AND l.wakes > 0 THEN
            PERFORM {schema}.wake(l.wait_queue, queue, 1, l.pause);
        ELSIF remaining = 0 AND l.seconds IS NOT NULL AND (l.is_full OR l.wakes > 0) THEN
            PERFORM {schema}.wake(l.wait_queue, queue, 1, (state->0->0)::float8 - clock);
        END IF;
    END LOOP;
    RETURN ARRAY[taken, ends, left_in_window];
END $$;

-- Applies a `Change`. Returns what each take got, or NULL for a refusal.
-- A refusal raises no error, because the server would log it.
CREATE FUNCTION {schema}.apply_change(change jsonb, bodies bytea, counters_lock_timeout text)
RETURNS float8[] LANGUAGE plpgsql {index_scans_only} AS $$
DECLARE
    usual_lock_timeout text := current_setting('lock_timeout');
    taken float8[];
    one record;
BEGIN
    -- Leaving this block by its exception releases the locks, in an application's transaction too.
    BEGIN
        -- A value that does not exist yet has no row to lock. Everyone locks in the same order.
        FOR one IN SELECT hashtextextended('{schema} ' || name, 0) AS id, is_counter
            FROM jsonb_each(change->'names') AS locked (name, is_counter) ORDER BY 1
        LOOP
            -- Many workers may queue for a counter's lock, each holding it for one commit.
            IF counters_lock_timeout IS NOT NULL THEN
                PERFORM set_config('lock_timeout', CASE WHEN one.is_counter::boolean
                    THEN counters_lock_timeout ELSE usual_lock_timeout END, TRUE);
            END IF;
            PERFORM pg_advisory_xact_lock(one.id);
        END LOOP;
        IF counters_lock_timeout IS NOT NULL THEN
            PERFORM set_config('lock_timeout', usual_lock_timeout, TRUE);
        END IF;
        IF EXISTS (
            SELECT 1 FROM jsonb_to_recordset(change->'expected')
                AS expected (name text, start integer, size integer)
            WHERE substring(bodies FROM start FOR size) IS DISTINCT FROM (
                SELECT value FROM {schema}.vals WHERE name = expected.name
                    AND (expires_at IS NULL OR expires_at > date_part('epoch', clock_timestamp()))
            )
        ) OR EXISTS (
            SELECT 1 FROM jsonb_to_recordset(change->'bounds')
                AS bound (name text, weights jsonb, at_least numeric, at_most numeric),
            {schema}.read_json(name) AS fields, LATERAL (
                SELECT sum(weight::numeric * {schema}.number_of(fields->field)) AS total
                FROM jsonb_each(weights) AS term (field, weight)
            ) AS sums
            WHERE total < at_least OR total > at_most
        ) THEN
            RAISE SQLSTATE 'JB001';
        END IF;
    EXCEPTION WHEN SQLSTATE 'JB001' THEN
        RETURN NULL;
    END;
    IF change ? 'claims' AND jsonb_array_length(change->'claims') <> (
        SELECT count(*) FROM (
            SELECT 1 FROM jsonb_to_recordset(change->'claims')
                AS c (key bigint, token text, locks text, cancelled boolean)
            JOIN {schema}.jobs j ON {joined_by_key} AND j.token = c.token
            WHERE c.locks IS NULL OR (j.ties, j.cancelled) = (c.locks, c.cancelled)
            ORDER BY c.key FOR UPDATE OF j
        ) AS held
    ) THEN
        RETURN NULL;
    END IF;
    IF change ? 'values' THEN
        PERFORM {schema}.write_values(change->'values', bodies);
    END IF;
    taken := ARRAY(
        SELECT {schema}.take(limits, groups, queue, is_serial) FROM jsonb_to_recordset(change->'takes')
            AS wanted (limits jsonb, groups jsonb, queue text, is_serial boolean)
    );
    IF change ? 'locks' THEN
        UPDATE {schema}.jobs j SET ties = c.locks
        FROM jsonb_to_recordset(change->'locks') AS c (key bigint, token text, locks text)
        WHERE {joined_by_key} AND j.token = c.token;
    END IF;
    IF change ? 'finish' THEN
        PERFORM {schema}.finish(keys::bigint[], string_to_array(tokens, ','), rest, bodies)
        FROM jsonb_to_record(change->'finish') AS f (keys text, tokens text, rest jsonb);
    END IF;
    IF change ? 'push' THEN
        PERFORM {schema}.push_jobs(jobs, bodies, has_rare_jobs, queues)
        FROM jsonb_to_record(change->'push') AS p (jobs jsonb, has_rare_jobs boolean, queues text);
    END IF;
    FOR one IN SELECT jsonb_array_elements(change->'cancel')::bigint AS key LOOP
        UPDATE {schema}.jobs
        SET cancelled = TRUE, state = CASE WHEN token IS NULL THEN 'ready' ELSE state END,
            deadline = CASE WHEN token IS NOT NULL THEN deadline END
        WHERE key = one.key AND state <> 'failed' {by_key}
        RETURNING {schema}.notify(CASE WHEN token IS NULL THEN queue ELSE '{control_topic}' END)
        INTO one;
    END LOOP;
    PERFORM {schema}.increment(name, amounts, fields, ttl) FROM jsonb_to_recordset(change->'increments')
        AS i (name text, amounts jsonb, fields jsonb, ttl float8);
    PERFORM {schema}.adjust(item->>0, {schema}.read_json(item->>0), (item->1)::float8, (item->2)::bigint)
    FROM jsonb_array_elements(change->'adjustments') AS item;
    PERFORM {schema}.free(name, keys) FROM jsonb_each(change->'frees') AS f (name, keys);
    PERFORM {schema}.wake(wait_queue, queue, jobs, delay) FROM jsonb_to_recordset(change->'wakes')
        AS w (wait_queue text, queue text, jobs integer, delay float8);
    IF change ? 'expire' THEN
        PERFORM {schema}.expire_values((change->'expire')::integer);
    END IF;
    RETURN taken;
END $$
