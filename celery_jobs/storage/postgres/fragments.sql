-- Pieces of the other statements and functions, each named there in braces.

-- name: index_scans_only
-- A queue's size swings too fast for statistics, and a plan made for an empty table would be slow.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan

-- name: by_key
-- This is true of every job, and goes with each look-up of one key. Once a table has been analysed
-- while empty, the planner finds all indexes equally cheap, and may read the whole of `jobs_order`
-- to find a key. With this it would expect five searches of that index, and one of the primary key.
AND state = ANY (ARRAY['ready', 'scheduled', 'blocked', 'running', 'failed'])

-- name: joined_by_key
-- The same for the job `j` of each row `c`. With a plain `=`, the planner may go through all jobs
-- and look for each among the rows. Several keys are never looked up with `= ANY`.
j.key = ANY (ARRAY[c.key])
AND j.state = ANY (CASE WHEN c.key > 0 THEN ARRAY['ready', 'scheduled', 'blocked', 'running', 'failed'] END)

-- name: started_while_locked
EXISTS (SELECT 1 FROM {schema}.leases l WHERE l.key = j.key AND l.token = j.token AND l.started)
